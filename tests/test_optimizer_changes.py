"""Steps that do more to their optimizer than call it. Each gives eager's state, whole or split."""

import pytest
import torch
from torch import nn, optim

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.training import capture_checks, stock
from tests.helpers import assert_close, on_xla


def trained(wrap, make_optimizer, before_update=lambda model, optimizer: None, steps=3):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    optimizer = make_optimizer(model)

    def step():
        optimizer.zero_grad()
        model(x).logsumexp(1).square().mean().backward()
        before_update(model, optimizer)
        optimizer.step()

    step = wrap(step)
    for _ in range(steps):
        step()
    return model.state_dict(), [sorted(s.items()) for s in optimizer.state.values() if s]


def assert_as_eager(wrap, *arguments):
    (weights, state), (eager_weights, eager_state) = (
        trained(each, *arguments) for each in (wrap, lambda step: step)
    )
    assert_close(weights, eager_weights)
    assert [[key for key, _ in s] for s in state] == [[key for key, _ in s] for s in eager_state]
    assert_close(*([[value for _, value in s] for s in each] for each in (state, eager_state)))


def whole(step):
    return dynamo_xla.compile(step, full_graph=True)


def halve_rate(model, optimizer):
    optimizer.param_groups[0]["lr"].mul_(0.5)


@pytest.mark.parametrize("kind", [optim.Adam, optim.ASGD, optim.Rprop])
def test_a_tensor_rate_is_read_when_the_update_is_reached(kind):
    with on_xla(executions=3, compiles=1):
        assert_as_eager(whole, lambda m: kind(m.parameters(), torch.tensor(0.1)), halve_rate)


@pytest.mark.parametrize("kind", sorted(stock.STOCK))
def test_an_infinite_weight_spreads_no_nan(kind):
    def make(model):
        model.bias.data[2] = -torch.inf
        if kind == "Muon":  # it takes only matrices
            model.bias = nn.Parameter(model.bias.data[None])
        return getattr(optim, kind)(model.parameters(), lr=0.01)

    with on_xla(executions=3):
        assert_as_eager(whole, make)


def replace_state(model, optimizer):
    if state := optimizer.state.get(model.weight):
        state["momentum_buffer"] = state["momentum_buffer"] * 0.25


CHANGES = {
    "state replaced": replace_state,
    "state cleared": lambda model, optimizer: optimizer.state.clear(),
    "formula switched": lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
    "momentum off": lambda model, optimizer: optimizer.param_groups[0].update(momentum=0),
    "parameters replaced": lambda m, optimizer: optimizer.param_groups[0].update(params=[m.bias]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_capture_would_miss_splits_the_step(change):
    with pytest.warns(dynamo_xla.XlaWarning, match="several graphs"):
        assert_as_eager(
            dynamo_xla.compile, lambda m: optim.SGD(m.parameters(), 0.1, 0.9), CHANGES[change]
        )
    assert metrics.snapshot().executions


def test_sparse_gradients_are_applied_in_eager_and_counted():
    def run(wrap):
        torch.manual_seed(0)
        table = nn.Embedding(9, 2, sparse=True)
        optimizer = optim.Adagrad(table.parameters(), 0.1)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()

        step(torch.tensor([1, 5, 5])), step(torch.tensor([5, 0, 2]))
        return table.weight

    with pytest.warns(dynamo_xla.XlaWarning, match="sparse"):
        assert_close(run(dynamo_xla.compile), run(lambda step: step))
    assert metrics.snapshot().fallbacks["Adagrad.step"] == 2


class SkipsBiases(optim.Adam):
    def _init_group(self, group, *lists):
        return super()._init_group(group | {"params": group["params"][:1]}, *lists)


def test_a_subclass_that_gathers_its_own_parameters_is_not_given_the_stock_formula():
    with pytest.warns(dynamo_xla.XlaWarning, match="way of its own"):
        assert_as_eager(dynamo_xla.compile, lambda m: SkipsBiases(m.parameters(), 0.1))


@pytest.mark.parametrize("kind", sorted(stock.STOCK))
def test_every_argument_of_this_torchs_optimizers_is_handled(kind):
    assert capture_checks.unknown_arguments(kind) == {}


def test_an_argument_from_a_newer_torch_keeps_a_step_from_capture(monkeypatch):
    def make(model):
        return optim.SGD([{"params": model.parameters(), "novel": 1}], 0.1)

    monkeypatch.setattr(capture_checks, "unknown_arguments", lambda kind: {"novel": 0})
    with pytest.raises(dynamo_xla.GraphBreakError, match="argument novel is newer"):
        trained(whole, make)


def test_a_recipe_survives_its_encoding():
    group = {"amsgrad": True, "maximize": True}
    recipe = stock.UpdateSpec.of("Adam", nn.Parameter(torch.ones(1)), group)
    assert stock.UpdateSpec.decoded(recipe.encoded()) == recipe and recipe.flags == ("maximize",)


def test_a_step_in_a_script_that_cannot_be_imported_is_one_execution():
    script = (
        "import torch\n"
        "weight = torch.ones(2, requires_grad=True)\n"
        "def step():\n"
        "    torch.sum(weight * 3).backward()\n"
    )
    namespace = {"__name__": "<a script>"}
    exec(script, namespace)
    with on_xla(executions=1):
        whole(namespace["step"])()
    assert namespace["weight"].grad.tolist() == [3, 3]
