"""Activation functions and softmax. Rarer ones use torch's decompositions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dynamo_xla.lowering import context
from dynamo_xla.lowering.ops.common import (
    accepts_0d,
    aten,
    elementwise,
    maximum,
    minimum,
)
from dynamo_xla.lowering.padding.rules import (
    Operand,
    PaddingRule,
    padding_rule,
)
from dynamo_xla.lowering.promotion import (
    Number,
    for_compute,
    lowest,
)
from dynamo_xla.lowering.registry import lowers

_SQRT_HALF = math.sqrt(0.5)
_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


@elementwise(aten.threshold_backward)
def threshold_backward(grad: Array, x: Array, threshold: Array) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@elementwise(aten.leaky_relu)
def leaky_relu(x: Array, negative_slope: Any = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@elementwise(aten.hardsigmoid)
def hardsigmoid(x: Array) -> Array:
    return minimum(maximum(x + 3, 0), 6) / 6


@elementwise(aten.hardswish)
def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


@elementwise(aten.elu)
def elu(x: Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Array:
    return jnp.where(x > 0, x * scale, jnp.expm1(x * input_scale) * (alpha * scale))


@elementwise(aten.silu)
def silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))


@elementwise(aten.silu_backward)
def silu_backward(grad: Array, x: Array) -> Array:
    gate = jax.nn.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@elementwise(aten.gelu)
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + jnp.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x * _SQRT_HALF))


@elementwise(aten.gelu_backward)
def gelu_backward(grad: Array, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        tanh = jnp.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))
        slope = (1 - tanh * tanh) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
        return grad * 0.5 * (1 + tanh + x * slope)
    density = jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + lax.erf(x * _SQRT_HALF)) + x * density)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj((1 - y) * y)


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@elementwise(aten.softplus)
def softplus(x: Array, beta: Number = 1, threshold: Number = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jnp.log1p(jnp.exp(x * beta)) / beta)


@context.building_block
def reduced_along(reduce: Callable[..., Array], x: Array, dim: int) -> Array:
    """`jnp.max` or `jnp.sum`, shaped to broadcast against `x`."""
    return reduce(x, dim, keepdims=True)


def _shifted(x: Array, dim: int) -> Array:
    x = for_compute(x)
    return x - reduced_along(jnp.max, x, dim)


@lowers(aten._softmax)
@accepts_0d
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = jnp.exp(_shifted(x, dim))
    return weights / reduced_along(jnp.sum, weights, dim)


@lowers(aten._safe_softmax)
@accepts_0d
def safe_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    return jnp.where(jnp.all(x == -np.inf, dim, keepdims=True), 0, softmax(x, dim))


@lowers(aten._log_softmax)
@accepts_0d
def log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    shifted = _shifted(x, dim)
    return shifted - jnp.log(reduced_along(jnp.sum, jnp.exp(shifted), dim))


@padding_rule(aten._softmax, aten._safe_softmax, aten._log_softmax)
def softmax_padding(result: Operand, x: Operand, dim: int, *_: Any) -> PaddingRule:
    labels = x.labels([dim], "class")
    return PaddingRule({x: labels}, [labels], reduced=["class"], identity=lowest)


@lowers(aten._softmax_backward_data)
@accepts_0d
def softmax_backward(grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad, y = for_compute(grad), for_compute(y)
    return y * (grad - reduced_along(jnp.sum, grad * y, dim))


@lowers(aten._log_softmax_backward_data)
@accepts_0d
def log_softmax_backward(grad: Array, y: Array, dim: int, input_dtype: Any) -> Array:
    grad = for_compute(grad)
    return grad - jnp.exp(for_compute(y)) * reduced_along(jnp.sum, grad, dim)


@padding_rule(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward_padding(
    result: Operand, grad: Operand, y: Operand, dim: int, *_: Any
) -> PaddingRule:
    labels = y.labels([dim], "class")
    return PaddingRule({grad: labels, y: labels}, [labels], reduced=["class"])
