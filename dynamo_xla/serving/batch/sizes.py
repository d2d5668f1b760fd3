"""The row counts and lengths that a served model is compiled for."""

from collections.abc import Mapping

from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.batch.specs import BATCH, LENGTH, Spec
from dynamo_xla.serving.settings import RequestError, Settings

_SHORTEST, _USUAL_LIMIT = 16, 512


class ServedSizes:
    def __init__(self, model: Model, inputs: Mapping[str, Spec], settings: Settings) -> None:
        self.rows = _doubling(1, settings.max_batch)
        #: [0] if the model has no length.
        self.lengths = [0]
        #: The least that the model itself takes.
        self.least = {BATCH: 1, LENGTH: 1}
        # Past the usual limit, batches have fewer rows, so that memory stays within bounds.
        self._max_tokens = None if settings.lengths else settings.max_batch * _USUAL_LIMIT
        if any(LENGTH in spec.shape for spec in inputs.values()):
            longest = model.max_length or _USUAL_LIMIT
            if model.task is None or model.task.kind == "generate":
                longest = min(longest, _USUAL_LIMIT)
            self.lengths = list(settings.lengths or _doubling(_SHORTEST, longest))
            if model.max_length and self.lengths[-1] > model.max_length:
                raise ModelError(f"--lengths goes past the model's limit of {model.max_length}.")
        elif settings.lengths:
            raise ModelError("--lengths needs a model with an input named attention_mask or mask.")
        if model.manifest is not None:
            self._keep_to_bundle(model.manifest, inputs)

    def _keep_to_bundle(self, manifest: Mapping, inputs: Mapping[str, Spec]) -> None:
        for each in manifest["inputs"]:
            spec = inputs.get(each["name"])
            for size, exported in zip(spec.shape if spec else (), each["shape"], strict=False):
                limits = manifest["symbols"].get(exported) or {"min": exported, "max": exported}
                sizes = {BATCH: self.rows, LENGTH: self.lengths}.get(size, [])
                self.least[size] = limits["min"]
                sizes[:] = sorted({min(max(n, limits["min"]), limits["max"] or n) for n in sizes})

    def bucket(self, length: int) -> int:
        if length > self.lengths[-1]:
            raise out_of_range("sequence length", length, 1, self.lengths[-1])
        return next(n for n in self.lengths if n >= length)

    def rows_at(self, bucket: int) -> list[int]:
        fitting = [n for n in self.rows if not self._max_tokens or n * bucket <= self._max_tokens]
        return fitting or self.rows[:1]

    def shapes(self) -> list[tuple[int, int]]:
        return sorted((rows, length) for length in self.lengths for rows in self.rows_at(length))


def out_of_range(what: str, size: int, least: int, most: int) -> RequestError:
    allowed = f"from {least} to {most}, the largest bucket" if least < most else str(most)
    return RequestError(f"The {what} is {size}, but must be {allowed}.")


def _doubling(first: int, last: int) -> list[int]:
    return [first << i for i in range(last.bit_length()) if first << i < last] + [last]
