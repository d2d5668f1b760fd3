"""The generation engine without HTTP: families of decoders, narrow weights, and reused slots."""

import copy

import psutil
import pytest
import torch
import transformers as hf

from dynamo_xla.cli.arguments import parser
from dynamo_xla.cli.serve import settings_of
from dynamo_xla.integrations import decoders, quantization
from dynamo_xla.model import ModelError
from dynamo_xla.serving.generate.model_runner import TokenChunk
from dynamo_xla.serving.generate.starting import start_runner
from tests.helpers import on_xla, xla
from tests.test_decoder_families import COMMON, FAMILIES, GATED

LONG = {"short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "rope_type": "longrope"}
SERVED = {
    **{name: FAMILIES[name] for name in ("gemma2", "gpt2", "gptj", "mistral", "mixtral", "opt")},
    "llama": {**GATED, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "phi3": {**GATED, "rope_parameters": LONG, "original_max_position_embeddings": 300},
    "lfm2": {**GATED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4},
    "qwen3_5_text": {
        **{**GATED, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"]},
        **{f"linear_{x}_head_dim": 8 for x in ("key", "value")},
        **{f"linear_num_{x}_heads": 2 for x in ("key", "value")},
    },
}
NARROW = {
    "bfloat16": (torch.nn.Module.bfloat16, 0.51, 0.1),
    "int8": (quantization.to_int8, 0.32, 0.1),
}


def tiny(family, **changes):
    config = hf.AutoConfig.for_model(family, **COMMON, **(SERVED | FAMILIES | changes)[family])
    return hf.AutoModelForCausalLM.from_config(config).eval()


def runner_for(model, *flags):
    arguments = parser().parse_args(["serve", "-", "--slots=3", "--context=200", *flags])
    return start_runner(model, (), settings_of(arguments))


def logits_at(runner, texts):
    """After each text, read in chunks into a slot of its own, with the last tokens fed together."""
    for slot, text in enumerate(texts):
        start = 0
        runner.reset_slot(slot, slot, 0)
        while left := len(text) - 1 - start:
            shape = runner.shape_for(tokens=left)
            runner.run([TokenChunk(slot, start, text[start:-1][: shape.tokens])], shape)
            start += min(shape.tokens, left)
    chunks = [TokenChunk(slot, len(text) - 1, text[-1:]) for slot, text in enumerate(texts)]
    return runner.run(chunks, runner.shape_for(rows=len(texts)))


def addresses(runner):
    return [array.unsafe_buffer_pointer() for array in runner._states.arrays]


def texts_and_logits(model):
    texts = [torch.randint(2, 64, (length,)).tolist() for length in (199, 20)]
    with torch.no_grad():
        return texts, torch.stack([model(torch.tensor([t])).logits[0, -1].float() for t in texts])


@pytest.mark.slow
@pytest.mark.parametrize("family", SERVED)
def test_rows_at_different_positions_get_eagers_logits(family):
    model = tiny(family, **SERVED)
    assert decoders.unsupported_reason(model) is None
    runner, (texts, expected) = runner_for(model), texts_and_logits(model)
    assert runner.shape_for(rows=3).rows == 3
    with on_xla(compiles=0):
        torch.testing.assert_close(logits_at(runner, texts), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", NARROW)
@pytest.mark.slow
def test_narrow_weights_stay_narrow_and_the_cache_stays_in_place(kind):
    wide = tiny("qwen2")
    model = copy.deepcopy(wide)
    narrow, share, error = NARROW[kind]
    narrow(model)
    sizes = [sum(x.nbytes for x in each.state_dict().values()) for each in (model, wide)]
    assert sizes[0] < sizes[1] * share
    runner, (texts, expected) = runner_for(model), texts_and_logits(wide)
    before = addresses(runner)
    with on_xla(compiles=0):
        assert (logits_at(runner, texts) - expected).norm() < error * expected.norm()
    assert addresses(runner) == before


@pytest.mark.slow
def test_on_another_device_the_cache_stays_there():
    model = tiny("qwen2").half()
    (texts, expected), runner = texts_and_logits(model), runner_for(model, "--device=cpu:0")
    before = addresses(runner)
    with on_xla(compiles=0):
        assert (logits_at(runner, texts) - expected).norm() < 0.02 * expected.norm()
    assert addresses(runner) == before


def test_8_bit_layers_multiply_by_their_rounded_weights():
    model, x = torch.nn.Sequential(torch.nn.Linear(48, 40)), torch.randn(3, 5, 48)
    x[0, 0] = 0
    quantization.to_int8(model)
    expected = torch.nn.functional.linear(x, model[0].weight, model[0].bias)
    with torch.no_grad(), on_xla(executions=1):
        torch.testing.assert_close(xla(model)(x), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("flags", [(), pytest.param(("--device=cpu:0",), marks=pytest.mark.slow)])
def test_a_reset_slot_has_the_copied_prefix_and_no_earlier_nan(flags):
    model = tiny("gemma2")  # its attention reads the whole slot
    model.model.embed_tokens.weight.data[1] = torch.nan
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    runner, (texts, expected) = runner_for(model, *flags), texts_and_logits(model)
    assert logits_at(runner, [[1] * 150] * 3).isnan().all()
    torch.testing.assert_close(logits_at(runner, texts), expected, rtol=1e-3, atol=1e-4)
    with on_xla(compiles=0):
        runner.reset_slot(0, 1, 15)
        continued = runner.run([TokenChunk(0, 15, texts[1][15:])], runner.shape_for(tokens=64))
    torch.testing.assert_close(continued, expected[1:], rtol=1e-3, atol=1e-4)


def test_what_cannot_be_served_says_why():
    assert "no static cache" in decoders.unsupported_reason(tiny("falcon"))
    with pytest.raises(ModelError, match=r"needs 0\.1 MB\. Raise --cache-mb"):
        runner_for(tiny("llama"), "--cache-mb=0.01")


@pytest.mark.slow
def test_without_kernels(no_kernels):
    model = tiny("qwen2")
    quantization.to_int4(model)
    runner, (texts, expected) = runner_for(model), texts_and_logits(model)
    assert not any(step.executable.description.kernels for step in runner.plan.steps.values())
    assert (logits_at(runner, texts) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
def test_unused_slots_take_no_memory():
    model, process = tiny("qwen2"), psutil.Process()
    runner_for(model)
    before, runner = process.memory_info().rss, runner_for(model, "--slots=128", "--context=32000")
    assert process.memory_info().rss - before < runner.plan.layout.nbytes / 4


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
@torch.no_grad()
def test_4_bit_layers_compute_with_their_rounded_weights(family):
    wide, ids = tiny(family), torch.randint(64, (2, 9))
    quantization.to_int4(model := copy.deepcopy(wide))
    narrow = {name: x for name, x in model.named_modules() if hasattr(x, "tiles")}
    assert {x.format for x in narrow.values()} == {"Q4_0", "Q8_0"}
    assert model.lm_head.tiles is model.get_input_embeddings().tiles
    for name, layer in narrow.items():
        weight = wide.get_submodule(name).weight
        weight = weight.T if hasattr(layer, "nf") else weight
        assert (layer.weight - weight).norm() < 0.1 * weight.norm()
        weight.copy_(layer.weight)
    assert (model(ids).logits - wide(ids).logits).norm() < 0.05 * wide(ids).logits.norm()


def test_a_step_runs_on_kernels():
    steps = runner_for(tiny("llama"), "--slots=1").plan.steps
    used = {name.split(".")[1] for x in steps.values() for name in x.executable.description.kernels}
    assert used >= {"attention", "rotary", "write_to_slots", "leave_unwritten"}
