"""Model folders as transformers saves them, with random weights."""

import string

import numpy as np
import tokenizers
import torch
import transformers as hf

from dynamo_xla.block_formats import FORMATS

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('system comes first') }}{% endif %}[{{ m.role }}]{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def byte_tokenizer():
    """One token for each byte, so that most characters are split."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *alphabet])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def piece_tokenizer():
    """SentencePiece with byte fallback, as Llama 2 and Mistral have."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁" + string.ascii_lowercase, "▁a", "▁▁", "▁▁▁▁"]
    merges = [("▁", "a"), ("▁", "▁"), ("▁▁", "▁▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return hf.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


def letter_tokenizer():
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _saved(folder, kind, config, processor):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def chat(folder, tokenizer=None):
    config = hf.LlamaConfig(
        **SIZES | {"num_hidden_layers": 2},
        **{"vocab_size": 258, "intermediate_size": 48, "num_key_value_heads": 2},
        **{"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3},
        max_position_embeddings=2000,
        tie_word_embeddings=True,
    )
    return _saved(folder, hf.LlamaForCausalLM, config, tokenizer or byte_tokenizer())


def translator(folder, family):
    sizes = {"vocab_size": 258, "d_model": 32, "eos_token_id": 1, "decoder_start_token_id": 0}
    if family == "t5":
        config = hf.T5Config(
            **sizes, d_kv=8, d_ff=48, num_layers=2, num_heads=4, initializer_factor=3.0
        )
        return _saved(folder, hf.T5ForConditionalGeneration, config, byte_tokenizer())
    config = hf.BartConfig(**sizes, **_BOTH_HALVES, max_position_embeddings=100, pad_token_id=2)
    return _saved(folder, hf.BartForConditionalGeneration, config, byte_tokenizer())


_BOTH_HALVES = {"init_std": 0.5} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}


def whisper(folder):
    """Its window is one second long."""
    names = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm"]
    special = [f"<|{name}|>" for name in (*names, "startofprev", "nocaptions", "notimestamps")]
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *special]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = hf.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=special[1:])
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256)
    ends |= {"decoder_start_token_id": 257, "begin_suppress_tokens": [256]}
    sizes = {"vocab_size": len(ids) + 51, "max_source_positions": 50, "max_target_positions": 32}
    config = hf.WhisperConfig(**sizes, **ends, **_BOTH_HALVES, d_model=32, num_mel_bins=8)
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(8, chunk_length=1), tokenizer)
    _saved(folder, hf.WhisperForConditionalGeneration, config, processor)
    hf.GenerationConfig(
        **ends,
        **{"max_length": 32, "is_multilingual": True, "suppress_tokens": [*range(257, 265)]},
        lang_to_id={name: ids[name] for name in special[2:4]},
        task_to_id={"translate": 260, "transcribe": 261},
        prev_sot_token_id=263,
        no_timestamps_token_id=265,
        max_initial_timestamp_index=5,
    ).save_pretrained(folder)
    return folder


def encoder(folder, kind=hf.BertModel, limit=32, **settings):
    sizes = {"vocab_size": 57, "intermediate_size": 48, "max_position_embeddings": limit}
    config = hf.BertConfig(**SIZES, **sizes, initializer_range=0.3, **settings)
    return _saved(folder, kind, config, letter_tokenizer())


def text_classifier(folder, labels):
    return encoder(folder, hf.BertForSequenceClassification, id2label=dict(enumerate(labels)))


def image_classifier(folder):
    sizes = {"image_size": 16, "patch_size": 8, "intermediate_size": 48, "initializer_range": 0.3}
    config = hf.ViTConfig(**SIZES, **sizes, id2label=dict(enumerate(["cat", "dog", "owl"])))
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    return _saved(folder, hf.ViTForImageClassification, config, processor)


def random_blocks(name, outputs, blocks, generator):
    """A weight as GGUF stores it, with any integers, and scales that keep its values under 1."""
    form = FORMATS[name]
    rows = generator.integers(256, size=(outputs, blocks, form.nbytes), dtype=np.uint8)
    largest = 2.0**-form.bits / (1 if form.size == 32 else 64)
    for at in form.halves:
        scales = generator.uniform(-largest, largest, (outputs, blocks, 1)).astype(np.float16)
        rows[..., at : at + 2] = scales.view(np.uint8)
    return rows.reshape(outputs, -1)
