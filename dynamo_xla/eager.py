"""Op-by-op mode: each op outside a compiled function is one cached XLA execution."""

import dataclasses
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from dynamo_xla.compat import aten as compat
from dynamo_xla.compat import dynamo
from dynamo_xla.graph import interruptions, placements, watch
from dynamo_xla.graph.history import History
from dynamo_xla.graph.origin import Cause, Interruption
from dynamo_xla.graph.partition import partition
from dynamo_xla.graph.segment import Segment
from dynamo_xla.lowering import nodes, registry, support
from dynamo_xla.lowering.passes import normalise
from dynamo_xla.options import Options
from dynamo_xla.source import calling_frames

aten = torch.ops.aten

#: These compute nothing: they allocate, read a value, or belong to torch's bookkeeping.
_LEFT_TO_TORCH = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty),
    *(aten.new_empty_strided, aten._local_scalar_dense, aten._unsafe_view, aten.is_pinned),
    *(aten.is_same_size, aten.is_set_to, aten._has_compatible_shallow_copy_type),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes),
}
_COLLECTIVES = ("c10d", "_c10d_functional")
_MAX_PLANS = 4096

Plan = Callable[[list[Any]], Any] | Interruption
_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_plans_lock = threading.Lock()


class _XlaMode(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not {Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # a tensor subclass first turns the op into plain ones
        if not _thread.enabled or not isinstance(op, compat.OpOverload):
            return op(*args, **kwargs)
        if op.namespace == "aten" and compat.is_composite(op) and not registry.rule_for(op):
            with self:  # under inference_mode these arrive whole, and may return views
                return op.decompose(*args, **kwargs)
        if _computes_nothing(op):
            return op(*args, **kwargs)
        return _run(op, args, kwargs)


def _computes_nothing(op: Any) -> bool:
    return (
        op.is_view
        or op.overloadpacket in _LEFT_TO_TORCH
        or torch.Tag.inplace_view in op.tags
        or op.namespace in ("profiler", "prim")
    )


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    functional = _functional_form(op, args, kwargs)
    rule = registry.rule_for(functional)
    runtime = (
        rule.runtime if rule else registry.ALL_SCALARS * op.name().startswith("aten::_foreach")
    )
    named = {**dict(zip(compat.argument_names(op), args, strict=False)), **kwargs}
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
    if isinstance(plan, Interruption):
        results = op(*args, **kwargs)
        watch.interrupted(plan if plan.op in _located else _with_line(plan))
        return results
    return plan(inputs)


_located: set[str | None] = set()


def _with_line(interruption: Interruption) -> Interruption:
    """Only the first fallback of an op is warned of, so only it needs the slow look at the stack."""
    _located.add(interruption.op)
    return dataclasses.replace(interruption, where=next(reversed(calling_frames()), None))


def _is_runtime(op: Any, name: str, runtime: tuple[str, ...]) -> bool:
    return (name in runtime or runtime == registry.ALL_SCALARS) and name not in ("ord", "exponent")


@dataclasses.dataclass(frozen=True)
class _Input:
    """The place of a tensor or of a run-time scalar among an op's arguments."""

    index: int
    kind: Any

    def __repr__(self) -> str:
        return repr(self.kind)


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
    return _Input(len(inputs) - 1, kind)


def _functional_form(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.native_batch_norm.default:
        # Its schema does not say that it writes the running statistics.
        has_statistics = args[3] is not None
        return aten._native_batch_norm_legit_functional.default if has_statistics else op
    if not compat.is_mutable(op):
        return op
    return compat.out_of_place(op) or compat.without_out(op)


def _plan(op: Any, functional: Any, positional: int, template: Any, inputs: list[Any]) -> Plan:
    def in_torch(reason: str) -> Interruption:
        return interruptions.from_op(str(op), reason, None)

    if op.namespace in _COLLECTIVES:
        return in_torch("collectives keep their order in torch")
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if reason := next(filter(None, map(support.tensor_refusal, tensors)), None):
        return in_torch(reason)
    if functional is None:
        return in_torch("it has no rule")
    try:
        graph = _graph_of(op, functional, positional, template, inputs)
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
            and (reason := support.refusal(node))
        ):
            return in_torch(reason)
    history, place = History(str(op), quiet=True), placements.chooser(Options())

    def make_segment(parts: tuple[Any, ...], ended_by: Interruption | None) -> Segment:
        return Segment(*parts, place(parts[0]), history, str(op), Cause.EAGER_OP)  # type: ignore[call-arg,misc]

    return dynamo.boxed(GraphModule({}, Graph()), partition(graph, make_segment, guarded=True).host)


def _graph_of(op: Any, functional: Any, positional: int, template: Any, inputs: list[Any]) -> Graph:
    """One op as a functional graph, with trailing `copy_` nodes for what it writes."""
    graph = Graph()
    with compat.plain_torch(), compat.fake_mode():
        placeholders = [_placeholder(graph, index, value) for index, value in enumerate(inputs)]
        named = {
            name: compat.tree_map(
                lambda x: placeholders[x.index] if isinstance(x, _Input) else x, value
            )
            for name, value in template.items()
        }
        written = compat.tree_leaves([named[name] for name in compat.written_arguments(op)])
        args = tuple(named.values())[:positional]
        kwargs = {
            k: v
            for k, v in list(named.items())[positional:]
            if k not in compat.written_arguments(op)
        }
        call = graph.call_function(functional, args, kwargs)
        call.meta["val"] = functional(*nodes.example(args), **nodes.example(kwargs))
        if written:  # torch's own checks: casts, broadcasting, the size of `out=`
            shapes = [nodes.example(node).shape for node in written]
            op(*nodes.example(args), **nodes.example(dict(list(named.items())[positional:])))
            if shapes != [nodes.example(node).shape for node in written]:
                raise ValueError("out= has to be resized")
    results = _items(graph, call)
    if functional is not op and op is aten.native_batch_norm.default:
        writes, returned = (
            zip(args[3:5] if args[5] else (), results[3:], strict=False),
            tuple(results[:3]),
        )
    elif written:
        writes = zip(written, results, strict=True)
        returned = (
            None
            if op.name().startswith("aten::_foreach")
            else written[0]
            if len(written) == 1
            else tuple(written)
        )
    else:
        many = isinstance(call.meta["val"], list | tuple)
        writes, returned = zip((), (), strict=True), results if many else results[0]
    for target, value in writes:
        graph.call_function(aten.copy_.default, (target, value)).meta["val"] = nodes.example(target)
    graph.output(returned)
    return graph


def _placeholder(graph: Graph, index: int, value: Any) -> Node:
    node = graph.placeholder(f"input_{index}")
    if isinstance(value, Tensor):
        node.meta["val"] = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
    else:
        node.meta.update(val=value, runtime=True)
    return node


def _items(graph: Graph, call: Node) -> list[Any]:
    values = call.meta["val"]
    if not isinstance(values, list | tuple):
        return [None if values is None else call]
    items: list[Any] = [None] * len(values)
    for index, value in enumerate(values):
        if value is not None:
            items[index] = graph.call_function(operator.getitem, (call, index))
            items[index].meta["val"] = value
    return items


class _PerThread(threading.local):
    enabled = False
    mode: _XlaMode | None = None


_thread = _PerThread()


def _switch(enable: bool) -> None:
    _thread.enabled = enable
    if enable and _thread.mode is None:
        _thread.mode = _XlaMode().__enter__()
    # Under another dispatch mode ours cannot leave the stack, so it stays and passes ops on.
    elif not enable and _thread.mode is not None and compat.innermost_mode() is _thread.mode:
        _thread.mode.__exit__(None, None, None)
        _thread.mode = None


class eager_mode:
    """Run ops outside compiled functions through XLA, one execution each, on this thread.

    A plain call switches the mode; as a context manager it switches back at the end.
    """

    def __init__(self, enable: bool = True) -> None:
        self._before = _thread.enabled
        watch.debug_level()
        _switch(enable)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)
