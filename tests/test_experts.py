"""Products in groups, and the mixtures of experts that use them."""

import itertools
import random

import pytest
import torch
import transformers as hf

import dynamo_xla
from tests.helpers import assert_close, gradients, on_xla, xla


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).bfloat16().requires_grad_()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("shapes", ["2d 3d", "2d 3d turned", "2d 2d", "3d 2d"])
def test_groups_of_any_sizes(shapes, portable):
    x, y = {
        "2d 3d": (whole_numbers(200, 8), whole_numbers(5, 8, 16)),
        "2d 3d turned": (whole_numbers(200, 8), whole_numbers(5, 16, 8).mT),
        "2d 2d": (whole_numbers(8, 200), whole_numbers(200, 16)),
        "3d 2d": (whole_numbers(5, 16, 8), whole_numbers(8, 200)),
    }[shapes]
    compiled, draws = (
        xla(lambda *args: torch._grouped_mm(*args), kernels=not portable),
        random.Random(0),
    )
    cuts = [sorted(8 * draws.randrange(26) for _ in range(4)) for _ in range(8)]
    for cut in [[0] * 4, [200] * 4, *cuts]:
        ends = torch.tensor([*cut, 200], dtype=torch.int32)
        expected = torch._grouped_mm(x, y, ends)
        grad = whole_numbers(*expected.shape)
        with on_xla(executions=2):
            actual = compiled(x, y, ends)
            ours = torch.autograd.grad(actual, (x, y), grad)
        theirs = torch.autograd.grad(expected, (x, y), grad)
        assert_close((actual, ours), (expected, theirs), rtol=0, atol=0)


def test_nan_stays_within_its_group_and_spare_rows_are_zero():
    from transformers.integrations import moe  # noqa: F401  # defines the op

    op = torch.ops.transformers.grouped_mm_fallback
    x, weight = torch.randn(37, 6), torch.randn(4, 6, 5)
    x[9, 2] = x[36, 0] = weight[1, 0, 0] = weight[3, 1, 1] = torch.nan
    args, ends = [x.requires_grad_(), weight.requires_grad_()], torch.tensor([9, 9, 30, 35])
    expected = op(*args, ends)
    with on_xla(executions=2):
        actual = xla(lambda *args: op(*args))(*args, ends)
        assert_close((actual, gradients(actual, args)), (expected, gradients(expected, args)))


@pytest.mark.slow
def test_a_mixture_of_experts_is_one_graph_for_inference_and_for_a_step():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads, initializer_range=0.3))

    def loss_and_gradients(ids):
        loss = model(ids, labels=ids, use_cache=False).loss
        return loss.detach(), torch.autograd.grad(loss, [*model.parameters()])

    compiled = [dynamo_xla.compile(each, full_graph=True) for each in (model, loss_and_gradients)]
    for ids in itertools.starmap(torch.randint, [(64, (2, 9)), (1, (2, 9))]):
        with on_xla(executions=2):
            assert_close(compiled[1](ids), loss_and_gradients(ids))
            with torch.no_grad():
                assert_close(compiled[0](ids, use_cache=False).logits, model(ids).logits)
