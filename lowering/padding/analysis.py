"""Which of a graph's symbolic sizes may be padded. It reads only what tracing has left."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from dynamo_xla.compat import operators, symints
from dynamo_xla.lowering import expansion, nodes, registry, row_writes, support, symbolic
from dynamo_xla.lowering.padding import rules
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
from dynamo_xla.user_code import SourceLine


class StaticReason(NamedTuple):
    """Why a size stays exact."""

    reason: str
    where: SourceLine | None = None


@dataclass
class Step:
    """An op that involves symbolic sizes. It has a padding rule, or else a graph of simpler ops."""

    args: Any
    kwargs: Any
    symbols: set[Any]
    rule: PaddingRule | None = None
    expansion: Graph | None = None


@dataclass
class Analysis:
    steps: dict[Node, Step] = field(default_factory=dict)
    #: Sympy expressions: the sizes of dimensions, and the numbers that ops take.
    dimensions: dict[Any, None] = field(default_factory=dict)
    numbers: dict[Any, None] = field(default_factory=dict)
    static_reasons: dict[Any, StaticReason] = field(default_factory=dict)
    #: What expansions and rules assume. Both the true sizes and the bucket must satisfy it.
    conditions: dict[Any, StaticReason] = field(default_factory=dict)
    #: The shapes of the tensors that have a symbolic size.
    shapes: dict[tuple[Any, ...], None] = field(default_factory=dict)
    #: Placeholders that are run-time scalars already.
    scalars: Collection[Node] = ()


def analyse(graph: Graph, updated: Sequence[int], scalars: Collection[Node]) -> Analysis:
    analyser = _Analyser(scalars)
    analyser.visit(graph, None)
    for node in graph.find_nodes(op="placeholder"):
        if nodes.is_weight(node):
            analyser.keep_static(_symbols(node), StaticReason("it is a weight's size"))
    for write in row_writes.candidates(graph, updated):
        reason = f"{nodes.op_name(write)} updates an input of that size in place"
        analyser.keep_static(_symbols(write), StaticReason(reason, nodes.line_of(write)))
    return analyser.found


def _symbols(node: Node) -> set[Any]:
    example = nodes.example(node)
    return symbolic.shape_symbols(example) | symbolic.symbols_of(example)


def result_examples(node: Node) -> Sequence[Any]:
    example = nodes.example(node)
    return example if isinstance(example, list | tuple) else [example]


def result_labels(given: PaddingRule) -> Iterable[Labels]:
    return itertools.chain(given.results, itertools.repeat(given.results[-1]))


def handles(node: Node) -> Any:
    """The node's arguments, with an `Operand` or a `SymbolicNumber` for each that varies."""

    def handle(argument: Any) -> Any:
        if not isinstance(argument, Node):
            is_symbolic = isinstance(argument, nodes.SYMBOLIC)
            return SymbolicNumber(None, argument) if is_symbolic else argument
        if argument.op == "get_attr" and not isinstance(nodes.example(argument), torch.Tensor):
            return nodes.attribute(argument)
        example = nodes.example(argument)
        return (Operand if isinstance(example, torch.Tensor) else SymbolicNumber)(argument, example)

    return torch.fx.node.map_aggregate((node.args, node.kwargs), handle)


class _Analyser:
    def __init__(self, scalars: Collection[Node]) -> None:
        self.found = Analysis(scalars=scalars)
        self._symbols_of: dict[Node, set[Any]] = {}
        self._expansions: dict[str, Graph] = {}

    def keep_static(self, symbols: Iterable[Any], static_reason: StaticReason) -> None:
        for symbol in symbols:
            self.found.static_reasons.setdefault(symbol, static_reason)

    def visit(self, graph: Graph, expanded: Node | None) -> None:
        """Analyse a graph's ops.

        Reasons name the op that the user called, not those that it expands to.
        """
        for node in graph.nodes:
            shapes = [t.shape for t in nodes.tensors_in(nodes.example(node))]
            exprs = [symints.symbolic_expr(n) for s in shapes for n in s if type(n) is not int]
            self.found.dimensions.update(dict.fromkeys(exprs))
            self.found.shapes.update(
                {(*map(symints.expr_or_int, s),): None for s in shapes if exprs}
            )
            self._symbols_of[node] = {symbol for expr in exprs for symbol in expr.free_symbols}
            if support.is_tensor_op(node):
                self._visit_op(node, expanded or node)

    def _visit_op(self, node: Node, named: Node) -> None:
        args, kwargs = handles(node)
        numbers = leaves([args, [*kwargs.values()]], SymbolicNumber)
        numbers = [number for number in numbers if number.node not in self.found.scalars]
        symbols = set().union(
            *(self._symbols_of[each] for each in (node, *node.all_input_nodes)),
            *(symbolic.symbols_of(number.example) for number in numbers),
        )
        if "as_strided" in nodes.op_name(node):  # it reads the memory around its input
            symbols |= self._symbols_of[nodes.view_root(nodes.source_of(node))]
        if not symbols and not numbers:
            return
        traced = [n.example for n in numbers if isinstance(n.example, nodes.SYMBOLIC)]
        self.found.numbers.update(dict.fromkeys(map(symints.symbolic_expr, traced)))
        step = self.found.steps[node] = Step(args, kwargs, symbols)
        step.rule = _padding_rule_of(node, args, kwargs, numbers)
        if step.rule is not None:
            exact = _not_provided_for(node, step, step.rule, numbers)
            for condition in _equalities(node, step, step.rule):
                self.found.conditions.setdefault(condition, _blamed_on(named))
        else:
            step.expansion = self._expanded(node, named)
            exact = symbols if step.expansion is None else set()
        if exact:
            self.keep_static(exact, _blamed_on(named))

    def _expanded(self, node: Node, named: Node) -> Graph | None:
        if registry.rule_for(node.target) is not None:
            return None
        args, kwargs = expansion.plain_containers(nodes.example([node.args, node.kwargs]))
        key = repr(torch.fx.node.map_aggregate((str(node.target), args, kwargs), _described))
        if key not in self._expansions:
            try:
                graph, assumed = expansion.expand_symbolically(node.target, args, kwargs)
            except expansion.NotExpandable:
                return None
            if any(map(_is_beyond_rules, graph.nodes)):
                return None
            for condition in assumed:
                if symints.fixes_a_symbol(condition):
                    self.keep_static(condition.free_symbols, _blamed_on(named))
                self.found.conditions.setdefault(condition, _blamed_on(named))
            self._expansions[key] = graph
            self.visit(graph, named)
        return self._expansions[key]


