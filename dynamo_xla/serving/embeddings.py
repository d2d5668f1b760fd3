"""OpenAI's `/v1/embeddings`."""

import asyncio
import base64
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.integrations import sentence_pooling
from dynamo_xla.model import Model
from dynamo_xla.serving.batcher import Batcher
from dynamo_xla.serving.engine import Engine, Work
from dynamo_xla.serving.protocol import dump_json, field
from dynamo_xla.serving.settings import RequestError, shown

MAX_TEXTS = 2048
#: Text past this many characters per token of the model's limit is not even tokenised.
_CHARACTERS_PER_TOKEN = 256
_INLINE_CHARACTERS = 2000


class Embeddings:
    def __init__(self, model: Model, name: str, engine: Engine, batcher: Batcher) -> None:
        self._model, self._name, self._engine, self._batcher = model, name, engine, batcher
        self._embedder: Any = model.function
        self._limit = model.max_length or engine.lengths[-1]
        self._tokenizer_lock = threading.Lock()

    async def answer(self, message: Mapping[str, Any]) -> bytes:
        asked = field(message, "model", str, self._name)
        if asked not in (self._name, self._model.source):
            raise RequestError(
                f"Unknown model {shown(asked)}. This server has {self._name!r}.", 404
            )
        encoding = field(message, "encoding_format", str, "float")
        if encoding not in ("float", "base64"):
            raise RequestError(
                f'"encoding_format" must be "float" or "base64", not {shown(encoding)}.'
            )
        width = self._engine.outputs[sentence_pooling.OUTPUT].shape[1]
        dimensions = field(message, "dimensions", int, width)
        if not 0 < dimensions <= width:
            raise RequestError(f'"dimensions" must be from 1 to {width}.')
        items = _items(message.get("input"))
        if sum(map(len, items)) <= _INLINE_CHARACTERS:
            chunks, tokens = self._chunks(items)
        else:
            chunks, tokens = await asyncio.to_thread(self._chunks, items)
        vectors = torch.empty(len(items), dimensions)
        for positions, work in chunks:  # one at a time, so that a long list does not starve others
            vectors[positions] = (await self._batcher.submit(work))[sentence_pooling.OUTPUT][
                :, :dimensions
            ]
        if dimensions < width and self._embedder.normalises:
            vectors = F.normalize(vectors)
        rows: Any = numpy_copy(vectors)
        if encoding == "base64":
            rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return dump_json({"object": "list", "data": data, "model": self._name, "usage": usage})

    def _token_ids(self, items: Sequence[Any]) -> list[list[int]]:
        if not isinstance(items[0], str):
            return list(items)
        texts = [
            (self._embedder.prompt + t[: self._limit * _CHARACTERS_PER_TOKEN]).strip()
            for t in items
        ]
        texts = [text.lower() for text in texts] if self._embedder.lowers_case else texts
        with self._tokenizer_lock:
            return self._model.tokenizer(texts, truncation=True, max_length=self._limit)[
                "input_ids"
            ]

    def _chunks(self, items: Sequence[Any]) -> tuple[list[tuple[list[int], Work]], int]:
        """Requests for the batcher, each with texts of similar length; and the token count."""
        ids, engine = self._token_ids(items), self._engine
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        chunks = []
        for _, alike in itertools.groupby(
            order, lambda i: sum(n < len(ids[i]) for n in engine.lengths)
        ):
            while positions := list(itertools.islice(alike, engine.row_counts[-1])):
                chunks.append((positions, engine.accept(_padded([ids[i] for i in positions]))))
        return chunks, sum(map(len, ids))


def _padded(rows: Sequence[list[int]]) -> dict[str, Tensor]:
    gaps = [[0] * (len(rows[-1]) - len(row)) for row in rows]
    return {
        "input_ids": torch.tensor([row + gap for row, gap in zip(rows, gaps, strict=True)]),
        "attention_mask": torch.tensor(
            [[1] * len(row) + gap for row, gap in zip(rows, gaps, strict=True)]
        ),
    }


def _items(given: Any) -> list[Any]:
    """A list of texts, or a list of lists of token ids."""

    def is_ids(value: Any) -> bool:
        return (
            isinstance(value, list)
            and bool(value)
            and all(type(i) is int and abs(i) < 2**63 for i in value)
        )

    items = [given] if isinstance(given, str) or is_ids(given) else given
    is_list = isinstance(items, list) and items
    if not is_list or not (all(isinstance(item, str) for item in items) or all(map(is_ids, items))):
        raise RequestError('"input" must be a string, an array of strings, or arrays of token ids.')
    if len(items) > MAX_TEXTS:
        raise RequestError(f'"input" has {len(items)} items. Send at most {MAX_TEXTS} at a time.')
    try:
        for item in items if isinstance(items[0], str) else ():
            item.encode()
    except UnicodeEncodeError:
        raise RequestError('"input" holds an unpaired surrogate, which is not text.') from None
    return items
