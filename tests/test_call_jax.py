"""JAX functions in torch: in eager, compiled, in a whole step and in a bundle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import pallas
from torch import nn

import dynamo_xla
from dynamo_xla import call_jax, metrics
from tests.helpers import assert_close, gradients, on_xla, xla

FACTOR = 2.0


def whole(function):
    return dynamo_xla.compile(function, full_graph=True)


def in_jax(pair, *, power, extra):
    y = jnp.tanh(pair["x"] @ pair["w"]) ** power + extra[0]
    return {"y": y, "others": (y.argmax(1), jnp.concatenate([y, y[1:]]).sum(1), None)}


def with_jax(x, w):
    return call_jax(in_jax, ({"x": x * 2, "w": w},), {"power": 2, "extra": [w.sum()]})


def with_torch(x, w):
    y = (x * 2 @ w).tanh() ** 2 + w.sum()
    return {"others": (y.argmax(1).int(), torch.cat([y, y[1:]]).sum(1), None), "y": y}


@pytest.mark.parametrize(
    "wrap", [whole, xla, lambda function: function], ids=["whole", "xla", "eager"]
)
def test_trees_gradients_and_changing_sizes(wrap):
    function, w = wrap(with_jax), torch.randn(4, 3, requires_grad=True)
    for rows in range(2, 6):
        x = torch.randn(rows, 4, requires_grad=True)
        ours, eager = function(x, w), with_torch(x, w)
        assert_close(ours, eager)
        assert_close(*(gradients(each["others"][1], (x, w)) for each in (ours, eager)))
    counts = metrics.snapshot()
    assert (counts.executions, counts.fallbacks) == (0 if function is with_jax else 8, {})


def test_sizes_stay_symbolic_unless_the_function_needs_them():
    symbolic = whole(lambda x: call_jax(lambda y: y[::2].repeat(3) / len(y.shape), (x,)))
    branching = whole(lambda x: call_jax(lambda y: y[:2] if len(y) > 4 else y.mean(), (x,)))
    with torch._dynamo.config.patch(recompile_limit=2), on_xla(executions=4):
        for x in map(torch.randn, range(4, 8)):
            assert_close(symbolic(x), x[::2].repeat_interleave(3))
    with on_xla(executions=4):
        for x in map(torch.randn, range(3, 7)):
            assert_close(branching(x), x[:2] if len(x) > 4 else x.mean())


def test_complex_and_second_gradients():
    x = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    with jax.enable_x64(True):
        assert torch.autograd.gradgradcheck(
            lambda y: call_jax(lambda z: jnp.sin(z) * z.conj(), (y,)), x
        )
        assert torch.autograd.gradcheck(lambda y: call_jax(jnp.exp, (y,)), x)


def test_it_sees_the_users_64_bit_setting():
    def function(x):
        return call_jax(lambda y: (y + 1, jnp.arange(2)), (x,))

    compiled, x = whole(function), torch.ones(2, dtype=torch.float64)
    for is_on, dtypes in (
        (False, [torch.float32, torch.int32]),
        (True, [torch.float64, torch.int64]),
    ):
        with jax.enable_x64(is_on), on_xla(executions=1):
            assert [y.dtype for y in compiled(x)] == [y.dtype for y in function(x)] == dtypes


def test_a_pallas_kernel():
    def kernel(x, out):
        out[...] = x[...] * 2 + pallas.program_id(0)

    def by_rows(x):
        rows = pallas.BlockSpec((1, 8), lambda row: (row, 0))
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(
            kernel, result, grid=(len(x),), in_specs=[rows], out_specs=rows, interpret=True
        )(x)

    x = torch.randn(4, 8)
    with on_xla(executions=1):
        assert_close(whole(lambda y: call_jax(by_rows, (y,)))(x), x * 2 + torch.arange(4)[:, None])


def scaled(x):
    return x * FACTOR


def test_no_cache_outlives_a_change_to_the_function(disk_cache, monkeypatch):
    def times(factor):
        return lambda y: y * factor

    class Scaler:
        def __call__(self, y):
            return y * self.factors[0]

    x, scaler = torch.ones(2), Scaler()
    scaler.factors = np.zeros(1, np.float32)
    passed = whole(lambda fn, y: call_jax(fn, (y,)))
    wrapped = whole(lambda fn, y: call_jax(lambda z: fn(z) + 0, (y,)))
    named = whole(lambda y: call_jax(lambda z: scaled(z), (y,)))
    numbered = whole(lambda y, n: call_jax(jnp.multiply, (y, n)))
    for factor in (2.0, 3.0, 2.0):
        monkeypatch.setitem(globals(), "FACTOR", scaler.factors.fill(factor) or factor)
        with on_xla(executions=6):
            results = [
                passed(fn, x)
                for fn in (times(factor), scaler, functools.partial(jnp.multiply, factor))
            ]
            results += wrapped(times(factor), x), named(x), numbered(x, factor)
        assert_close([*results, call_jax(scaled, (x,))], [x * factor] * 7)
    with on_xla(compiles=0):  # a new function object that is the same function
        passed(times(3.0), x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x):
        return call_jax(jax.nn.softmax, (self.linear(x),), {"axis": 0})


def test_in_a_bundle(tmp_path):
    model, free = Model(), ({0: torch.export.Dim("batch")},)
    dynamo_xla.export(model, (torch.randn(2, 4),), tmp_path / "b", free, platforms=["cpu", "cuda"])
    with on_xla(executions=1):
        assert_close(
            dynamo_xla.load(tmp_path / "b")(x := torch.randn(5, 4)), model.linear(x).softmax(0)
        )


def test_arguments_must_be_a_tuple():
    with pytest.raises(TypeError, match="as a tuple"):
        call_jax(jnp.sin, torch.ones(2))


def test_a_lambda_over_a_module_a_size_and_a_jitted_function():
    class Scaled(torch.nn.Module):
        factor, negate = 2.0, jax.jit(jnp.negative)

        def scale(self, z):
            return z * self.factor

        def forward(self, x, negate):
            rows = len(x)
            y = call_jax(lambda z, by=rows: negate(z) * self.factor + by + rows, (x,))
            return y + call_jax(self.scale, (x * 3,))

    compiled = whole(model := Scaled())
    for rows, model.factor in ((2, 2.0), (3, 2.0), (4, 5.0), (3, 7.0)):
        with on_xla(executions=1):
            x = torch.randn(rows)
            assert_close(compiled(x, Scaled.negate), 2 * (x * model.factor + rows))


def test_an_attribute_that_the_compiled_code_sets_is_seen():
    def function(x, holder):
        holder.factor += 1
        return call_jax(lambda z: z * holder.factor, (x + 1,))

    holder, compiled = type("Holder", (), {"factor": 1})(), xla(function)
    assert [compiled(torch.zeros(()), holder).item() for _ in range(3)] == [2, 3, 4]
