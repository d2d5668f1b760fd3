import itertools

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils.checkpoint import checkpoint

import dynamo_xla
from dynamo_xla import metrics
from tests.helpers import assert_close, on_xla, xla


def test_draws_follow_torchs_generator_and_never_recompile():
    compiled, x = xla(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))), torch.ones(4096)
    with on_xla(executions=5, compiles=1):
        torch.manual_seed(1)
        first, sibling = compiled(x)
        state = torch.get_rng_state()
        following, _ = compiled(x)
        torch.set_rng_state(state)
        assert torch.equal(compiled(x)[0], following)
        torch.manual_seed(1)
        assert torch.equal(compiled(x)[0], first)
        torch.manual_seed(2)
        other, _ = compiled(x)
    for different in (sibling, following, other):
        assert abs(torch.corrcoef(torch.stack([first, different]))[0, 1]) < 0.06
    assert first.eq(0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert first.max() == pytest.approx(4 / 3)


def test_a_graph_that_draws_nothing_leaves_the_generator_alone():
    x, state = torch.ones(1, 1, 4, 4), torch.get_rng_state()
    with on_xla():
        xla(lambda x: F.scaled_dot_product_attention(x, x, F.dropout(x, 0.5, False)))(x)
    assert torch.equal(torch.get_rng_state(), state)


SAMPLERS = {
    "rand": torch.rand_like,
    "rand_bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16).float(),
    "rand_float64": lambda x: torch.rand_like(x.double()),
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint_like(x, -3, 9),
    "random_": lambda x: x.clone().random_(7),
    "uniform_": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(3, 2),
    "exponential_": lambda x: x.clone().exponential_(3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(0, 0.5),
    "geometric_": lambda x: x.clone().geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "poisson": lambda x: torch.poisson(x * 4),
    "gamma": lambda x: torch._standard_gamma(x * 2),
    "multinomial": lambda x: torch.multinomial(x[:5].cumsum(0), len(x), True),
    "multinomial_once": lambda x: torch.multinomial(x[:, None] * x[:5].cumsum(0), 2)[:, 1],
    "neighbours": lambda x: (r := torch.rand_like(x)) - r.roll(1),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_distribution_is_eagers(name):
    x = torch.ones(50_000)
    with on_xla(executions=1):
        actual = xla(SAMPLERS[name])(x)
    assert stats.ks_2samp(actual, SAMPLERS[name](x)).pvalue > 1e-4


def test_a_draw_for_each_row_is_not_made_again_for_each_element():
    def drop_path(x):
        return x + x.roll(3, 1) * (torch.rand(len(x), 1, 1) + 0.9).floor()

    (graph,) = dynamo_xla.explain(drop_path, torch.randn(1, 56, 96)).graphs
    loops = [body for body in graph.hlo.split("\n\n") if " xor(" in body]
    assert loops and not any("[1,56,96]" in body for body in loops)


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda context, grad: grad / 2)
CUTS = {
    "whole": lambda x: x / 2,
    "fallback": halve,
    "graph break": torch.compiler.disable(lambda x: x / 2),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_draw_depends_on_neither_the_cuts_nor_autograd():
    def run(cut, x):
        torch.rand(3)  # unused, and still counted
        return F.dropout(cut(F.dropout(x.exp(), 0.3)), 0.3) + torch.randn_like(x)

    results, states = [], []
    for cut, needs_grad in itertools.product(CUTS.values(), [False, True]):
        torch._dynamo.reset()
        torch.manual_seed(5)
        executions = metrics.snapshot().executions
        results.append(xla(run)(cut, torch.zeros(300, requires_grad=needs_grad)))
        states.append(torch.get_rng_state())
        assert metrics.snapshot().executions > executions
    assert_close(results[1:], results[:1] * 5)
    assert all(torch.equal(state, states[0]) for state in states)


def test_reentrant_checkpointing_recomputes_the_same_masks():
    x, block = torch.ones(500, requires_grad=True), xla(lambda x: F.dropout(F.dropout(x * 3)))
    with on_xla(executions=3):
        y = checkpoint(block, x, use_reentrant=True)
        y.sum().backward()
    assert_close(x.grad, y)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fallback_between_forward_and_backward_keeps_checkpointed_masks():
    weight = torch.nn.Parameter(torch.ones(500))
    optimizer = torch.optim.SGD([weight], 0.0)

    @dynamo_xla.compile
    def step():
        optimizer.zero_grad()
        y = checkpoint(lambda w: F.dropout(w * 3), weight, use_reentrant=False)
        halve(y).sum().backward()
        optimizer.step()
        return y.detach()

    y = step()
    assert metrics.snapshot().executions >= 2 and y.eq(0).any()
    assert_close(weight.grad, y / 2)
