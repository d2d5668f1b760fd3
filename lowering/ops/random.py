"""Random ops. They draw from the executable's seed, which comes from torch's generator."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import context, nodes
from dynamo_xla.lowering.ops.common import (
    along,
    aten,
    unless_valid,
)
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddedOp,
    PaddingRule,
    broadcasting,
    padding_rule,
)
from dynamo_xla.lowering.padding.sizes import (
    size_product,
    true_positions,
)
from dynamo_xla.lowering.promotion import (
    cast,
    for_compute,
    is_complex,
    is_float,
    widen,
    widened,
)
from dynamo_xla.lowering.registry import ALL_SCALARS, lowers

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_FUSED_FROM = 1 << 14
_ROUNDS = 13  # the fewest with which Threefry-2x32 passes BigCrush (Salmon et al., 2011)


def _refuses_generator(node: Node) -> str | None:
    own = nodes.named_arguments(node).get("generator") is not None
    return "it draws from a torch.Generator of its own" if own else None


def draws(*ops: Any, runtime: tuple[str, ...] = ()) -> Any:
    return lowers(*ops, refuses=_refuses_generator, runtime=runtime)


def threefry(seed: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32, unrolled, so that it fuses into its consumer. JAX's own is a loop."""
    low, high = seed.astype(np.uint32), (seed >> np.uint64(32)).astype(np.uint32)
    keys = low, high, low ^ high ^ np.uint32(0x1BD11BDA)
    x, y = jnp.broadcast_arrays(x + low, y + high)
    for turn in range(_ROUNDS):
        x += y
        y = x ^ ((y << _ROTATIONS[turn % 8]) | (y >> (32 - _ROTATIONS[turn % 8])))
        if turn % 4 == 3:
            injection = turn // 4 + 1
            x, y = x + keys[injection % 3], y + (keys[(injection + 1) % 3] + injection)
    return x, y


