"""The types of a served model's inputs and outputs, and checking a request against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.compat.pytree import tree_flatten_with_path
from dynamo_xla.serving.settings import RequestError

Tensors = dict[str, Tensor]
BATCH, LENGTH = "batch", "length"
MASKS = ("attention_mask", "mask")
#: Inputs that a client may leave out, and what they then hold.
OPTIONAL = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Spec:
    """A tensor's type. A size is a number, BATCH, LENGTH, or None if it varies in another way."""

    dtype: torch.dtype
    shape: tuple[Any, ...]

    def sized(self, rows: Any, length: Any) -> list[Any]:
        return [{BATCH: rows, LENGTH: length}.get(size, size) for size in self.shape]

    def protocol_shape(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self.shape]


def of_inputs(examples: Tensors) -> dict[str, Spec]:
    mask = next((t for name, t in examples.items() if name in MASKS and t.dim() == 2), None)
    specs = {}
    for name, tensor in examples.items():
        shape: list[Any] = [BATCH, *tensor.shape[1:]]
        if mask is not None and tensor.shape[:2] == mask.shape and not name.startswith("decoder_"):
            shape[1] = LENGTH
        specs[name] = Spec(tensor.dtype, tuple(shape))
    return specs


def of_outputs(sizes: Sequence[tuple[int, int]], results: Sequence[Tensors]) -> dict[str, Spec]:
    """Infer the outputs' specs from calls with different rows and lengths."""
    rows, lengths = zip(*sizes, strict=True)
    specs = {}
    for name, tensor in results[0].items():
        shape: list[Any] = []
        for dim, seen in enumerate(zip(*(each[name].shape for each in results), strict=True)):
            if dim == 0 and seen == rows:
                shape.append(BATCH)
            elif len(set(seen)) == 1:
                shape.append(seen[0])
            else:
                shape.append(LENGTH if seen == lengths else None)
        specs[name] = Spec(tensor.dtype, tuple(shape))
    return specs


def by_name(result: Any) -> Tensors:
    if isinstance(result, Tensor):
        return {"output": result}
    leaves = tree_flatten_with_path(result)[0]
    return {_output_name(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def _output_name(path: Sequence[Any]) -> str:
    parts = [str(getattr(p, "key", getattr(p, "name", getattr(p, "idx", "")))) for p in path]
    return "_".join(["output", *parts] if parts[0].isdecimal() else parts)


def rows_and_length(inputs: Mapping[str, Tensor], specs: Mapping[str, Spec]) -> tuple[int, int]:
    """Check a request's shapes, and return its rows and its length, which is 0 if the model has
    none.
    """
    sizes: dict[str, int] = {}
    for name, tensor in inputs.items():
        spec = specs[name]
        pairs = list(zip(spec.shape, tensor.shape, strict=False))
        if tensor.dim() != len(spec.shape) or any(isinstance(s, int) and s != n for s, n in pairs):
            raise RequestError(
                f"{name} has shape {list(tensor.shape)}; expected {spec.protocol_shape()}."
            )
        for size, n in pairs:
            if isinstance(size, str) and sizes.setdefault(size, n) != n:
                raise RequestError(
                    f"The shape of {name} has {size} {n}, but another has {sizes[size]}."
                )
    missing = [name for name in specs if name not in inputs]
    if required := [name for name in missing if name not in OPTIONAL or not inputs]:
        raise RequestError(f"Missing input: {', '.join(required)}.")
    return sizes[BATCH], sizes.get(LENGTH, 0)