def _is_beyond_rules(node: Node) -> bool:
    """Whether a decomposition holds an op with no rule.

    Symbolic sizes may take it down another path.
    """
    return support.is_tensor_op(node) and support.unsupported_reason(node) is not None


def _described(value: Any) -> Any:
    return (value.dtype, *value.shape) if isinstance(value, torch.Tensor) else value


def _blamed_on(node: Node) -> StaticReason:
    return StaticReason(f"{nodes.op_name(node)} cannot be padded there", nodes.line_of(node))


def _padding_rule_of(
    node: Node, args: Any, kwargs: Any, numbers: Sequence[Any]
) -> PaddingRule | None:
    rule, op = registry.rule_for(node.target), node.target
    if not isinstance(op, operators.OpOverload) or (rule is not None and rule.external):
        return None
    rule_for_call: rules.PaddingRuleFor | None
    if rule is None:
        is_plain = not numbers and not support.draws_random_numbers(node)
        is_pointwise = is_plain and torch.Tag.pointwise in op.tags
        rule_for_call = rules.broadcasting if is_pointwise else None
    else:
        rule_for_call = rules.broadcasting if rule.pointwise else rules.padding_rule_for(op)
    first = next(iter(nodes.tensors_in(nodes.example(node))), torch.empty((), device="meta"))
    return (
        rule_for_call(Operand(node, first), *operators.in_order(op, args, kwargs))
        if rule_for_call
        else None
    )


def _labelled(node: Node, step: Step, given: PaddingRule) -> list[tuple[torch.Tensor, Labels]]:
    """The op's tensors, operands and results alike, each with its labels."""
    operands = leaves([step.args, [*step.kwargs.values()]], Operand)
    labelled = [(x.example, given.operands.get(x, ())) for x in operands]
    labelled += zip(result_examples(node), result_labels(given), strict=False)
    return [pair for pair in labelled if isinstance(pair[0], torch.Tensor)]


def _equalities(node: Node, step: Step, given: PaddingRule) -> Iterator[Any]:
    """Conditions that give equal sizes one bucket, even where each has a symbol of its own."""
    pairs, first = [*given.equal], dict[Any, Any]()
    for tensor, labels in _labelled(node, step, given):
        for size, label in zip(tensor.shape, labels, strict=False):
            if label not in (EXACT, ORDERED, FREE) and symints.size_hint(size) != 1:
                pairs.append((size, first.setdefault(label, size)))
    for pair in pairs:
        one, other = map(symints.expr_or_int, pair)
        if one != other and symints.size_hint(pair[0]) == symints.size_hint(pair[1]):
            yield sympy.Eq(one, other, evaluate=False)


def _not_provided_for(
    node: Node, step: Step, given: PaddingRule, numbers: Sequence[SymbolicNumber]
) -> set[Any]:
    exact = [
        size
        for tensor, labels in _labelled(node, step, given)
        for dim, size in enumerate(tensor.shape)
        if dim >= len(labels) or labels[dim] is EXACT
    ]
    provided_for = leaves([given.shapes, given.values], SymbolicNumber)
    rule = registry.rule_for(node.target)
    for name, argument in operators.by_name(node.target, step.args, step.kwargs).items():
        if rule is None or not (rule.runtime == registry.ALL_SCALARS or name in rule.runtime):
            found = leaves(argument, SymbolicNumber)
            exact += [n.example for n in found if n in numbers and n not in provided_for]
    return {symbol for size in exact for symbol in symbolic.symbols_of(size)}
