"""Lowering a graph for a bucket, with the true sizes as run-time scalars."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch
from jax import Array
from torch.fx import Graph, Node

from dynamo_xla.compat import operators, symints
from dynamo_xla.lowering import context, interpreter, nodes, registry
from dynamo_xla.lowering.padding import analysis, sizes
from dynamo_xla.lowering.padding.analysis import Analysis, Step
from dynamo_xla.lowering.padding.arrays import Padded, compact_axes
from dynamo_xla.lowering.padding.rules import (
    EXACT,
    FREE,
    ORDERED,
    Labels,
    Operand,
    PaddingRule,
    SymbolicNumber,
    leaves,
)
from dynamo_xla.lowering.padding.sizes import Axis, Size


@dataclasses.dataclass(frozen=True)
class Bucket:
    analysis: Analysis
    #: By sympy expression: the value of every symbol, size and number at this bucket.
    extents: Mapping[Any, Any]
    #: The symbols that are padded.
    symbols: frozenset[Any]
    #: The expressions whose true values are the executable's last run-time scalars.
    passed: Sequence[Any]

    @functools.cached_property
    def is_passed(self) -> frozenset[Any]:
        return frozenset(self.passed)

    def run(self, graph: Graph, inputs: Sequence[Any], true_sizes: Sequence[Array]) -> list[Array]:
        """In the results, the true elements come first."""
        context.current().sizes.update(self.extents)
        runner = _OnPadded(graph, True, _Sizes(self, true_sizes))
        runner.run_traced(inputs)
        results: Any = graph.output_node().args[0]
        return [runner.value(node).compact().array for node in results]


class _Sizes:
    def __init__(self, bucket: Bucket, true_sizes: Sequence[Array]) -> None:
        self.bucket = bucket
        symbols = {symbol for expr in bucket.passed for symbol in expr.free_symbols}
        exact = {symbol: bucket.extents[symbol] for symbol in symbols - bucket.symbols}
        self.padded = {
            expr: Size(expr.xreplace(exact), bucket.extents[expr], true)
            for expr, true in zip(bucket.passed, true_sizes, strict=True)
        }

    def of_dimension(self, size: Any) -> Size:
        if isinstance(size, int):
            return Size.fixed(size)
        expr = symints.symbolic_expr(size)
        known = self.padded.get(expr)
        if known is not None and known.extent > 1:  # an extent of 0 or 1 is also the true size
            return known
        return Size.fixed(int(expr) if expr.is_Integer else context.current().sizes[expr])

    def shape(self, example: torch.Tensor) -> list[Size]:
        return [self.of_dimension(size) for size in example.shape]


class _OnPadded(interpreter.OnArrays):
    def __init__(self, graph: Graph, top_level: bool, known: _Sizes) -> None:
        super().__init__(graph, top_level)
        self.sizes = known
        #: For each result of a node. Where there is no entry, the true elements come first.
        self.axes: dict[Node, Sequence[tuple[Axis, ...] | None]] = {}

    def value(self, node: Node) -> Padded:
        axes = self.axes.get(node, [None])[0]
        return Padded(self.env[node], axes or compact_axes(self.sizes.shape(nodes.example(node))))

    def lower(self, node: Node) -> Any:
        if nodes.is_getitem(node) and (axes := self.axes.get(nodes.source_of(node))):
            self.axes[node] = [axes[node.args[1]]]  # type: ignore[index]
        step = self.sizes.bucket.analysis.steps.get(node)
        if step is None:
            return super().lower(node)
        context.current().node = node
        op = _Op(self, node, step)
        if step.symbols.isdisjoint(self.sizes.bucket.symbols) or interpreter.is_empty(node):
            return interpreter.lower_op(node, *op.arguments())
        if step.rule is None:
            return self._expand(node, step)
        result, self.axes[node] = op.run(step.rule)
        own = self.axes[node][0]
        if isinstance(result, Array) and own and len(node.users) > 1 and self._is_zeroed(node):
            value = Padded(result, own)
            if len(value.padded_dims()) == 1:  # all its readers may as well share the one copy
                return value.zeroed()
        return result

    def _is_zeroed(self, node: Node) -> bool:
        """Whether some op needs zeros for this value's padding, as a weight's gradient does."""
        for user in node.users:
            step = self.sizes.bucket.analysis.steps.get(user)
            given = step and step.rule
            if user.target is torch.ops.aten.t.default and self._is_zeroed(user):
                return True
            if given and type(given.identity) is int and given.identity == 0:
                own = (labels for x, labels in given.operands.items() if x and x.node is node)
                sizes = nodes.example(node).shape
                pairs = (pair for labels in own for pair in zip(labels, sizes, strict=False))
                if any(label in given.reduced and type(size) is not int for label, size in pairs):
                    return True
        return False

    def _expand(self, node: Node, step: Step) -> Any:
        assert step.expansion is not None, "an op that cannot be padded pins its sizes"
        inner = _OnPadded(step.expansion, False, self.sizes)
        operands = [x.node for x in leaves([step.args, [*step.kwargs.values()]], Operand)]
        placeholders = step.expansion.find_nodes(op="placeholder")
        for placeholder, operand in zip(placeholders, operands, strict=True):
            inner.axes[placeholder] = [self.value(operand).axes]
        results = inner.run_traced([self.env[operand] for operand in operands])
        outputs: Any = step.expansion.output_node().args[0]
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        self.axes[node] = [inner.axes.get(each, [None])[0] for each in outputs]
        return interpreter.cast_like(results, nodes.example(node))


class _Op:
    """The `rules.PaddedOp` that a padding rule's `lower` gets."""

    result_axes: tuple[Axis, ...]

    def __init__(self, runner: _OnPadded, node: Node, step: Step) -> None:
        self._runner, self._node, self._step = runner, node, step
        self._operands: dict[Operand, Padded] = {}
        self._shapes = leaves(step.rule.shapes, SymbolicNumber) if step.rule else []
        self._rule = interpreter.rule_here(node.target)

    def __getitem__(self, operand: Operand) -> Padded:
        if operand not in self._operands:
            self._operands[operand] = self._runner.value(operand.node)
        return self._operands[operand]

    def __setitem__(self, operand: Operand, array: Array) -> None:
        self._operands[operand] = self[operand].holding(array)

    def size(self, number: Any) -> Size:
        example = number.example if isinstance(number, SymbolicNumber) else number
        return self._runner.sizes.of_dimension(example)

    def true(self, number: Any) -> Any:
        return self._number(number, at_bucket=False)

    def result_size(self, dim: int) -> Size:
        return self.size(context.result_example().shape[dim])

    def _number(self, number: Any, *, at_bucket: bool) -> Any:
        if not isinstance(number, SymbolicNumber):
            return number
        known = self._runner.sizes
        is_traced = isinstance(number.example, nodes.SYMBOLIC)
        if is_traced and number.node not in known.bucket.analysis.scalars:
            expr = symints.symbolic_expr(number.example)
            if expr in known.padded and not at_bucket:
                return known.padded[expr].true
            if number.node is None:
                return known.bucket.extents[expr]
        return self._runner.env[number.node]  # type: ignore[index]

    def arguments(self) -> Any:
        def value(argument: Any) -> Any:
            if not isinstance(argument, Operand):
                return self._number(argument, at_bucket=any(argument is n for n in self._shapes))
            changed = self._operands.get(argument)
            return self._runner.env[argument.node] if changed is None else changed.array

        return torch.fx.node.map_aggregate((self._step.args, self._step.kwargs), value)

    def plain(self, **changed: Any) -> Any:
        assert self._rule is not None
        args, kwargs = self.arguments()
        args, kwargs = operators.with_changes(self._node.target, args, kwargs, changed)
        return self._rule.function(*args, **kwargs)

    def run(self, given: PaddingRule) -> tuple[Any, list[Any]]:
        """The op's result, and the axes of each tensor in it."""
        shared = self._arrange(given)
        pairs = zip(
            analysis.result_examples(self._node), analysis.result_labels(given), strict=False
        )
        axes = [self._axes_of(example, labels, shared) for example, labels in pairs]
        self.result_axes = next(filter(None, axes), ())
        for x, labels in given.operands.items():
            if x in (given.checked or ()) and x is not None:
                self[x] = self[x].edged()
            if x is not None and (dims := [d for d, n in enumerate(labels) if n in given.reduced]):
                self[x] = self[x].masked(dims, given.identity)
        trace, before = context.current(), dict(self._operands)
        count, failure, draw = len(trace.checks), trace.failure, trace.draw
        result = self._lower(given, axes)
        if given.checked is None and len(trace.checks) > count:
            del trace.checks[count:]
            trace.failure, trace.draw = failure, draw
            for x, value in before.items():
                reduced = {d for d, n in enumerate(given.operands.get(x, ())) if n in given.reduced}
                self._operands[x] = value.holding(value.edged(set(range(x.rank)) - reduced))
            result = self._lower(given, axes)
        return result, axes

    def _arrange(self, given: PaddingRule) -> dict[Any, Axis]:
        """Give each label the arrangement of padding that its largest operand has."""
        operands = leaves([*given.operands], Operand)
        shared: dict[Any, Axis] = {}
        for x in sorted(operands, key=lambda x: -self[x].array.size):
            for dim, label in zip(range(x.rank), given.operands[x], strict=False):
                axis = self[x].axes[dim]
                if label == ORDERED:
                    self._operands[x] = self[x].compact([dim])
                elif label not in (FREE, EXACT) and sizes.is_padded(axis):
                    self._operands[x] = self[x].arranged(dim, shared.setdefault(label, axis))
        return shared

    def _axes_of(self, example: Any, labels: Labels, shared: Mapping[Any, Axis]) -> Any:
        if not isinstance(example, torch.Tensor):
            return None
        own = compact_axes(self._runner.sizes.shape(example))
        found = [shared.get(label, ()) for label in labels] + [()] * len(own)
        return tuple(
            theirs if len(theirs) > 1 and mine else mine
            for mine, theirs in zip(own, found, strict=False)
        )

    def _lower(self, given: PaddingRule, axes: list[Any]) -> Any:
        trace = context.current()
        outer, trace.axes_of = trace.axes_of, lambda position: self[self._step.args[position]].axes
        try:
            return self._apply(given, axes)
        finally:
            trace.axes_of = outer

    def _apply(self, given: PaddingRule, axes: list[Any]) -> Any:
        lower = given.lower
        if lower is None:
            return interpreter.lower_op(self._node, *self.arguments())

        def as_arrays(*args: Any, **kwargs: Any) -> Any:
            result = lower(self)
            if isinstance(result, Padded):
                axes[0] = result.axes
            return jax.tree.map(lambda x: x.array if isinstance(x, Padded) else x, result)

        return interpreter.apply_rule(self._node, registry.Rule(as_arrays), *self.arguments())
