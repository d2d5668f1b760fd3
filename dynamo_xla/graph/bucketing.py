"""Option `buckets`, and choosing the bucket for one segment's call."""

import bisect
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph

from dynamo_xla.compat import dynamo_messages, symints
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.padding.analysis import StaticReason, analyse
from dynamo_xla.lowering.padding.interpreter import Bucket
from dynamo_xla.lowering.padding.rules import SymbolicNumber, leaves


@dataclass(frozen=True)
class BucketSizes:
    #: By the index of the input's dimension that the size comes from; under None, for all.
    given: Mapping[int | None, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def parse(cls, option: Any) -> "BucketSizes | None":
        if isinstance(option, bool):
            return cls() if option else None
        given = dict(option) if isinstance(option, Mapping) else {None: option}
        has_dims = not isinstance(option, Mapping) or all(_is_whole(dim, 0) for dim in given)
        if not (has_dims and all(map(_are_sizes, given.values()))):
            raise TypeError(
                "Option buckets must be True, False, a list of sizes such as [64, 128], or such "
                f"lists by dimension, such as {{1: [64, 128]}}; not {option!r}."
            )
        return cls({dim: sorted(sizes) for dim, sizes in given.items()})

    def rounded_up(self, size: int, dim: int | None, fineness: int = 0) -> int:
        """The bucket of a size.

        Each step of `fineness` halves the distance between the default buckets.
        """
        sizes = self.given.get(dim) or self.given.get(None, ())
        if sizes and size <= sizes[-1]:
            return sizes[bisect.bisect_left(sizes, size)]
        if size <= 2:
            return size
        # 4, 6, 8, 12, 16, 24, 32, 48, ...: less than a third of a bucket is padding.
        step = max(max(1 << ((size - 1).bit_length() - 2), 2) >> fineness, 1)
        return -(-size // step) * step


def _is_whole(number: Any, least: int) -> bool:
    return type(number) is int and number >= least


def _are_sizes(sizes: Any) -> bool:
    is_list = isinstance(sizes, list | tuple | range)
    return is_list and len(sizes) > 0 and all(_is_whole(size, 1) for size in sizes)


#: A shape earns an exact executable with this many calls out of `_WINDOW`.
_CALLS_TO_SPECIALIZE, _WINDOW = 64, 256
_REMEMBERED_CHOICES = 1024
#: A guard that no bucket meets is given up on after this many sizes.
_MAX_TRIES = 1024
#: Padded, a graph's tensors hold at most this many times their true elements, plus so many.
_MAX_GROWTH, _HARMLESS_ELEMENTS = 1.5, 1 << 22
_GUARDED = StaticReason("the graph holds for no larger size")
Values = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    """The bucket that one set of true sizes gets."""

    bucket: Bucket
    key: Hashable
    #: By sympy expression, as `Bucket.extents`.
    true_sizes: dict[Any, Any]


@dataclass(frozen=True)
class PaddedSize:
    """One symbolic size of a graph."""

    name: str
    size: int
    #: What it is padded to.
    bucket: int
    #: Why it is not padded, if it cannot be.
    static_reason: StaticReason | None = None

    @property
    def waste(self) -> float:
        return 1 - self.size / self.bucket if self.bucket else 0.0

    def __str__(self) -> str:
        if self.static_reason is None:
            return f"{self.name} is {self.size}, in bucket {self.bucket} ({self.waste:.0%} waste)"
        where = (
            f" ({self.static_reason.where.file}:{self.static_reason.where.line})"
            if self.static_reason.where
            else ""
        )
        return (
            f"{self.name} is compiled for exactly {self.size}: {self.static_reason.reason}{where}"
        )


class Bucketing:
    def __init__(
        self,
        graph: Graph,
        counts: tuple[int, int],
        updated: Sequence[int],
        bucket_sizes: BucketSizes,
    ) -> None:
        """`counts` are those of the tensors and of the run-time scalars."""
        placeholders = graph.find_nodes(op="placeholder")
        self.analysis = analyse(graph, updated, set(placeholders[counts[0] : sum(counts)]))
        self._bucket_sizes = bucket_sizes
        self._tensors = nodes.example(placeholders[: counts[0]])
        self._static = nodes.example(placeholders[sum(counts) :])
        #: For each symbol that the inputs show: its tensor and dimension, or its static number.
        self._places: dict[Any, tuple[int, int | None]] = {}
        self._find_symbols()
        self._known = [*self._places]
        exprs = {**self.analysis.dimensions, **self.analysis.numbers, **self._static_exprs()}
        self._static_reasons = self._all_static_reasons(exprs)
        shaping = {symbol for expr in self.analysis.dimensions for symbol in expr.free_symbols}
        self._sizes = [symbol for symbol in self._known if symbol in shaping]
        self.symbols = frozenset(self._sizes) - self._static_reasons.keys()
        self._passed = [expr for expr in exprs if expr.free_symbols & self.symbols]
        self._exprs = [*filter(self._is_known, {**exprs, **self._stride_exprs(graph)})]
        self._choose = functools.lru_cache(_REMEMBERED_CHOICES)(self._new_choice)
        self._bucket = functools.lru_cache(_REMEMBERED_CHOICES)(self._new_bucket)
        self._calls, self._call_count = Counter[Hashable](), 0

    def _find_symbols(self) -> None:
        sizes: list[tuple[Any, int, int | None]] = [
            (size, index, dim)
            for index, tensor in enumerate(self._tensors)
            for dim, size in enumerate(tensor.shape)
        ]
        for size, *place in sizes + [(n, index, None) for index, n in enumerate(self._static)]:
            if isinstance(size, torch.SymInt) and symints.symbolic_expr(size).is_Symbol:
                self._places.setdefault(symints.symbolic_expr(size), tuple(place))  # type: ignore[arg-type]
                self._any_size = size

    def _static_exprs(self) -> dict[Any, None]:
        traced = (n for n in self._static if isinstance(n, nodes.SYMBOLIC))
        return dict.fromkeys(map(symints.symbolic_expr, traced))

    def _stride_exprs(self, graph: Graph) -> dict[Any, None]:
        results = nodes.example(graph.output_node().args[0])
        strides = (n for tensor in results for n in tensor.stride() if type(n) is not int)
        return dict.fromkeys(map(symints.symbolic_expr, strides))

    def _is_known(self, expr: Any) -> bool:
        return expr.free_symbols <= self._places.keys()

    def _all_static_reasons(self, exprs: Any) -> dict[Any, StaticReason]:
        unknown = (e for e in (*exprs, *self.analysis.conditions) if not self._is_known(e))
        hidden = StaticReason("it shares a size with something that the graph's inputs do not show")
        symbols = [symbol for expr in unknown for symbol in expr.free_symbols]
        for step in self.analysis.steps.values():  # a decomposition has its numbers built in
            numbers = leaves([step.args, [*step.kwargs.values()]], SymbolicNumber)
            traced = [x.example for x in numbers if isinstance(x.example, nodes.SYMBOLIC)]
            if step.expansion and not all(self._is_known(symints.symbolic_expr(x)) for x in traced):
                symbols += step.symbols
        return dict.fromkeys(symbols, hidden) | self.analysis.static_reasons

    @functools.cached_property
    def _evaluate(self) -> Callable[..., tuple[Any, ...]]:
        return symints.evaluator(self._known, self._exprs)

    @functools.cached_property
    def _conditions(self) -> Callable[..., tuple[Any, ...]]:
        conditions = [*symints.assumptions(self._any_size), *self.analysis.conditions]
        relevant = (c for c in conditions if c.free_symbols & self.symbols and self._is_known(c))
        return symints.evaluator(self._known, [*relevant])

    @functools.cached_property
    def _dimensions(self) -> Callable[..., tuple[Any, ...]]:
        dimensions = self.analysis.dimensions
        return symints.evaluator(self._known, [e for e in self._passed if e in dimensions])

    @functools.cached_property
    def _origins(self) -> dict[Any, tuple[str, int | None]]:
        return {symbol: symints.origin(self._any_size, symbol) for symbol in self._sizes}

    def _values(self, tensors: Sequence[Tensor], static: Sequence[Any]) -> Values:
        places = self._places.values()
        return tuple([static[i] if dim is None else tensors[i].shape[dim] for i, dim in places])

    def choice(self, tensors: Sequence[Tensor], static: Sequence[Any]) -> Choice | None:
        """Choose a call's bucket. None if it needs an exact executable."""
        return self._choose(self._values(tensors, static)) if self.symbols else None

    def give_up(self, static_reason: StaticReason) -> None:
        """Pad nothing from now on."""
        self._static_reasons = dict.fromkeys(self.symbols, static_reason) | self._static_reasons
        self.symbols = frozenset()

    def should_specialize(self, shapes: Hashable) -> bool:
        """Count a call, and say whether its shapes are frequent enough for an exact executable.

        Never when the user has set the buckets.
        """
        if self._bucket_sizes.given:
            return False
        self._call_count += 1
        if self._call_count % _WINDOW == 0:
            self._calls.clear()
        self._calls[shapes] += 1
        return self._calls[shapes] > _CALLS_TO_SPECIALIZE

    def _new_choice(self, values: Values) -> Choice | None:
        if not self._fits(values, values):
            return None
        candidates = (self._rounded_up(values, fineness) for fineness in itertools.count())
        extents = next(each for each in candidates if not self._wastes_too_much(values, each))
        true_sizes = dict(zip(self._exprs, self._evaluate(*values), strict=True))
        return Choice(self._bucket(extents), extents, true_sizes)

    def _wastes_too_much(self, values: Values, extents: Values) -> bool:
        """Whether the padding of several sizes, multiplied, makes the graph's tensors too large."""
        if (
            self._bucket_sizes.given
            or len({*zip(values, extents, strict=True)} - {*zip(values, values, strict=True)}) < 2
        ):
            return False
        true, padded = (sum(self._elements(*sizes)) for sizes in (values, extents))
        return padded > _MAX_GROWTH * true + _HARMLESS_ELEMENTS

    @functools.cached_property
    def _elements(self) -> Callable[..., tuple[Any, ...]]:
        counts = (sympy.Mul(*shape) for shape in self.analysis.shapes)
        return symints.evaluator(self._known, [*filter(self._is_known, counts)])

    def _new_bucket(self, extents: Values) -> Bucket:
        known = zip(
            [*self._known, *self._exprs], (*extents, *self._evaluate(*extents)), strict=True
        )
        return Bucket(self.analysis, dict(known), self.symbols, self._passed)

    def _fits(self, values: Values, extents: Values) -> bool:
        try:
            pairs = zip(self._dimensions(*values), self._dimensions(*extents), strict=True)
            has_room = all(0 < true <= extent or true == extent for true, extent in pairs)
            return has_room and all(self._conditions(*extents))
        except ZeroDivisionError:
            return False

    def _rounded_up(self, values: Values, fineness: int) -> Values:
        wanted = tuple(
            self._bucket_sizes.rounded_up(value, self._origins[s][1], fineness)
            if s in self.symbols
            else value
            for s, value in zip(self._known, values, strict=True)
        )
        best = wanted if self._fits(values, wanted) else values
        # Sizes of equal value move together first, as guards may tie them to each other.
        groups: dict[Any, list[int]] = {}
        for at in (at for at in range(len(values)) if best[at] != wanted[at]):
            groups.setdefault((values[at], wanted[at]), []).append(at)
        alone = [[at] for group in groups.values() if len(group) > 1 for at in group]
        for group in [*groups.values(), *alone]:
            fitting = (c for c in _downward(best, group, wanted[group[0]]) if self._fits(values, c))
            best = next(fitting, best)
        return best

    def report(
        self, tensors: Sequence[Tensor], static: Sequence[Any], choice: Choice | None
    ) -> list[PaddedSize]:
        values = dict(zip(self._known, self._values(tensors, static), strict=True))
        found: dict[Hashable, PaddedSize] = {}
        for symbol in self._sizes:
            source, dim = self._origins[symbol]
            name = dynamo_messages.readable(source) + ("" if dim is None else f".shape[{dim}]")
            size, static_reason = values[symbol], self._static_reasons.get(symbol)
            bucket = choice.bucket.extents[symbol] if choice else size
            if (
                choice
                and bucket == size != self._bucket_sizes.rounded_up(size, dim)
                and not self._wastes_too_much(
                    (*values.values(),), self._rounded_up((*values.values(),), 0)
                )
            ):
                static_reason = static_reason or _GUARDED
            in_any_layer = re.sub(r"\[\d+\](?=\.(?!shape))", "", name), size
            found.setdefault(in_any_layer, PaddedSize(name, size, bucket, static_reason))
        return [*found.values()]


def _downward(start: Values, group: Sequence[int], top: int) -> Iterator[Values]:
    for size in range(top, max(start[group[0]], top - _MAX_TRIES), -1):
        yield tuple(size if at in group else value for at, value in enumerate(start))
