"""Padding one call's inputs to its bucket, and cutting its results back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.compat import symints
from dynamo_xla.graph.bucketing import Choice
from dynamo_xla.layout import Layout, dense_strides, memory_order
from dynamo_xla.lowering import nodes, symbolic
from dynamo_xla.runtime.memory import padding


class Shapes:
    """The traced sizes of a segment's inputs and outputs, as ints and sympy expressions."""

    def __init__(self, tensors: Any, varying: Sequence[int], static: Any, outputs: Any) -> None:
        self.inputs = {index: _exprs(tensors[index].shape) for index in varying}
        self.static = [
            symints.symbolic_expr(n) if isinstance(n, nodes.SYMBOLIC) else None for n in static
        ]
        self.outputs = [(_exprs(x.shape), _exprs(x.stride()), _traced_order(x)) for x in outputs]
        used = symbolic.stride_symbols(outputs) - symbolic.shape_symbols(outputs)
        self._strides = {
            expr: (index, dim)
            for index in varying
            for dim, expr in enumerate(_exprs(tensors[index].stride()))
            if expr in used
        }

    def inherited_strides(self, tensors: Sequence[Tensor]) -> dict[Any, int]:
        """The strides of inputs that those of the outputs are made from, by symbol."""
        return {expr: tensors[index].stride(dim) for expr, (index, dim) in self._strides.items()}


def _exprs(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(symints.expr_or_int, sizes))


def _traced_order(example: Tensor) -> tuple[int, ...]:
    return memory_order(*([*map(symints.size_hint, s)] for s in (example.stride(), example.shape)))


class PaddedCall:
    """The padded layouts of one set of shapes and strides. It holds none of the call's tensors."""

    def __init__(
        self, shapes: Shapes, choice: Choice, tensors: Sequence[Tensor], static: Sequence[Any]
    ) -> None:
        self.choice, self._shapes = choice, shapes
        extents, passed = choice.bucket.extents, choice.bucket.passed
        #: The layouts of the inputs that are copied.
        self.enlarged: dict[int, Layout] = {}
        layouts = []
        for index, exprs in shapes.inputs.items():
            tensor = tensors[index]
            shape = tuple([extents.get(*pair) for pair in zip(exprs, tensor.shape, strict=True)])
            layout = _layout(tensor.dtype, tensor.shape, tensor.stride(), shape)
            if shape != tensor.shape:
                self.enlarged[index] = layout
            layouts.append(layout if shape != tensor.shape else Layout.of(tensor))
        pairs = [*zip(shapes.static, static, strict=True)]
        self.static = [extents[e] if e in choice.bucket.is_passed else value for e, value in pairs]
        # The host has computed these as eager does, in floats too.
        true_sizes = choice.true_sizes | dict(pairs)
        self.true_sizes = [true_sizes[expr] for expr in passed]
        self._sizes = choice.true_sizes | shapes.inherited_strides(tensors)
        self.key = "padded", choice.key, *layouts, *self.static

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        padded = [*tensors]
        for index, layout in self.enlarged.items():
            padded[index] = padding.enlarged(tensors[index], layout)
        return padded

    def write_back(self, tensors: Sequence[Tensor], padded: Sequence[Tensor], updated: Any) -> None:
        for index in self.enlarged.keys() & updated:
            padding.copy_corner(tensors[index], padded[index], tensors[index].shape)

    def outputs(self, results: Sequence[Tensor]) -> list[Tensor]:
        cut = []
        for result, (sizes, strides, order) in zip(results, self._shapes.outputs, strict=True):
            pairs = zip(sizes, result.shape, strict=True)
            shape = tuple([self.choice.true_sizes.get(*pair) for pair in pairs])
            if shape != result.shape or not result.is_contiguous():
                wanted = _evaluated(strides, self._sizes) or dense_strides(shape, order)
                if (shape, wanted) != (result.shape, result.stride()):
                    result = padding.corner(result, shape, wanted)
            cut.append(result)
        return cut


def _evaluated(sizes: Sequence[Any], known: Mapping[Any, int]) -> Any:
    if all(type(size) is int or symbolic.can_evaluate(size, known) for size in sizes):
        return tuple([n if type(n) is int else symbolic.evaluate(n, known) for n in sizes])
    return None


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: Any, strides: Any, padded: tuple[int, ...]) -> Layout:
    """The layout of an input's padded copy, whose dimensions keep their order in memory."""
    true = Layout.strided(dtype, shape, strides)
    return Layout.strided(dtype, padded, Layout(dtype, padded, true.order, true.expanded).strides)
