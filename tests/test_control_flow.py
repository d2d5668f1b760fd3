"""Branches, loops and recurrent layers as XLA control flow."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

import dynamo_xla
from tests.helpers import assert_close, check, gradients, on_xla, xla


def test_cond_takes_either_branch_with_one_executable():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos(), (x,))

    compiled = xla(function)
    with on_xla(executions=4, compiles=2):
        for sign in (1.0, -1.0):
            x = (torch.rand(4) * sign).requires_grad_()
            expected = x.sin() * 2 if sign > 0 else x.cos()
            actual = compiled(x)
            assert_close((actual, gradients(actual, [x])), (expected, gradients(expected, [x])))


def test_only_the_branch_that_runs_checks_its_data():
    table = torch.arange(3.0)
    compiled = xla(lambda i, use: torch.cond(use, lambda i: table[i], lambda i: i * 0.0, (i,)))
    with on_xla(executions=2):
        assert compiled(torch.tensor([7]), torch.tensor(False)) == 0
        with pytest.raises(IndexError, match="index 7"):
            compiled(torch.tensor([7]), torch.tensor(True))


def test_while_loop():
    def doublings(x):
        start = torch.zeros((), dtype=torch.int64), x
        return while_loop(lambda n, x: x.sum() < 100, lambda n, x: (n + 1, x * 2), start)

    with on_xla(executions=1):
        assert_close(xla(doublings)(torch.ones(3)), (torch.tensor(6), torch.full((3,), 64.0)))


@pytest.mark.parametrize("loop", ["while", "scan"])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x @ x,
        lambda x: x.slice_scatter(x[:1] * 2, 0, 1, 2),
        lambda x: torch.layer_norm(x, [2]),
        lambda x: torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: -x, (x,)),
    ],
)
def test_a_loop_over_a_few_numbers(loop, body):
    def thrice(x):
        if loop == "scan":
            return scan(lambda x, row: (body(x), row + 1), x, torch.zeros(3))[0]
        start = torch.zeros((), dtype=torch.int64), x
        return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, body(x)), start)[1]

    x = torch.rand(2, 2)
    with on_xla(executions=1):
        actual = xla(thrice)(x)
    assert_close(actual, body(body(body(x))))


def test_scan():
    x = torch.randn(5, 3)
    with on_xla(executions=1):
        total, sums = xla(lambda x: scan(lambda c, row: (c + row, (c + row) * 2), x[0] * 0, x))(x)
    assert_close((total, sums), (x.sum(0), 2 * x.cumsum(0)))


def test_a_size_may_choose_the_branch():
    check(lambda x: torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,)), torch.randn(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(4, 6, bias=False, proj_size=3),
        lambda: nn.GRU(4, 6, 2),
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_are_scans_forward_and_backward(make):
    module, x = make(), torch.randn(40, 40, 4)
    expected, weights = module(x), list(module.parameters())
    with on_xla(executions=2):
        actual = dynamo_xla.compile(module, full_graph=True)(x)
        ours = gradients(actual[0].mean(0), weights)
    assert_close((actual, ours), (expected, gradients(expected[0].mean(0), weights)))
    assert dynamo_xla.explain(module, x).graphs[0].ops < 100


def test_a_recurrent_layer_in_a_checkpointed_block_is_a_scan_too():
    module, x = torch.nn.GRU(4, 5), torch.randn(40, 3, 4)

    def block(x):
        return torch.utils.checkpoint.checkpoint(lambda x: module(x)[0], x, use_reentrant=False)

    with on_xla(executions=1):
        assert_close(dynamo_xla.compile(block, full_graph=True)(x), block(x))
    assert dynamo_xla.explain(block, x).graphs[0].ops < 100
