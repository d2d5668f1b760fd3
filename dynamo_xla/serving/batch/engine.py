"""Running requests on a model: joined into a batch where that is safe, and otherwise alone."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.api import compile, expecting_many_shapes
from dynamo_xla.compat import capturing, dynamo
from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.batch import batchability, specs
from dynamo_xla.serving.batch.sizes import ServedSizes, out_of_range
from dynamo_xla.serving.batch.specs import BATCH, LENGTH, Spec, Tensors
from dynamo_xla.serving.settings import Settings, warmup_pool

log = logging.getLogger("dynamo_xla.serving")


@dataclass(frozen=True)
class BatchItem:
    """One request's checked inputs."""

    inputs: Tensors
    rows: int
    length: int
    #: Requests are batched only with others of the same padded length.
    bucket: int


class Engine:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings, self._examples = model, settings, model.tensors
        if not self._examples or any(t.dim() == 0 for t in self._examples.values()):
            raise ModelError(
                "To be served, a model needs tensor inputs whose dimension 0 is the batch."
            )
        if model.manifest is not None and settings.backend != "xla":
            raise ModelError("A bundle runs only on --backend xla.")
        self._plain = self._compiled = model.function
        self.inputs = specs.of_inputs(self._examples)
        self.outputs: dict[str, Spec] = {}
        self.sizes = ServedSizes(model, self.inputs, settings)
        #: Whether requests share executions, and whether inputs are filled up to a bucket.
        self.batching = self._pads_inputs = True
        self.is_prepared, self._preparing = False, threading.Lock()

    def prepare(self) -> None:
        """Learn the outputs, and whether requests may be joined. It compiles nothing."""
        with self._preparing:
            if self.is_prepared:
                return
            self._learn_outputs()
            why_not_batchable = batchability.why_not_batchable(
                self._model, self.inputs, self.sizes.shapes()
            )
            # Only a module's graph can be padded from within.
            may_pad = why_not_batchable is None or self._model.manifest is not None
            self._pads_inputs = may_pad and self._padding_is_harmless()
            self.batching = self._pads_inputs and why_not_batchable is None
            if not self.batching:
                log.warning(
                    "%s off: %s. Each request runs alone.",
                    "Batching is" if self._pads_inputs else "Batching and padding are",
                    why_not_batchable
                    or "padded inputs were not shown to give a single request's results",
                )
            self._compiled, self.is_prepared = self._compile(), True

    def _compile(self) -> Callable[..., Any]:
        settings = self._settings
        if self._model.manifest is not None or settings.backend == "eager":
            return self._plain
        if settings.backend == "inductor":
            fixed: dict[str, Any] = {"dynamic": False} if self._pads_inputs else {}
            dynamo.set_up_inductor(2 * len(self.sizes.shapes()), freezes=settings.freeze)
            return torch.compile(self._plain, **fixed)
        buckets = not self._pads_inputs and {
            0: self.sizes.rows,
            1: [n or 1 for n in self.sizes.lengths],
        }
        options: Any = {"freeze": settings.freeze, "device": settings.device, "buckets": buckets}
        return expecting_many_shapes(compile(self._plain, name=settings.name, **options))

    def warm_up(self) -> None:
        self.prepare()
        shapes = self.sizes.shapes()
        if not self._pads_inputs and self.sizes.lengths[0] > 1 and self._model.manifest is None:
            shapes += [(rows, 1) for rows in self.sizes.rows]  # torch traces a size of 1 apart

        def compile_one(number: int, shape: tuple[int, int]) -> None:
            size = f"batch {shape[0]}" + f", length {shape[1]}" * bool(shape[1])
            log.info("Compiling %d of %d: %s", number, len(shapes), size)
            try:
                self._call(self._compiled, self._sample(*shape))
            except Exception:
                if shape[1] in self.sizes.lengths:  # a model may refuse a single token
                    raise

        compile_one(1, shapes[0])  # alone, since weights may move in the first call
        with warmup_pool() as pool:
            each = pool.map if self._settings.backend == "xla" else map
            list(each(compile_one, itertools.count(2), shapes[1:]))

    def _call(self, function: Callable[..., Any], inputs: Tensors) -> Tensors:
        if function is not self._plain and self._settings.backend == "xla":
            for name, spec in self.inputs.items():
                for dim in (d for d, size in enumerate(spec.shape) if size in (BATCH, LENGTH)):
                    capturing.prefer_dynamic(inputs[name], dim)
        with torch.no_grad():
            return specs.by_name(function(**{**self._model.inputs, **inputs}))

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
            if name in specs.MASKS:
                inputs[name].fill_(1)
            elif example.is_floating_point():
                inputs[name] *= 1 - variant / 8
            if name == "input_ids" and self._model.tokenizer is not None and length > 1:
                ends = example[0, -1]  # some heads look for the one closing token
                inputs[name][inputs[name] == ends] = example[0, example.shape[1] // 2]
                inputs[name][:, -1] = ends
        return inputs

    def _learn_outputs(self) -> None:
        counts, lengths = self.sizes.rows, self.sizes.lengths
        rows, length = counts[0], lengths[0]
        other_length = length - 1 if length > self.sizes.least[LENGTH] else lengths[:2][-1]
        sizes = (rows, length), (counts[:2][-1], length), (rows, other_length)
        results = [self._call(self._plain, self._sample(*size)) for size in sizes]
        self.outputs = specs.of_outputs(sizes, results)

    def _padding_is_harmless(self) -> bool:
        """Compare padded requests with lone ones. No graph shows whether a model heeds its mask."""
        bucket, shortest = self.sizes.lengths[0], self.sizes.least[LENGTH]
        if self.sizes.rows[0] > 1 or 1 < bucket <= shortest:  # a bundle leaves no room to try
            return False
        count = min(3, self.sizes.rows_at(bucket)[-1])
        lengths = [max(bucket - 2 * i - 1, shortest) if bucket else 0 for i in range(count)]
        requests = [self._sample(1, length, variant) for variant, length in enumerate(lengths)]
        items = [self.accept(request) for request in requests]
        alone = [self._call(self._plain, request) for request in requests]
        splits = all(
            spec.shape[:1] == (BATCH,) and None not in spec.shape for spec in self.outputs.values()
        )
        return splits and all(map(_agree, self._run(self._plain, items), alone))

    def accept(self, inputs: Mapping[str, Tensor]) -> BatchItem:
        """Check a request's names, dtypes and shapes. Raises `RequestError`."""
        rows, length = specs.rows_and_length(inputs, self.inputs)
        bucket = self.sizes.bucket(length)
        for what, size, kind, most in (
            ("batch size", rows, BATCH, self.sizes.rows_at(bucket)[-1]),
            ("sequence length", length or 1, LENGTH, self.sizes.lengths[-1] or 1),
        ):
            least = 1 if self._pads_inputs else self.sizes.least[kind]
            if not least <= size <= most:
                raise out_of_range(what, size, least, most)
        left_out = {
            name: torch.full(spec.sized(rows, length), specs.OPTIONAL[name], dtype=spec.dtype)
            for name, spec in self.inputs.items()
            if name not in inputs
        }
        return BatchItem({**inputs, **left_out}, rows, length, bucket)

    def run(self, items: Sequence[BatchItem]) -> list[Tensors]:
        return self._run(self._compiled, items)

    def _run(self, function: Callable[..., Any], items: Sequence[BatchItem]) -> list[Tensors]:
        starts = [0, *itertools.accumulate(item.rows for item in items)]
        shape = items[0].rows, items[0].length
        if self._pads_inputs:
            shape = next(n for n in self.sizes.rows if n >= starts[-1]), items[0].bucket
        batch = {}
        for name, spec in self.inputs.items():
            filler = self._model.pad_token * (name == "input_ids")
            joined = batch[name] = torch.full(spec.sized(*shape), filler, dtype=spec.dtype)
            for item, start in zip(items, starts, strict=False):
                joined[_region(spec, item, start)] = item.inputs[name]
            if shape[0] > starts[-1]:
                joined[starts[-1] :] = joined[0]  # zeros might be invalid, and fail the batch
        outputs = self._call(function, batch)
        if not self._pads_inputs:
            return [outputs]
        return [
            {name: x[_region(self.outputs[name], item, start)] for name, x in outputs.items()}
            for item, start in zip(items, starts, strict=False)
        ]


def _region(spec: Spec, item: BatchItem, start: int) -> tuple[slice, ...]:
    cuts = {BATCH: slice(start, start + item.rows), LENGTH: slice(item.length)}
    return tuple(cuts.get(size, slice(None)) for size in spec.shape)


def _agree(padded: Tensors, alone: Tensors) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.numel():
            return a.shape == b.shape
        slack = (0.05 if b.dtype.itemsize == 2 else 1e-4) * b.is_floating_point()
        scale = float(b.double().abs().nan_to_num(0, 0, 0).max())
        return torch.allclose(a, b, slack, slack * scale, equal_nan=True)

    return all(close(padded[name], tensor) for name, tensor in alone.items())
