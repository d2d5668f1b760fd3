"""A `GradScaler` in a whole step."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

import dynamo_xla
from dynamo_xla import metrics
from tests.helpers import assert_close, on_xla

DAMPED = functools.partial(optim.SGD, momentum=0.9, dampening=0.5)
whole = dynamo_xla.compile(full_graph=True)


def history(wrap, make_optimizer, overflows, clips=False, updates_inside=True):
    """All that the user can see, after each of six steps."""
    torch.manual_seed(0)
    model, batches, seen = nn.Linear(4, 3), torch.randn(6, 5, 4), []
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=2)
    batches[overflows, 0, 0] = torch.inf

    @wrap
    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        if updates_inside:
            scaler.update()

    for x in batches:
        step(x)
        if not updates_inside:
            scaler.update()
        state = [[x for _, x in sorted(each.items())] for each in optimizer.state.values()]
        grads = [p.grad for p in model.parameters()]
        seen.append(copy.deepcopy([model.state_dict(), state, grads, scaler.state_dict()]))
    return seen


@pytest.mark.parametrize(
    ("make", "overflows", "settings"),
    [
        (DAMPED, [0, 3], {}),
        (functools.partial(DAMPED, fused=True), [1], {"updates_inside": False}),
        (optim.AdamW, [0, 1], {"clips": True}),
        (functools.partial(optim.AdamW, fused=True), [0, 4], {}),
    ],
)
def test_it_is_one_execution_that_skips_an_overflowed_step(make, overflows, settings):
    with on_xla(executions=6, compiles=1):
        actual = history(whole, make, overflows, **settings)
    assert_close(actual, history(lambda step: step, make, overflows, **settings))


def test_a_fused_step_that_is_split_leaves_unscaling_to_torch():
    def split(step):
        return dynamo_xla.compile(lambda x: (torch._dynamo.graph_break(), step(x)))

    make = functools.partial(optim.AdamW, fused=True)
    with pytest.warns(dynamo_xla.XlaWarning):
        assert_close(history(split, make, [1]), history(lambda step: step, make, [1]))
    assert metrics.snapshot().fallbacks["AdamW.step"] == 6


def test_a_second_step_before_the_update_raises_as_in_eager():
    weight, scaler = nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    optimizer = optim.SGD([weight], 0.25)

    @dynamo_xla.compile
    def step():
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)

    with on_xla(executions=1):
        step()
    with pytest.warns(dynamo_xla.XlaWarning), pytest.raises(RuntimeError, match="already been"):
        step()
    assert weight.tolist() == [0.75] * 3
