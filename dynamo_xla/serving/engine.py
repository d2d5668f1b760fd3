"""Running requests on a model: padded to sizes that were compiled ahead, and cut back."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dynamo_xla.compat import capturing
from dynamo_xla.compat.pytree import tree_flatten_with_path
from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.settings import RequestError, Settings
from dynamo_xla.training.compiled import compile, expecting_many_shapes

log = logging.getLogger("dynamo_xla.serving")

Tensors = dict[str, Tensor]
BATCH, LENGTH = "batch", "length"
_MASKS = ("attention_mask", "mask")
#: Inputs that a client may leave out, and what they then hold.
_OPTIONAL = {"attention_mask": 1, "token_type_ids": 0}
_SHORTEST, _LONGEST = 16, 512
#: Without padding, every row count needs an executable of its own.
_MAX_UNPADDED_ROWS = 8


@dataclass(frozen=True)
class Spec:
    """A tensor's type. A size is a number, BATCH, LENGTH, or None if it varies in another way."""

    dtype: torch.dtype
    shape: tuple[Any, ...]

    def sized(self, rows: int, length: int) -> list[int]:
        return [{BATCH: rows, LENGTH: length}.get(size, size) for size in self.shape]

    def protocol_shape(self) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in self.shape]


@dataclass(frozen=True)
class Work:
    """One request's checked inputs."""

    inputs: Tensors
    rows: int
    length: int
    #: Requests are batched only with others of the same padded length.
    bucket: int