def _random_words(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two random 32-bit words for each element, from the seed and the element's position."""
    size, position = math.prod(shape), context.current().true_positions
    dtype = np.uint64 if isinstance(size, int) and size >= 2**32 else np.uint32
    position = lax.iota(dtype, size).reshape(shape) if position is None else position
    upper = (position >> 32).astype(np.uint32) if dtype == np.uint64 else jnp.uint32(0)
    x, y = threefry(context.next_seed(), jnp.broadcast_to(position, shape).astype(np.uint32), upper)
    # A draw that is likely to be broadcast is stored: fused, it would be made again for each
    # reader, and LLVM takes exponential time over rounds that do not change within a loop.
    is_shared = isinstance(size, int) and (size < _FUSED_FROM or shape[-1] == 1)
    return lax.optimization_barrier((x, y)) if is_shared else (x, y)


def _random_uint64(shape: tuple[int, ...]) -> Array:
    low, high = _random_words(shape)
    return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def _unit(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Uniform on [0, 1), with no more bits than `dtype` holds, so that none rounds up to 1."""
    if is_complex(dtype):
        real = np.finfo(dtype).dtype
        return lax.complex(_unit(shape, real), _unit(shape, real))
    bits = jnp.finfo(dtype).nmant + 1
    if bits > 32:
        return (_random_uint64(shape) >> (64 - bits)).astype(np.float64) * 2.0**-bits
    return (_random_words(shape)[0] >> (32 - bits)).astype(np.int32).astype(np.float32) * 2.0**-bits


def _open_unit() -> Array:
    """Uniform on (0, 1) in float64, for transforms that have a pole at either end."""
    return ((_random_uint64(context.result_shape()) >> 12).astype(np.float64) + 0.5) * 2.0**-52


@draws(aten.rand, aten.rand_like)
def rand(size_or_like: Any = None, **options: Any) -> Array:
    return _unit(context.result_shape(), context.result_dtype())


@draws(aten.uniform, runtime=ALL_SCALARS)
def uniform(x: Array, low: Any = 0.0, high: Any = 1.0, **generator: Any) -> Array:
    if (is_ordered := low <= high) is not True:
        context.check(jnp.asarray(is_ordered), RuntimeError, "uniform_ expects from <= to")
    low, high = for_compute(low), for_compute(high)
    start = low * (1 + 1j) if is_complex(x.dtype) else low
    value = cast(start + rand() * (high - low), x.dtype)
    return jnp.where(value == cast(high, x.dtype), cast(low, x.dtype), value)


@draws(aten.randn, aten.randn_like)
def randn(size_or_like: Any = None, **options: Any) -> Array:
    dtype = widened(context.result_dtype())
    if not is_complex(dtype):
        return _standard_normal(dtype)
    real = np.finfo(dtype).dtype
    return lax.complex(_standard_normal(real), _standard_normal(real)) * math.sqrt(0.5)


def _standard_normal(dtype: np.dtype) -> Array:
    # From -1 to 1 in equal steps, without either end.
    centred = (_unit(context.result_shape(), dtype) * 2 - 1) + np.finfo(dtype).epsneg
    return math.sqrt(2) * lax.erf_inv(centred)


@draws(aten.normal, runtime=("mean", "std"))
def normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Array:
    if isinstance(std, jax.Array):
        context.check(std.real >= 0, RuntimeError, "normal expects all elements of std >= 0.0")
    return for_compute(mean) + for_compute(std) * randn()


@draws(aten.normal_functional, runtime=("mean", "std"))
def normal_like(x: Array, mean: Any = 0.0, std: Any = 1.0, **generator: Any) -> Array:
    return normal(mean * (1 + 1j) if is_complex(x.dtype) else mean, std)


@draws(aten.log_normal)
def log_normal(x: Array, mean: float = 1.0, std: float = 2.0, **generator: Any) -> Array:
    return jnp.exp(normal(mean, std))


@draws(aten.exponential)
def exponential(x: Array, rate: float = 1.0, **generator: Any) -> Array:
    return -jnp.log(_open_unit()) / rate


@draws(aten.cauchy)
def cauchy(x: Array, median: float = 0.0, sigma: float = 1.0, **generator: Any) -> Array:
    return median + sigma * jnp.tan(math.pi * (_open_unit() - 0.5))


@draws(aten.geometric)
def geometric(x: Array, p: float, **generator: Any) -> Array:
    return jnp.ceil(jnp.log(_open_unit()) / math.log1p(-p))


def _integers(low: Any, high: Any) -> Array:
    span = cast(high, np.uint64) - cast(low, np.uint64)
    return (_random_uint64(context.result_shape()) % span).astype(np.int64) + cast(low, np.int64)


@draws(aten.randint.default, aten.randint.generator, runtime=("high",))
def randint_below(high: Any, size: Any, **options: Any) -> Array:
    return _integers(0, high)


@draws(aten.randint.low, aten.randint.low_generator, runtime=("low", "high"))
def randint(low: Any, high: Any, size: Any, **options: Any) -> Array:
    return _integers(low, high)


@draws(aten.randint_like, runtime=("low", "high"))
def randint_like(x: Array, bound: Any, high: Any = None, **options: Any) -> Array:
    """Random integers in a range. One bound alone is the upper one."""
    return _integers(0, bound) if high is None else _integers(bound, high)


@draws(aten.random.to)
def random_below(x: Array, high: Any, **generator: Any) -> Array:
    return _integers(0, high)


@draws(aten.random.default, getattr(aten.random, "from"))
def random_like(x: Array, low: Any = 0, high: Any = None, **generator: Any) -> Array:
    if high is None and x.dtype == np.bool_:
        high = 2
    elif high is None:
        high = 2 ** (jnp.finfo(x.dtype).nmant + 1) if is_float(x.dtype) else np.iinfo(x.dtype).max
        high += 1
    return _integers(low, high)


@draws(aten.randperm)
def randperm(count: int, **options: Any) -> Array:
    return jnp.argsort(_random_uint64((count,)))


def _coin(p: Any) -> Array:
    dtype = np.float64 if context.result_dtype() == np.float64 else np.float32
    return _unit(context.result_shape(), dtype) < cast(p, dtype)


@draws(aten.bernoulli, runtime=("p",))
def bernoulli(x: Array, p: Any = None, **generator: Any) -> Array:
    p = x if p is None else p
    if isinstance(p, jax.Array):
        context.check((p >= 0) & (p <= 1), RuntimeError, "probabilities must be between 0 and 1")
    return _coin(p)


@draws(aten.native_dropout)
def dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, np.bool_)
    keep = _coin(1 - p)
    return dropout_backward(x, keep, 1 / (1 - p) if p < 1 else 0), keep


@lowers(aten.native_dropout_backward)
def dropout_backward(grad: Array, keep: Array, scale: float) -> Array:
    grad = widen(grad)
    return grad * (keep.astype(grad.dtype) * scale)


padding_rule(aten.native_dropout_backward)(broadcasting)


@draws(aten.rrelu_with_noise_functional)
def rrelu(
    x: Array,
    noise: Array,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> tuple[Array, Array]:
    slope = jnp.where(x > 0, 1, uniform(x, low, high) if training else (low + high) / 2)
    return widen(x) * slope, slope if training else noise


@padding_rule(
    *(aten.rand, aten.rand_like, aten.uniform, aten.randn, aten.randn_like, aten.normal),
    *(aten.normal_functional, aten.log_normal, aten.exponential, aten.cauchy, aten.geometric),
    *(aten.randint, aten.randint_like, aten.random, aten.bernoulli, aten.native_dropout),
    aten.rrelu_with_noise_functional,
)
def random_padding(result: Operand, *arguments: Any) -> PaddingRule:
    """Each element draws by its true position, so a seed gives the same in every bucket."""

    def lower(op: PaddedOp) -> Any:
        trace, axes = context.current(), op.result_axes
        dtype = np.uint32 if np.prod(context.result_shape()) < 2**32 else np.uint64
        flat = jnp.zeros((), dtype)
        for dim, axis in enumerate(axes):
            if axis:
                flat *= cast(size_product(axis).true, dtype)
                flat += along(true_positions(axis).astype(dtype), dim, len(axes))
        trace.true_positions = flat
        try:
            return op.plain()
        finally:
            trace.true_positions = None

    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return broadcasting(result, *arguments, shapes=lists, lower=lower)


def _can_be_drawn(weights: torch.Tensor, count: Any, replacement: bool | None) -> bool:
    count, categories = map(symints.size_hint, (count, weights.shape[-1]))
    fits = count > 0 and 0 < categories <= 2**24 and (replacement or count <= categories)
    return weights.is_floating_point() and fits


_refuses_the_draw = unless_valid(_can_be_drawn, "self", "num_samples", "replacement")


@lowers(aten.multinomial, refuses=lambda node: _refuses_generator(node) or _refuses_the_draw(node))
def multinomial(weights: Array, count: int, replacement: bool = False, **generator: Any) -> Array:
    weights = cast(weights, np.float64)
    valid = jnp.all(jnp.isfinite(weights) & (weights >= 0), -1) & (weights.sum(-1) > 0)
    context.check(valid, RuntimeError, "probabilities must be finite, >= 0 and not all 0")
    if not replacement:
        race = weights / -jnp.log1p(-_unit(weights.shape, np.float64))
        return lax.top_k(jnp.where(weights > 0, race, -1), count)[1]
    cumulative = jnp.cumsum(weights, -1)
    search = jnp.searchsorted if weights.ndim == 1 else jax.vmap(jnp.searchsorted)
    return search(cumulative, _open_unit() * cumulative[..., -1:])


@draws(aten.poisson)
def poisson(rate: Array, generator: None = None) -> Array:
    context.check(rate >= 0, RuntimeError, "the Poisson rate must not be negative")
    return jax.random.poisson(context.next_key(), widen(rate))


@draws(aten.binomial)
def binomial(count: Array, p: Array, generator: None = None) -> Array:
    return jax.random.binomial(context.next_key(), widen(count), widen(p))


@draws(aten._standard_gamma)
def standard_gamma(shape: Array, generator: None = None) -> Array:
    sample = jax.random.gamma(context.next_key(), widen(shape))
    return jnp.maximum(sample, jnp.finfo(shape.dtype).tiny)
