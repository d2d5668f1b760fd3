"""Fusing bias, norm, activation, gate and residual into the matmul or convolution before them.

A kernel's result is noted with a way to launch it again. The pointwise op that alone reads it
launches it with one more step, and the earlier launch is then dead code.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from torch.fx import Node

from dynamo_xla.kernels.epilogue import Step
from dynamo_xla.lowering import context, interpreter, nodes
from dynamo_xla.lowering.ops import common
from dynamo_xla.lowering.ops.common import aten
from dynamo_xla.lowering.promotion import cast
from dynamo_xla.lowering.registry import Rule
from dynamo_xla.lowering.targets import simplifier
from dynamo_xla.lowering.targets.cpu import layout, pipeline
from dynamo_xla.lowering.targets.cpu.kernels.target import kernel_rule, overrides

_NOTE = "launch"
#: Each epilogue is compiled, so a long chain of ops is left to XLA.
_MAX_STEPS = 8
Steps = tuple[Step, ...]


@dataclasses.dataclass(frozen=True)
class _Launch:
    run: Callable[[Steps], Array]
    steps: Steps
    node: Node
    #: The names of its ops, the last first, for the profile.
    scope: str


def launched(
    run: Callable[[Steps], Array], steps: Steps, shape: Sequence[int], earlier: str = ""
) -> Array:
    """Run a kernel whose columns are the last axis of `shape`, and offer it to the next op."""
    node = context.current().node
    with jax.named_scope(earlier) if earlier else contextlib.nullcontext():
        result = run(steps).reshape(shape)
    context.note(
        result, _NOTE, _Launch(run, steps, node, f"{nodes.op_name(node)}/{earlier}".rstrip("/"))
    )
    return result


def bias_steps(bias: Array | None) -> Steps:
    return () if bias is None else (Step("add", (bias,), rounds=False),)


@overrides(common.reshaped)
def reshaped(x: Array, shape: Sequence[int]) -> Array:
    result = layout.reshaped(x, shape)
    if (launch := context.noted(x, _NOTE)) and x.shape[-1:] == result.shape[-1:]:
        context.note(result, _NOTE, launch)
    return result


@overrides(interpreter.apply_rule)
def apply_rule(node: Node, rule: Rule, args: Any, kwargs: Any) -> Any:
    """XLA cannot see into a kernel, so its result need not be hidden, which would end the chain."""
    result = pipeline.apply_rule(node, rule, args, kwargs)
    first = result[0] if isinstance(result, list | tuple) and result else result
    stored = layout.moved(first) if layout.is_channels_last(first) else first
    if context.noted(stored, _NOTE):
        simplifier.note_opaque(first)
    return result


def _fusible(x: Any) -> _Launch | None:
    """The launch behind `x`, if nothing but the current op reads its result."""
    launch = context.noted(x, _NOTE)
    if launch is None or len(launch.steps) >= _MAX_STEPS or x.dtype != context.result_dtype():
        return None
    node = launch.node
    while node is not context.current().node:
        if len(node.users) != 1:
            return None
        (node,) = node.users
    return launch


def _fused(x: Any, *steps: Step) -> Array | None:
    launch = _fusible(x)
    return launched(launch.run, (*launch.steps, *steps), x.shape, launch.scope) if launch else None


def _with_operand(op: str, x: Any, y: Any) -> Array | None:
    if not _fusible(x) or y is x or not isinstance(y, jax.Array) or y.dtype != x.dtype:
        return None
    if y.shape == x.shape:
        return _fused(x, Step(op, (y,), is_matrix=True))
    is_by_column = 0 < y.ndim <= x.ndim and y.size == y.shape[-1] == x.shape[-1]
    return _fused(x, Step(op, (y.ravel(),))) if is_by_column else None


def _commutative(op: str, x: Any, y: Any) -> Array | None:
    result = _with_operand(op, x, y)
    return _with_operand(op, y, x) if result is None else result


@kernel_rule(aten.add.Tensor)
def add(x: Any, y: Any, alpha: Any = 1) -> Array | None:
    return _commutative("add", x, y) if type(alpha) is int and alpha == 1 else None


@kernel_rule(aten.mul.Tensor)
def mul(x: Any, y: Any) -> Array | None:
    return _commutative("mul", x, y)


@kernel_rule(aten.relu.default)
def relu(x: Array) -> Array | None:
    return _fused(x, Step("clamp", (0.0, math.inf), rounds=False))


@kernel_rule(aten.hardtanh.default)
def hardtanh(x: Array, low: Any = -1, high: Any = 1) -> Array | None:
    if not all(isinstance(bound, int | float) for bound in (low, high)) or not low <= high:
        return None
    return _fused(x, Step("clamp", (float(low), float(high)), rounds=False))


@kernel_rule(aten.gelu.default)
def gelu(x: Array, *, approximate: str = "none") -> Array | None:
    return _fused(x, Step("gelu_tanh" if approximate == "tanh" else "gelu"))


@kernel_rule(aten.silu.default)
def silu(x: Array) -> Array | None:
    return _fused(x, Step("silu"))


@kernel_rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    momentum: Any,
    eps: Any,
    **mask: Any,
) -> Any:
    if not layout.is_channels_last(x) or not _fusible(image := layout.moved(x)):
        return None
    if context.result_shape(1) != (0,):
        return None
    scale = lax.rsqrt(cast(var, np.float32) + cast(eps, np.float32))
    scale = scale if weight is None else scale * cast(weight, np.float32)
    steps = Step("sub", (mean,)), Step("mul", (scale,), rounds=False), *bias_steps(bias)
    y: Any = _fused(image, *steps)
    return layout.from_channels_last(y), mean[:0], mean[:0]