class Engine:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._examples = model, model.tensors
        if not self._examples or any(t.dim() == 0 for t in self._examples.values()):
            raise ModelError(
                "To be served, a model needs tensor inputs whose dimension 0 is the batch."
            )
        self._plain = model.function
        self._compiled = _compile(model, settings)
        self._marks_sizes = self._compiled is not self._plain
        self.inputs = self._input_specs()
        self.outputs: dict[str, Spec] = {}
        self.batching = True
        self.row_counts = _doubling(1, settings.max_batch)
        self.lengths = [0]
        if any(LENGTH in spec.shape for spec in self.inputs.values()):
            longest = min(model.max_length or _LONGEST, _LONGEST)
            self.lengths = list(settings.lengths or _doubling(_SHORTEST, longest))
            if model.max_length and self.lengths[-1] > model.max_length:
                raise ModelError(f"--lengths goes past the model's limit of {model.max_length}.")
        elif settings.lengths:
            raise ModelError("--lengths needs a model with an input named attention_mask or mask.")
        self._pads_length, self._shortest = True, 1
        self._keep_to_bundle()

    def _input_specs(self) -> dict[str, Spec]:
        mask = next((t for n, t in self._examples.items() if n in _MASKS and t.dim() == 2), None)
        specs = {}
        for name, tensor in self._examples.items():
            shape: list[Any] = [BATCH, *tensor.shape[1:]]
            if (
                mask is not None
                and tensor.shape[:2] == mask.shape
                and not name.startswith("decoder_")
            ):
                shape[1] = LENGTH
            specs[name] = Spec(tensor.dtype, tuple(shape))
        return specs

    def _keep_to_bundle(self) -> None:
        """A bundle takes only the sizes that it was exported for."""
        manifest = getattr(self._plain, "manifest", None)
        for each in manifest["inputs"] if isinstance(manifest, dict) else ():
            spec = self.inputs.get(each["name"])
            for size, exported in zip(spec.shape if spec else (), each["shape"], strict=False):
                limits = manifest["symbols"].get(exported) or {"min": exported, "max": exported}  # type: ignore[index]
                sizes = {BATCH: self.row_counts, LENGTH: self.lengths}.get(size, [])
                self._shortest = limits["min"] if size == LENGTH else self._shortest
                sizes[:] = sorted({min(max(n, limits["min"]), limits["max"] or n) for n in sizes})

    def warm_up(self, should_stop: Callable[[], bool]) -> None:
        """Learn the outputs, test whether padding is harmless, and compile every size."""
        self._learn_outputs()
        self._test_padding()
        shapes = list(itertools.product(self.row_counts, self.lengths))
        for number, (rows, length) in enumerate(shapes, 1):
            if should_stop():
                return
            size = f"batch {rows}" + f", length {length}" * bool(length)
            log.info("Compiling %d of %d: %s", number, len(shapes), size)
            self._call(self._compiled, self._sample(rows, length))

    def _call(self, function: Callable[..., Any], inputs: Tensors) -> Tensors:
        if function is self._compiled and self._marks_sizes:
            for name, spec in self.inputs.items():
                for dim in (d for d, size in enumerate(spec.shape) if size in (BATCH, LENGTH)):
                    capturing.prefer_dynamic(inputs[name], dim)
        with torch.no_grad():
            result = function(**{**self._model.inputs, **inputs})
        if isinstance(result, Tensor):
            return {"output": result}
        leaves = tree_flatten_with_path(result)[0]
        return {_output_name(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}

    def _sample(self, rows: int, length: int, variant: int = 0) -> Tensors:
        """Inputs made of the example's values. Rows and variants differ from each other."""
        inputs = {}
        for name, spec in self.inputs.items():
            example, shape = self._examples[name], spec.sized(rows, length)
            positions = torch.arange(torch.Size(shape).numel()).view(shape)
            positions = (
                positions + torch.arange(rows).view(-1, *[1] * (len(shape) - 1)) + 3 * variant
            )
            inputs[name] = example.flatten()[positions % example.numel()]
            if name in _MASKS:
                inputs[name].fill_(1)
            elif example.is_floating_point():
                inputs[name] *= 1 - variant / 8
        return inputs

    def _learn_outputs(self) -> None:
        """Two calls tell a batch or a length from a width that happens to be equal."""
        rows, length = self.row_counts[0], self.lengths[0]
        other_rows = self.row_counts[:2][-1]
        other_length = length - 1 if length > self._shortest else self.lengths[:2][-1]
        base, by_rows, by_length = (
            self._call(self._plain, self._sample(*size))
            for size in ((rows, length), (other_rows, length), (rows, other_length))
        )
        for name, tensor in base.items():
            shape: list[Any] = []
            for dim, sizes in enumerate(
                zip(tensor.shape, by_rows[name].shape, by_length[name].shape, strict=True)
            ):
                if dim == 0 and sizes == (rows, other_rows, rows):
                    shape.append(BATCH)
                elif len(set(sizes)) == 1:
                    shape.append(sizes[0])
                else:
                    shape.append(LENGTH if sizes == (length, length, other_length) else None)
            self.outputs[name] = Spec(tensor.dtype, tuple(shape))

    def _test_padding(self) -> None:
        # What a bundle's sizes leave no room to test is not padded.
        self._pads_length = self.lengths[0] > self._shortest
        if self.row_counts[0] > 1:
            self.batching = self._pads_length = False
            return
        bucket, count = self.lengths[0], min(3, self.row_counts[-1])
        lengths = [max(bucket - 2 * i - 1, self._shortest) if bucket else 0 for i in range(count)]
        requests = [self._sample(1, length, variant) for variant, length in enumerate(lengths)]
        works = [self.accept(request) for request in requests]
        alone = [self._call(self._plain, request) for request in requests]
        splits = all(
            spec.shape[:1] == (BATCH,) and None not in spec.shape for spec in self.outputs.values()
        )
        if splits and all(map(_agree, self._run(self._plain, works), alone)):
            return
        self.batching = self._pads_length = False
        self.row_counts = list(range(1, min(self.row_counts[-1], _MAX_UNPADDED_ROWS) + 1))
        log.warning(
            "Batching and padding are off: a padded batch gave other results than single requests. "
            "A request may have up to %d rows%s.",
            self.row_counts[-1],
            f" and exactly one of the lengths {self.lengths}" if bucket else "",
        )

    def accept(self, inputs: Mapping[str, Tensor]) -> Work:
        """Check a request's names, dtypes and shapes. Raises `RequestError`."""
        inputs, sizes = dict(inputs), dict[str, int]()
        for name, tensor in inputs.items():
            spec = self.inputs[name]
            pairs = list(zip(spec.shape, tensor.shape, strict=False))
            if tensor.dim() != len(spec.shape) or any(
                isinstance(s, int) and s != n for s, n in pairs
            ):
                raise RequestError(
                    f"{name} has shape {list(tensor.shape)}; expected {spec.protocol_shape()}."
                )
            for size, n in pairs:
                if isinstance(size, str) and sizes.setdefault(size, n) != n:
                    raise RequestError(
                        f"The shape of {name} has {size} {n}, but another has {sizes[size]}."
                    )
        missing = [name for name in self.inputs if name not in inputs]
        if required := [name for name in missing if name not in _OPTIONAL or not inputs]:
            raise RequestError(f"Missing input: {', '.join(required)}.")
        rows, length = sizes[BATCH], sizes.get(LENGTH, 0)
        self._check_size("batch size", rows, self.row_counts, self.batching)
        if self.lengths != [0]:
            self._check_size("sequence length", length, self.lengths, self._pads_length)
        for name in missing:
            spec = self.inputs[name]
            inputs[name] = torch.full(spec.sized(rows, length), _OPTIONAL[name], dtype=spec.dtype)
        return Work(inputs, rows, length, next(n for n in self.lengths if n >= length))

    @staticmethod
    def _check_size(what: str, size: int, buckets: Sequence[int], pads: bool) -> None:
        if not (0 < size <= buckets[-1] if pads else size in buckets):
            allowed = (
                f"from 1 to {buckets[-1]}, the largest bucket"
                if pads
                else f"one of {list(buckets)}"
            )
            raise RequestError(f"The {what} is {size}, but must be {allowed}.")

    def run(self, works: Sequence[Work]) -> list[Tensors]:
        return self._run(self._compiled, works)

    def _run(self, function: Callable[..., Any], works: Sequence[Work]) -> list[Tensors]:
        starts = [0, *itertools.accumulate(work.rows for work in works)]
        rows = next(n for n in self.row_counts if n >= starts[-1])
        batch = {}
        for name, spec in self.inputs.items():
            joined = batch[name] = torch.zeros(spec.sized(rows, works[0].bucket), dtype=spec.dtype)
            for work, start in zip(works, starts, strict=False):
                joined[_region(spec, work, start)] = work.inputs[name]
            if rows > starts[-1]:
                joined[starts[-1] :] = joined[0]  # zeros might be invalid, and fail the batch
        outputs = self._call(function, batch)
        return [
            {
                name: tensor[_region(self.outputs[name], work, start)]
                for name, tensor in outputs.items()
            }
            for work, start in zip(works, starts, strict=False)
        ]


def _region(spec: Spec, work: Work, start: int) -> tuple[slice, ...]:
    cuts = {BATCH: slice(start, start + work.rows), LENGTH: slice(work.length)}
    return tuple(cuts.get(size, slice(None)) for size in spec.shape)


def _compile(model: Model, settings: Settings) -> Callable[..., Any]:
    if not isinstance(model.function, nn.Module):
        if settings.backend != "xla":
            raise ModelError("A bundle runs only on --backend xla.")
        return model.function
    if settings.backend == "xla":
        return expecting_many_shapes(
            compile(model.function, name=settings.name, freeze=settings.freeze)
        )
    return model.function if settings.backend == "eager" else torch.compile(model.function)


def _doubling(first: int, last: int) -> list[int]:
    return [first << i for i in range(last.bit_length()) if first << i < last] + [last]


def _output_name(path: Sequence[Any]) -> str:
    parts = [str(getattr(p, "key", getattr(p, "name", getattr(p, "idx", "")))) for p in path]
    return "_".join(["output", *parts] if parts[0].isdecimal() else parts)


def _agree(padded: Tensors, alone: Tensors) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.numel():
            return a.shape == b.shape
        slack = (0.05 if b.dtype.itemsize == 2 else 1e-4) * b.is_floating_point()
        scale = float(b.double().abs().nan_to_num(0, 0, 0).max())
        return torch.allclose(a, b, slack, slack * scale, equal_nan=True)

    return all(close(padded[name], tensor) for name, tensor in alone.items())
