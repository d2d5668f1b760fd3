"""`generate` on tiny decoders with random weights, against eager's tokens; and gradients."""

import copy

import pytest
import torch
import transformers as hf

import dynamo_xla
from tests import padding_helpers
from tests.helpers import assert_close, on_xla, xla

COMMON = {
    **{"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3},
}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOW = {**GATED, "sliding_window": 12}
EXPERTS = {**GATED, "num_experts_per_tok": 2}
FAMILIES = {
    "bloom": {},
    "codegen": {"rotary_dim": 4},
    "cohere": GATED,
    "falcon": {"alibi": True},
    "gemma": {**GATED, "head_dim": 8},
    "gemma2": {**WINDOW, "head_dim": 8},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "granite": GATED,
    "llama": GATED,
    "mistral": WINDOW,
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "mpt": {},
    "olmo2": GATED,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi": GATED,
    "phi3": GATED,
    "qwen2": GATED,
    "qwen3": {**GATED, "head_dim": 8},
    "stablelm": GATED,
    "starcoder2": WINDOW,
}


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_eagers(family):
    config = hf.AutoConfig.for_model(family, **COMMON, **FAMILIES[family])
    eager = hf.AutoModelForCausalLM.from_config(config).eval()
    ours = dynamo_xla.compile_generation(copy.deepcopy(eager))
    for length in (9, 7):
        prompt = torch.randint(2, 64, (2, length))
        prompt[0, :3] = 0
        settings = {"attention_mask": prompt.ne(0).long(), "max_new_tokens": 7, "do_sample": False}
        with padding_helpers.poisoned() as sizes, on_xla():
            assert torch.equal(
                ours.generate(prompt, **settings), eager.generate(prompt, **settings)
            )
        assert any(size.waste for size in sizes)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "falcon"])
def test_padded_gradients(family):
    settings = COMMON | {"initializer_range": 0.1} | FAMILIES[family]
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **settings)).eval()
    text = torch.randint(2, 64, (2, 9))
    text[0, :3] = 0
    text, mask = padding_helpers.symbolic([text, text.ne(0).long()], [1])

    def gradients(run):
        loss = run(text, attention_mask=mask, labels=text, use_cache=False).loss
        return torch.autograd.grad(loss, [*model.parameters()])

    with padding_helpers.poisoned(), on_xla():
        assert_close(gradients(xla(model)), gradients(model))
