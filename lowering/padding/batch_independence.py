"""A proof that each row of a graph's results depends on the same row of its inputs alone.

It follows the batch's symbol through the labels that say where each op keeps positions apart.
Whatever it cannot follow counts as mixing rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import symints
from dynamo_xla.lowering import nodes, support, symbolic
from dynamo_xla.lowering.ops.views import reshape_padding
from dynamo_xla.lowering.padding import analysis, rules
from dynamo_xla.lowering.padding.rules import EXACT, FREE, ORDERED, Operand, SymbolicNumber, leaves

#: Their results are the same for every row, whatever their arguments' shapes.
_UNIFORM = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
#: They may take the batch size as part of a shape.
_SHAPED = {*_UNIFORM, "expand", "repeat", "broadcast_in_dim", "native_group_norm"}


class _Along(NamedTuple):
    """Dimension `dim` is [outer, row, inner], flattened."""

    dim: int
    outer: Any = 1
    #: The tensor holds each row's own number, as `arange(batch)` does.
    counts_rows: bool = False


class _Mixes(Exception):
    pass


#: For each result of a node: None if no row shapes it, or the name of the op that mixed rows.
Facts = Sequence[_Along | str | None]


def mixing_op(graph: Graph, batch: Any) -> str | None:
    """The first op that may mix rows, or None.

    `batch` is the symbol of each input's dimension 0.
    """
    inputs = graph.find_nodes(op="placeholder")
    prover = _Prover(analysis.analyse(graph, (), ()), batch)
    try:
        given = [prover.at_its_place(nodes.example(node), 0) for node in inputs]
    except _Mixes:
        return "the shape of an input"
    results = prover.run(graph, given)
    for fact in results:
        if fact != _Along(0):
            return fact if isinstance(fact, str) else "a result that has no row for each input"
    return None


class _Prover:
    def __init__(self, analysed: analysis.Analysis, batch: Any) -> None:
        self._steps, self._batch = analysed.steps, batch

    def run(self, graph: Graph, given: Facts) -> Facts:
        inputs = zip(graph.find_nodes(op="placeholder"), given, strict=True)
        known: dict[Node, Facts] = {node: [fact] for node, fact in inputs}
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                known[node] = self._facts(node, known)
        results = graph.output_node().args[0]
        return [known[node][0] for node in leaves(results, Node)]

    def _facts(self, node: Node, known: dict[Node, Facts]) -> Facts:
        if nodes.is_getitem(node):
            return [known[nodes.source_of(node)][node.args[1]]]  # type: ignore[index]
        count, step = len(analysis.result_examples(node)), self._steps.get(node)
        reduced = (
            x for source in node.all_input_nodes for x in known[source] if isinstance(x, str)
        )
        if (earlier := next(reduced, None)) is not None:
            return [earlier] * count
        if step is None or self._batch not in step.symbols or not support.is_tensor_op(node):
            return [None] * count
        arguments = [step.args, [*step.kwargs.values()]]
        operands: dict[Operand, Any] = {x: known[x.node][0] for x in leaves(arguments, Operand)}
        try:
            if step.expansion is not None and not self._has_batch(
                leaves(arguments, SymbolicNumber)
            ):
                inner = self.run(step.expansion, [*operands.values()])
                if len(inner) == count and not any(isinstance(fact, str) for fact in inner):
                    return inner
            elif step.rule is not None:
                return self._treated(node, step, {x: f for x, f in operands.items() if f})
        except _Mixes:
            pass
        return [nodes.op_name(node)] * count

    def _has_batch(self, numbers: Sequence[SymbolicNumber]) -> bool:
        return any(self._batch in symbolic.symbols_of(number.example) for number in numbers)

    def at_its_place(self, example: Any, dim: int | None = None, outer: Any = 1) -> _Along | None:
        if not isinstance(example, torch.Tensor):
            return None
        sizes = [sympy.sympify(symints.expr_or_int(size)) for size in example.shape]
        dims = [d for d, size in enumerate(sizes) if size.has(self._batch)]
        if not dims:
            return None
        if dims != [dims[0] if dim is None else dim]:
            raise _Mixes
        if not _is_whole(sizes[dims[0]] / (self._batch * outer), self._batch):
            raise _Mixes
        return _Along(dims[0], outer)

    def _treated(self, node: Node, step: analysis.Step, operands: dict[Operand, _Along]) -> Facts:
        name, example, given = (
            nodes.op_name(node).split(".")[1],
            nodes.example(node),
            step.rule,
        )
        assert given is not None
        if rules.padding_rule_for(node.target) is reshape_padding:
            return [self._reshaped(*next(iter(operands.items())), example)]
        if name == "arange" and len(example.shape) == 1 and _counts_from_zero(node):
            is_batch = symints.expr_or_int(example.shape[0]) == self._batch
            return [_Along(0, counts_rows=True) if is_batch else nodes.op_name(node)]
        shapes = leaves(given.shapes, SymbolicNumber) if name in _SHAPED else []
        numbers = leaves([step.args, [*step.kwargs.values()]], SymbolicNumber)
        if self._has_batch([number for number in numbers if number not in shapes]):
            raise _Mixes
        if name in _UNIFORM or (name in _SHAPED and not operands):
            return [self.at_its_place(example)]
        if name == "repeat":
            return [self._repeated(*next(iter(operands.items())), example)]
        if name in ("slice", "slice_scatter") and _is_whole_slice(node, operands):
            return [*{*operands.values()}]
        if name == "index":
            operands = _without_own_row_lookup(step, operands)
        counts_rows = any(fact.counts_rows for fact in operands.values())
        if counts_rows and name not in ("detach", "alias", "clone", "expand"):
            raise _Mixes
        kinds = {(_label(given.operands.get(x, ()), f.dim), f.outer) for x, f in operands.items()}
        if len(kinds) != 1:
            raise _Mixes
        ((label, outer),) = kinds
        if label in (EXACT, ORDERED, FREE, *given.reduced):
            raise _Mixes
        results = zip(analysis.result_examples(node), analysis.result_labels(given), strict=False)
        return [self._result(x, [*labels], label, outer, counts_rows) for x, labels in results]

    def _result(
        self, example: Any, labels: list[Any], label: Any, outer: Any, counts_rows: bool
    ) -> _Along | None:
        if not isinstance(example, torch.Tensor) or symints.expr_or_int(example.numel()) == 0:
            return None
        fact = self.at_its_place(example, labels.index(label), outer) if label in labels else None
        if fact is None:
            raise _Mixes
        return fact._replace(counts_rows=counts_rows)

    def _reshaped(self, x: Operand, fact: _Along, example: torch.Tensor) -> _Along:
        place = self.at_its_place(example)
        if place is None:
            raise _Mixes
        outer = _matmul(x.example.shape[: fact.dim]) * fact.outer
        outer /= _matmul(example.shape[: place.dim])
        if not _is_whole(outer, self._batch):
            raise _Mixes
        self.at_its_place(example, place.dim, outer)
        return _Along(place.dim, outer, fact.counts_rows)

    def _repeated(self, x: Operand, fact: _Along, example: torch.Tensor) -> _Along:
        dim = fact.dim + example.dim() - x.rank
        times = _matmul([example.shape[dim]]) / _matmul([x.example.shape[fact.dim]])
        self.at_its_place(example, dim, fact.outer * times)
        return _Along(dim, fact.outer * times, fact.counts_rows)


def _without_own_row_lookup(step: analysis.Step, operands: dict[Operand, _Along]) -> Any:
    """Follow an index that selects each row from itself.

    In `x[arange(batch), ...]` each row reads its own, as if `x` had no rows.
    """
    x, indices = step.args[:2]
    source = operands.get(x)
    lookup = indices[source.dim] if source and source.dim < len(indices) else None
    if not (source and lookup in operands and operands[lookup].counts_rows):
        return operands
    sizes = x.example.shape[source.dim], lookup.example.shape[operands[lookup].dim]
    is_whole_rows = _matmul(sizes[:1]) == _matmul(sizes[1:]) and _matmul(sizes[:1]).is_Symbol
    if source.counts_rows or not is_whole_rows:
        raise _Mixes
    rest = {each: fact for each, fact in operands.items() if each is not x}
    return rest | {lookup: operands[lookup]._replace(counts_rows=False)}


def _is_whole_slice(node: Node, operands: dict[Operand, _Along]) -> bool:
    shapes = {str(x.shape) for x in nodes.tensors_in(nodes.example([node, *node.all_input_nodes]))}
    return len(shapes) == len({*operands.values()}) == 1


def _counts_from_zero(node: Node) -> bool:
    start, step = nodes.argument(node, "start", 0), nodes.argument(node, "step", 1)
    return type(start) is type(step) is int and (start, step) == (0, 1)


def _label(labels: Sequence[Any], dim: int) -> Any:
    return labels[dim] if dim < len(labels) else EXACT


def _matmul(sizes: Sequence[Any]) -> Any:
    return math.prod(map(symints.expr_or_int, sizes), start=sympy.Integer(1))


def _is_whole(expr: Any, batch: Any) -> bool:
    simple = sympy.cancel(expr) if not (expr.is_integer and not expr.has(batch)) else expr
    return bool(simple.is_integer) and not simple.has(batch)
