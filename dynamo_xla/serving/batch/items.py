"""A request's many texts or images: prepared off the event loop, and run a batch at a time."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dynamo_xla.serving.batch.batcher import Batcher
from dynamo_xla.serving.batch.engine import BatchItem, Engine
from dynamo_xla.serving.batch.specs import LENGTH, Tensors

#: So much is prepared at once. Between two such slices, other requests get their turn.
_SLICE_BYTES, _IMAGES_PER_SLICE = 1 << 17, 4
Prepare = Callable[[Sequence[Any]], Sequence[Tensors]]


class Items:
    def __init__(self, engine: Engine, batcher: Batcher, pad_token: int) -> None:
        self._engine, self._batcher, self._pad_token = engine, batcher, pad_token
        # A tokenizer serves one thread at a time. Requests take turns, slice by slice.
        self._preparer = ThreadPoolExecutor(1, "prepare")

    async def run(self, items: Sequence[Any], prepare: Prepare, output: str) -> tuple[Tensor, int]:
        """One row of `output` for each item, and the number of tokens.

        `prepare` gives each item's inputs, without padding or a batch dimension.
        """
        results, tokens = [], 0
        for part in _slices(items):
            chunks, count = await asyncio.wrap_future(
                self._preparer.submit(self._chunks, part, prepare)
            )
            rows: dict[int, Tensor] = {}
            for positions, work in chunks:
                answer = (await self._batcher.submit(work))[output]
                rows.update(zip(positions, answer.float(), strict=True))
            results += [rows[position] for position in range(len(part))]
            tokens += count
        return torch.stack(results), tokens

    def _chunks(
        self, items: Sequence[Any], prepare: Prepare
    ) -> tuple[list[tuple[list[int], BatchItem]], int]:
        """Requests for the batcher, each with items of similar length."""
        rows = prepare(items)
        engine, chunks = self._engine, []
        lengths = [len(row.get("input_ids", ())) for row in rows]
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        for bucket, alike in itertools.groupby(order, lambda i: engine.sizes.bucket(lengths[i])):
            room = engine.sizes.rows_at(bucket)[-1] if engine.batching else 1
            while positions := list(itertools.islice(alike, room)):
                chunks.append(
                    (positions, engine.accept(self._joined([rows[i] for i in positions])))
                )
        return chunks, sum(lengths)

    def _joined(self, rows: Sequence[Tensors]) -> Tensors:
        joined = {}
        for name, spec in self._engine.inputs.items():
            if name in rows[0]:
                parts, filler = [row[name] for row in rows], self._pad_token * (name == "input_ids")
                is_text = LENGTH in spec.shape
                whole = pad_sequence(parts, True, filler) if is_text else torch.stack(parts)
                joined[name] = whole.to(spec.dtype)
        return joined


def _cost(item: Any) -> int:
    if isinstance(item, bytes):  # an image, whose file size says little about its decoding time
        return max(len(item), _SLICE_BYTES // _IMAGES_PER_SLICE)
    return sum(map(len, item)) if isinstance(item, tuple) else len(item)


def _slices(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    start, size = 0, 0
    for index, item in enumerate(items):
        size += _cost(item)
        if size >= _SLICE_BYTES or index == len(items) - 1:
            yield items[start : index + 1]
            start, size = index + 1, 0
