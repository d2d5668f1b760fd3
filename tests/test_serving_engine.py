"""The generation engine without HTTP: families of decoders, narrow weights, and growing text."""

import copy
import random

import pytest
import torch
import transformers as hf

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.cli.arguments import parser
from dynamo_xla.cli.serve import settings_of
from dynamo_xla.integrations import decoders, narrowing
from dynamo_xla.model import ModelError
from dynamo_xla.serving.generate.steps import Feed, Steps
from dynamo_xla.serving.generate.text import GrowingText
from tests import tiny_models
from tests.helpers import on_xla, xla
from tests.test_decoder_families import COMMON, FAMILIES, GATED

LONG = {"short_factor": [1.5] * 4, "long_factor": [4.0] * 4, "rope_type": "longrope"}
SERVED = {
    **{name: FAMILIES[name] for name in ("gemma2", "gpt2", "gptj", "mistral", "mixtral", "opt")},
    "llama": {**GATED, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "phi3": {**GATED, "rope_parameters": LONG, "original_max_position_embeddings": 300},
}


def tiny(family, **changes):
    config = hf.AutoConfig.for_model(family, **COMMON, **(SERVED | FAMILIES | changes)[family])
    return hf.AutoModelForCausalLM.from_config(config).eval()


def steps_for(model, *flags):
    arguments = parser().parse_args(["serve", "-", "--slots=3", "--context=200", *flags])
    steps = Steps(model, settings_of(arguments))
    steps.warm_up()
    return steps


def scores_at(steps, texts):
    """After each text, read in chunks into a slot of its own, with the last tokens fed together."""
    for slot, text in enumerate(texts):
        for start in range(0, len(text) - 1, steps.chunk):
            steps.run([Feed(slot, start, text[:-1][start : start + steps.chunk])])
    return steps.run([Feed(slot, len(text) - 1, text[-1:]) for slot, text in enumerate(texts)])


def texts_and_scores(model):
    texts = [torch.randint(2, 64, (length,)).tolist() for length in (199, 20)]
    with torch.no_grad():
        return texts, torch.stack([model(torch.tensor([t])).logits[0, -1].float() for t in texts])


@pytest.mark.slow
@pytest.mark.parametrize("family", SERVED)
def test_rows_at_different_positions_get_eagers_scores(family):
    model = tiny(family, **SERVED)
    assert decoders.obstacle(model) is None
    steps, (texts, expected) = steps_for(model), texts_and_scores(model)
    with on_xla(compiles=0):
        torch.testing.assert_close(scores_at(steps, texts), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
@pytest.mark.slow
def test_narrow_weights_stay_narrow_and_the_cache_is_not_copied(kind):
    wide = tiny("qwen2")
    model = copy.deepcopy(wide)
    model.bfloat16() if kind == "bfloat16" else narrowing.to_int8(model)
    sizes = [sum(x.nbytes for x in each.state_dict().values()) for each in (model, wide)]
    assert sizes[0] < sizes[1] * (0.51 if kind == "bfloat16" else 0.32)
    steps, (texts, expected) = steps_for(model), texts_and_scores(wide)
    copied = metrics.snapshot().bytes_copied
    with on_xla(compiles=0):
        assert (scores_at(steps, texts) - expected).norm() < 0.1 * expected.norm()
    assert metrics.snapshot().bytes_copied - copied < 3 * 200 * 16 * 2


@pytest.mark.slow
def test_on_another_device_the_cache_stays_there():
    model = tiny("qwen2").half()
    (texts, expected), steps = texts_and_scores(model), steps_for(model, "--device=cpu:0")
    copied = metrics.snapshot().bytes_copied
    with on_xla(compiles=0):
        assert (scores_at(steps, texts) - expected).norm() < 0.02 * expected.norm()
    assert metrics.snapshot().bytes_copied - copied < 3 * 200 * 16 * 2
    dynamo_xla.sync()


def test_8_bit_layers_multiply_by_their_rounded_weights():
    model, x = torch.nn.Sequential(torch.nn.Linear(48, 40)), torch.randn(3, 5, 48)
    x[0, 0] = 0
    narrowing.to_int8(model)
    expected = torch.nn.functional.linear(x, model[0].weight, model[0].bias)
    with torch.no_grad(), on_xla(executions=1):
        torch.testing.assert_close(xla(model)(x), expected, rtol=0, atol=2e-4)


def test_nan_that_an_earlier_sequence_left_reaches_no_other():
    model = tiny("llama")
    model.model.embed_tokens.weight.data[1] = torch.nan
    steps, (texts, expected) = steps_for(model), texts_and_scores(model)
    assert scores_at(steps, [[1] * 150] * 3).isnan().all()
    torch.testing.assert_close(scores_at(steps, texts), expected, rtol=1e-3, atol=1e-4)


def test_what_cannot_be_served_says_why():
    assert "no static cache" in decoders.obstacle(tiny("falcon"))
    with pytest.raises(ModelError, match=r"needs 0\.1 MB\. Raise --cache-mb"):
        steps_for(tiny("llama"), "--cache-mb=0.01")


def test_text_comes_in_whole_characters_and_ends_before_the_first_stop():
    tokenizer, choose = tiny_models.byte_tokenizer(), random.Random(0)
    for _ in range(300):
        whole = "".join(choose.choices("ab é😀語", k=choose.randint(1, 12)))
        stop = "".join(choose.choices("abé😀", k=choose.randint(1, 3)))
        text, sent = GrowingText(tokenizer.decode, (), [stop]), ""
        tokens = tokenizer(whole, add_special_tokens=False).input_ids
        for count, token in enumerate(tokens, 1):
            sent += text.add(token, is_last=count == len(tokens))
            if text.has_stopped:
                break
        assert (sent, text.has_stopped) == (whole.partition(stop)[0], stop in whole)
