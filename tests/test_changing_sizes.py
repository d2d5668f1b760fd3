"""Sizes that are used as values, and sizes that are equal but have symbols of their own."""

import pytest
import torch
import torch.nn.functional as F

from dynamo_xla import metrics
from dynamo_xla.graph import events
from dynamo_xla.lowering.ops import activations
from tests import padding_helpers
from tests.helpers import assert_close, on_xla, xla

#: Each with the shapes of its inputs for a size.
PROGRAMS = {
    "diagonal": (lambda x: x.tril(x.shape[1] - x.shape[0]), lambda n: [(n, 2 * n + 1)]),
    "float range": (lambda x: x * torch.arange(0.0, len(x)).cos(), lambda n: [(n,)]),
    "scaled matmul": (lambda x: x.addmm(x, x.T @ x, alpha=len(x) / 8), lambda n: [(n, n + 2)]),
    "decomposed": (lambda x, y: x.addr(x[0], x[0], alpha=len(y) / 8), lambda n: [(n, n), (n + 1,)]),
    "root": (lambda x: x.sum() / len(x) ** 0.5, lambda n: [(n,)]),
    "window": (lambda x, y: x.slice_scatter(y, 0, 2, -1), lambda n: [(n + 3,), (n,)]),
    "tail": (lambda x, y: x[3:].maximum(y), lambda n: [(n + 3,), (n,)]),
    "middle": (lambda x: x[len(x) // 2] + x.sort(0).values, lambda n: [(n, 3)]),
    "equal": (lambda x, y: x.maximum(y), lambda n: [(n,), (n,)]),
    "gradient by hand": (
        lambda x, grad: torch.nn.grad.conv1d_input(x.shape, torch.arange(3.0).view(1, 1, 3), grad),
        lambda n: [(1, 1, n + 2), (1, 1, n)],
    ),
}


@pytest.mark.parametrize(
    "route", [padding_helpers.PADDED, padding_helpers.EXACT, padding_helpers.EXPORTED]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_are_eagers(name, route):
    function, shapes = PROGRAMS[name]
    is_exported = route == padding_helpers.EXPORTED
    if is_exported:
        compiled = padding_helpers.through_a_bundle(function)
    else:
        compiled = padding_helpers.compile_padded(function, route=route)
    for size in (6,) if is_exported else (6, 12):
        inputs = [*map(torch.randn, shapes(size))]
        with padding_helpers.poisoned(), on_xla(executions=1):
            assert_close(compiled(*inputs), function(*inputs))


def test_a_size_that_settles_gets_an_executable_of_its_own():
    function = PROGRAMS["float range"][0]
    compiled = xla(function)
    with on_xla(executions=81, compiles=3):
        for x in map(torch.randn, [90, *[70] * 80]):
            assert_close(compiled(x), function(x))


def test_a_padded_lowering_that_fails_gives_way_to_an_exact_one(monkeypatch):
    def fail(*args):
        raise ValueError("a fault in a padding rule")

    monkeypatch.setattr(activations, "for_compute", lambda x: x if x.size == 5 else fail())
    monkeypatch.setattr(events.Event, "__call__", lambda *facts: False)  # as outside the tests
    x = torch.randn(5)
    with pytest.warns(UserWarning, match="a fault in a padding rule"), on_xla(executions=1):
        assert_close(padding_helpers.compile_padded(torch.softmax)(x, 0), x.softmax(0))


def test_waste_is_capped_over_all_dimensions_together():
    x = padding_helpers.symbolic(torch.randn(9, 17, 65, 65, 17))
    with padding_helpers.poisoned() as sizes, on_xla(executions=1):
        assert_close(xla(F.relu)(x), x.relu())
    assert any(size.waste for size in sizes) and metrics.snapshot().compiles == 1
    padded = torch.tensor([size.bucket / size.size for size in sizes]).prod() * x.numel()
    assert padded <= 1.5 * x.numel() + 2**22


def test_a_size_that_data_decides_can_be_sliced_and_written():
    def function(x, count):
        rows = x.new_zeros(len(x), count.item(), x.shape[2], 6)
        rows[:, :3, :, 2:] = x
        return rows

    arguments = torch.randn(2, 3, 5, 4), torch.tensor(7)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(function, backend="xla", dynamic=True)
        assert_close(compiled(*arguments), function(*arguments))
    assert metrics.snapshot().executions


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(1),
        lambda x: x.squeeze(),
        lambda x: x.select(3, x.shape[3] - 2) * 2,
        lambda x: torch.max_pool2d(x, 3, 1, 1),
    ],
)
def test_a_bundle_with_every_size_free_gives_eagers_result(function):
    x = torch.randn(2, 1, 3, 4)
    torch.testing.assert_close(padding_helpers.through_a_bundle(function)(x), function(x))


@pytest.mark.parametrize(
    "reshaped", [lambda x: x.flatten(1), lambda x: x.reshape(-1), lambda x: x[:1, :1].contiguous()]
)
@pytest.mark.parametrize("width", [3, 7])
def test_a_write_reaches_a_bundles_reshape_if_it_does_in_eager(reshaped, width):
    def function(x):
        result = reshaped(x[..., 1:][..., ::4])
        x.fill_(2)
        return result + x.to("cpu", copy=True).double().sum()

    x = torch.randn(4, 5, width)
    assert_close(padding_helpers.through_a_bundle(function)(x.clone()), function(x))


def test_a_bundle_writes_to_a_row_that_a_size_selects():
    def function(x, index):
        upper = x[..., 1:].triu(x.shape[0] - 8)
        row = upper.select(0, upper.shape[0] - 7)
        row.index_copy_(0, index[:1], row.narrow(0, row.shape[0] - 1, 1).flip(0))
        return upper

    inputs = torch.randn(8, 12), torch.arange(3)
    assert_close(padding_helpers.through_a_bundle(function)(*inputs), function(*inputs))


def test_a_bundle_pools_large_windows_of_free_sizes():
    x, pool = torch.randn(2, 3, 14, 39), lambda x: F.max_pool2d(x, 9, 2, 1, return_indices=True)
    assert_close(padding_helpers.through_a_bundle(pool)(x), pool(x))
