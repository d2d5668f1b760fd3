"""OpenAI's `/v1/embeddings`."""

import base64
import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import PlainValidator
from starlette.responses import Response
from torch import Tensor

from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.integrations import sentences
from dynamo_xla.integrations.sentences import Embedding
from dynamo_xla.serving.batch.items import Items
from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError, Settings

MAX_TEXTS = 2048
#: What vLLM, Cohere and text-embeddings-inference take on these routes, and this server does not.
POOLING_FIELDS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("messages", "prompt_name", "instruction", "chat_template_kwargs"), ()),
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query", "rank_fields"), ()),
    **dict.fromkeys(("add_special_tokens", "use_activation", "activation", "softmax"), (True,)),
    "truncate_prompt_tokens": (-1,),
    "truncation_side": ("right",),
    "endianness": ("native", "little"),
    "priority": (0,),
}
_SEND_TEXT = (
    "Send text instead. Clients that tokenise as OpenAI does can be told not to: in LangChain's "
    "OpenAIEmbeddings, pass check_embedding_ctx_length=False."
)


class EmbeddingsRequest(bodies.Message):
    unsupported: ClassVar = {
        **{name: values for name, values in POOLING_FIELDS.items() if name != "prompt_name"},
        **{"embed_dtype": ("float32",), "normalize": ()},
    }
    input: Annotated[list[Any], PlainValidator(lambda x: bodies.texts_or_tokens(x, MAX_TEXTS))]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Embeddings:
    def __init__(self, task: Embedding, items: Items, width: int, settings: Settings) -> None:
        self._task, self._items, self._width, self._settings = task, items, width, settings
        own, special = task.prepare(["a"])[0]["input_ids"].tolist(), task.tokenizer.all_special_ids
        #: The first and the last token of every text, where the tokenizer adds them.
        self._frame = {at: own[at] for at in (0, -1) if own[at] in special}
        self._vocabulary = len(task.tokenizer)

    async def answer(self, request: EmbeddingsRequest) -> Response:
        dimensions = self._width if request.dimensions is None else request.dimensions
        if not 0 < dimensions <= self._width:
            raise RequestError(f'"dimensions" must be from 1 to {self._width}.', param="dimensions")
        name, is_text = request.prompt_name, isinstance(request.input[0], str)
        if name is not None and not (is_text and name in self._task.prompts):
            known = ", ".join(self._task.prompts) or "none"
            message = f'"prompt_name" goes with texts, and the model\'s prompts are: {known}.'
            raise RequestError(message, param="prompt_name")
        prepare: Any = (
            functools.partial(self._task.prepare, name=name) if is_text else self._from_ids
        )
        vectors, tokens = await self._items.run(request.input, prepare, sentences.OUTPUT)
        vectors = vectors[:, :dimensions]
        if dimensions < self._width and self._task.normalises:
            vectors = F.normalize(vectors)
        return await bodies.sized(vectors.nbytes, self._response, request, vectors, tokens)

    def _from_ids(self, rows: Sequence[list[int]]) -> list[dict[str, Tensor]]:
        policy = self._settings.token_ids
        if policy == "refuse":
            raise RequestError(f"This server takes no token ids. {_SEND_TEXT}", param="input")
        if policy == "check" and not all(map(self._could_be_ours, rows)):
            raise RequestError(
                f"These token ids are not from this model's tokenizer. {_SEND_TEXT} To have them "
                "embedded as they are, start the server with --token-ids trust.",
                param="input",
            )
        ids = [*map(torch.tensor, rows)]
        return [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]

    def _could_be_ours(self, row: Sequence[int]) -> bool:
        is_framed = all(row[at] == token for at, token in self._frame.items())
        return is_framed and min(row) >= 0 and max(row) < self._vocabulary

    def _response(self, request: EmbeddingsRequest, vectors: Tensor, tokens: int) -> Response:
        rows: Any = numpy_copy(finite(vectors).contiguous())
        if request.encoding_format == "base64":
            rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        name = self._settings.name
        return bodies.json_response({"object": "list", "data": data, "model": name, "usage": usage})


def finite(results: Tensor) -> Tensor:
    """Refuse results with NaN or infinity, which strict JSON cannot hold."""
    if not results.isfinite().all():
        raise RequestError("The model gave NaN or infinity. Try --dtype float32.", 500)
    return results
