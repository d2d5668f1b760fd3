"""A Llama-style model from Hugging Face as a GGUF file, so that llama.cpp has the same weights."""

import json
from typing import Any

import gguf
import torch
import transformers

from bench.workloads import SMOLLM

#: Llama 3.2 1B's sizes, with random weights and SmolLM2's tokenizer.
RANDOM_LLAMA = "Llama 1B"
_SIZES = {
    **{
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "vocab_size": 128256,
    },
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}


def _model(name: str) -> Any:
    if name != RANDOM_LLAMA:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES))
    del model.lm_head  # it is tied
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03) if weight.dim() > 1 else weight.fill_(1)
    return model


def write(name: str, path: str) -> None:
    model, writer = _model(name), gguf.GGUFWriter(path, "llama")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(SMOLLM), model.config
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features, transformers the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(str(names.get_name(key, [".weight"])), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: transformers.PreTrainedTokenizerBase, size: int
) -> None:
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ids, kinds = range(size), (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    special = set(tokenizer.added_tokens_decoder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    own = tokenizer.convert_ids_to_tokens([*range(len(tokenizer))])
    writer.add_token_list([*own, *(f"filler{token}" for token in ids[len(own) :])])
    writer.add_token_types([kinds[token in special] for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
