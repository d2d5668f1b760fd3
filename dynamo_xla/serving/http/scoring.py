"""Reranking, in the forms of Cohere and of text-embeddings-inference, and classification."""

import asyncio
import base64
import functools
import re
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator
from starlette.responses import Response
from torch import Tensor

from dynamo_xla.integrations import classifiers
from dynamo_xla.integrations.classifiers import BadItem, Classification
from dynamo_xla.serving.batch.items import Items
from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.http.embeddings import MAX_TEXTS, POOLING_FIELDS, finite
from dynamo_xla.serving.settings import RequestError

MAX_IMAGES = 64


def _document(given: Any) -> str:
    return bodies.require_text(given.get("text") if isinstance(given, dict) else given)


def _text_or_pair(given: Any) -> str | tuple[str, ...]:
    is_pair = isinstance(given, list) and len(given) == 2
    return tuple(map(bodies.require_text, given)) if is_pair else bodies.require_text(given)


def _image(given: Any) -> bytes:
    if isinstance(given, bytes):  # the request's whole body
        return given
    text = re.sub(r"\Adata:[^,]{0,100};base64,", "", bodies.require_text(given))
    if re.match(r"[A-Za-z][\w+.-]{0,30}:", text):
        raise ValueError("the server fetches no URL. Send the image's bytes, in base64")
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("it must be an image's bytes in base64, or a data URL") from None


_Text = Annotated[str, PlainValidator(bodies.require_text)]
_Document = Annotated[str, PlainValidator(_document)]
_SOME_TEXTS = Field(min_length=1, max_length=MAX_TEXTS)
_OR_JUST_ONE = BeforeValidator(lambda given: given if isinstance(given, list) else [given])


class RerankRequest(bodies.Message):
    unsupported: ClassVar = POOLING_FIELDS
    query: _Text
    documents: Annotated[list[_Document], _SOME_TEXTS]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


class TeiRerankRequest(bodies.Message):
    unsupported: ClassVar = POOLING_FIELDS
    query: _Text
    texts: Annotated[list[_Text], _SOME_TEXTS]
    raw_scores: bool = False
    return_text: bool = False
    truncate: bool = True
    truncation_direction: Literal["right", "Right"] = "right"


class ClassifyRequest(bodies.Message):
    unsupported: ClassVar = POOLING_FIELDS
    input: Annotated[
        list[Annotated[Any, PlainValidator(_text_or_pair)]], _SOME_TEXTS, _OR_JUST_ONE
    ] = Field(default_factory=list)
    images: Annotated[
        list[Annotated[bytes, PlainValidator(_image)]], Field(max_length=MAX_IMAGES), _OR_JUST_ONE
    ] = Field(default_factory=list)
    top_k: Annotated[int, Field(ge=1)] = 5


class Scoring:
    def __init__(self, task: Classification, items: Items, name: str) -> None:
        self._task, self._items, self._name = task, items, name
        self.reranks = len(task.labels) == 1 and not task.takes_images

    async def _logits(self, items: Sequence[Any], truncate: bool = True) -> tuple[Tensor, int]:
        prepare = functools.partial(self._task.prepare, truncate=truncate)
        try:
            if self._task.takes_images:
                await asyncio.to_thread(classifiers.limit_pixels, items)
            logits, tokens = await self._items.run(items, prepare, classifiers.OUTPUT)
        except BadItem as error:
            raise RequestError(str(error)) from None
        return finite(logits), tokens

    async def rerank(self, request: RerankRequest) -> Response:
        logits, tokens = await self._logits([(request.query, text) for text in request.documents])
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
            for index, score in _ranked(logits[:, 0], logits[:, 0].sigmoid())[: request.top_n]
        ]
        return self._answer({"id": f"rerank-{uuid.uuid4().hex}", "results": results}, tokens)

    async def rerank_as_tei(self, request: TeiRerankRequest) -> Response:
        pairs = [(request.query, text) for text in request.texts]
        logits = (await self._logits(pairs, request.truncate))[0][:, 0]
        results = [
            {"index": index, "score": score}
            | ({"text": request.texts[index]} if request.return_text else {})
            for index, score in _ranked(logits, logits if request.raw_scores else logits.sigmoid())
        ]
        return bodies.json_response(results)

    async def classify(self, request: ClassifyRequest) -> Response:
        given = {"input": request.input, "images": request.images}
        wanted = "images" if self._task.takes_images else "input"
        if [name for name, items in given.items() if items] != [wanted]:
            raise RequestError(f'{self._name} takes "{wanted}", and only that.', param=wanted)
        logits, tokens = await self._logits(given[wanted])
        data = []
        for position, (row, scores) in enumerate(
            zip(logits, self._task.scores(logits), strict=True)
        ):
            best = _ranked(row, scores)[: request.top_k]
            labels = [{"label": self._task.labels[index], "score": score} for index, score in best]
            data.append({"index": position, **labels[0], "labels": labels})
        return self._answer({"object": "list", "data": data}, tokens)

    def _answer(self, content: dict[str, Any], tokens: int) -> Response:
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return bodies.json_response({**content, "model": self._name, "usage": usage})


def _ranked(logits: Tensor, scores: Tensor) -> list[tuple[int, float]]:
    """Indices and scores, best first. It sorts by logits, since scores near 1 round to the same."""
    order = logits.argsort(descending=True, stable=True)
    return [*zip(order.tolist(), scores[order].tolist(), strict=True)]
