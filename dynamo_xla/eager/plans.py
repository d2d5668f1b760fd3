"""One cached plan per op and signature: an XLA segment, or the reason why torch runs it."""

import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from dynamo_xla.compat import operators
from dynamo_xla.eager.graphs import Argument, graph_of
from dynamo_xla.frontend.aten import Origin, compile_aten
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph import events, fallback_reasons
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.graph.history import History
from dynamo_xla.lowering import eager_checks, registry, support
from dynamo_xla.lowering.passes import normalise
from dynamo_xla.user_code import calling_frames

aten = torch.ops.aten

_COLLECTIVES = ("c10d", "_c10d_functional")
_MAX_PLANS = 4096

Plan = Callable[[list[Any]], Any] | FallbackReason
_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_plans_lock = threading.Lock()


def run_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    functional = _functional_form(op, args, kwargs)
    rule = registry.rule_for(functional)
    runtime = (
        rule.runtime if rule else registry.ALL_SCALARS * op.name().startswith("aten::_foreach")
    )
    named = operators.by_name(op, args, kwargs)
    inputs: list[Any] = []
    template = {
        name: _template(value, inputs, _is_runtime(op, name, runtime))
        for name, value in named.items()
    }
    key = op, len(args), repr(template), torch.get_default_dtype(), registry.revision()
    with _plans_lock:
        plan = _plans.get(key)
    if plan is None:
        plan = _plan(op, functional, len(args), template, inputs)
    with _plans_lock:
        _plans[key] = plan
        _plans.move_to_end(key)
        if len(_plans) > _MAX_PLANS:
            _plans.popitem(last=False)
    if isinstance(plan, FallbackReason):
        results = op(*args, **kwargs)
        events.record_fallback(plan if plan.op in _located else _with_line(plan))
        return results
    return plan(inputs)


_located: set[str | None] = set()


def _with_line(fallback: FallbackReason) -> FallbackReason:
    """Add the user's line to a fallback.

    Only an op's first is warned of, so only that one walks the stack.
    """
    _located.add(fallback.op)
    return dataclasses.replace(fallback, where=next(reversed(calling_frames()), None))


def _is_runtime(op: Any, name: str, runtime: tuple[str, ...]) -> bool:
    return (name in runtime or runtime == registry.ALL_SCALARS) and name not in ("ord", "exponent")


def _template(value: Any, inputs: list[Any], runtime: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_template(item, inputs, runtime) for item in value]
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided and not value.is_nested else None
        shape = None if value.is_nested else tuple(value.shape)
        kind: Any = value.dtype, shape, strides, value.device, value.is_conj(), value.is_neg()
    elif runtime and type(value) in (int, float) and abs(value) != 2**63:
        kind = type(value)
    else:
        return "a generator" if isinstance(value, torch.Generator) else value
    inputs.append(value)
    return Argument(len(inputs) - 1, kind)


def _functional_form(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.native_batch_norm.default:
        # Its schema does not say that it writes the running statistics.
        has_statistics = args[3] is not None
        return aten._native_batch_norm_legit_functional.default if has_statistics else op
    if not operators.is_mutable(op):
        return op
    return operators.out_of_place(op) or operators.without_out(op)


def _eager_refusal(node: Node) -> str | None:
    return "eager does not accept its arguments" if eager_checks.op_error(node) else None


def _plan(op: Any, functional: Any, positional: int, template: Any, inputs: list[Any]) -> Plan:
    def in_torch(reason: str) -> FallbackReason:
        return fallback_reasons.from_op(str(op), reason, None)

    if op.namespace in _COLLECTIVES:
        return in_torch("collectives keep their order in torch")
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if reason := next(filter(None, map(support.tensor_refusal, tensors)), None):
        return in_torch(reason)
    if functional is None:
        return in_torch("it has no rule")
    try:
        graph = graph_of(op, functional, positional, template, inputs)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        # Either torch is about to raise its own error, or it cannot tell the result's shape ahead.
        dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
        return in_torch(
            support.SHAPE_FROM_DATA
            if dynamic
            else f"it has no rule for these inputs ({type(error).__name__})"
        )
    normalise(graph)
    for node in graph.nodes:
        if (
            support.is_tensor_op(node)
            and node.target is not aten.copy_.default
            and (reason := support.unsupported_reason(node) or _eager_refusal(node))
        ):
            return in_torch(reason)
    origin = Origin(History(str(op), quiet=True), str(op), Cause.EAGER_OP)
    return compile_aten(GraphModule({}, graph), Options(buckets=False), origin)[0]
