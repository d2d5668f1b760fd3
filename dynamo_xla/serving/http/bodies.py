"""Reading a request's body within limits, and JSON in and out."""

import asyncio
import json
import re
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import orjson
import pydantic
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from dynamo_xla.serving.settings import RequestError, shown

#: Parsing holds up every other request, and a small value takes many times its bytes.
MAX_VALUES = 1 << 21
#: Larger messages are parsed and written off the event loop, so that liveness keeps answering.
_INLINE_BYTES = 1 << 17
_MAX_FIELDS = 64
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Message")
#: By a route's name: the `Message` that it takes, and what answers that.
Routes = dict[str, tuple[Any, Callable[[Any], Awaitable[Response]]]]


class Message(pydantic.BaseModel):
    """A request. Unknown fields are ignored, and null is the same as leaving a field out."""

    #: Fields that other servers obey and this one does not, with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    #: Whether it comes as a multipart form, rather than as JSON.
    is_form: ClassVar[bool] = False

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    model: str | None = None


async def read(request: Request, limit: int) -> bytes:
    too_large = RequestError(f"The body is larger than the limit of {limit} bytes.", 413)
    if int(request.headers.get("Content-Length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "deflate"):
        raise RequestError(f"Content-Encoding {shown(encoding)} is not gzip or deflate.", 415)
    try:
        inflate = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
        inflated = await asyncio.to_thread(inflate, body, limit + 1)
    except zlib.error as error:
        raise RequestError(f"The body is not valid {encoding}: {error}.") from None
    if len(inflated) > limit:
        raise too_large
    return inflated


def parse_json(
    text: bytes, max_values: int = MAX_VALUES, loads: Callable[[bytes], Any] = json.loads
) -> dict[str, Any]:
    if len(text) > max_values and _has_too_many_values(text, max_values):
        raise RequestError(f"The JSON has more than {max_values:,} values. Send fewer at a time.")
    try:
        message = loads(text)
    except RecursionError:
        raise RequestError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(message, dict):
        raise RequestError("The body must be a JSON object.")
    return message


async def parse_form(headers: Headers, body: bytes) -> dict[str, Any]:
    """A file's value is its bytes. Of a repeated field, the largest value counts."""

    async def stream() -> AsyncGenerator[bytes, None]:
        yield body

    if not headers.get("Content-Type", "").startswith("multipart/form-data"):
        raise RequestError("The body must be a form, of type multipart/form-data.")
    try:
        form = await MultiPartParser(headers, stream(), max_files=1, max_fields=_MAX_FIELDS).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form is not valid: {getattr(error, 'message', error)}") from None
    try:
        texts = sorted((name, x) for name, x in form.multi_items() if isinstance(x, str))
        return dict(texts) | {
            name: await x.read() for name, x in form.items() if not isinstance(x, str)
        }
    finally:
        await form.close()


def _has_too_many_values(text: bytes, limit: int) -> bool:
    def count(part: bytes) -> int:
        return sum(map(part.count, (b",", b"[", b"{")))

    if count(text) <= limit:
        return False
    strings = (text.count(b'"') - text.count(b'\\"')) // 2
    return strings > limit or count(_STRING.sub(b"", text, limit)) > limit


def checked(kind: type[Kind], message: dict[str, Any]) -> Kind:
    given = {name: as_integers(value) for name, value in message.items() if value is not None}
    for name, harmless in kind.unsupported.items():
        if name in given and given[name] not in harmless:
            reason = f'"{name}" is not supported with this value. Leave it out.'
            raise RequestError(reason, param=name, code="unsupported_parameter")
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place, what = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise RequestError(f'"{place[:80]}": {what}.', param=place[:80]) from None


def as_integers(value: Any, depth: int = 2) -> Any:
    """Turn 2.0 into 2, which JSON Schema counts as an integer.

    Token ids lie at most two lists deep.
    """
    if isinstance(value, list) and depth:
        return [as_integers(item, depth - 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"it must be a string, not {shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds an unpaired surrogate, which is not text") from None
    return value


def texts_or_tokens(given: Any, most: int) -> list[Any]:
    """A list of texts, or a list of lists of token ids."""

    def is_ids(value: Any) -> bool:
        is_list = isinstance(value, list) and bool(value)
        return is_list and all(type(i) is int and abs(i) < 2**63 for i in value)

    items = [given] if isinstance(given, str) or is_ids(given) else given
    is_list = isinstance(items, list) and items
    if not is_list or not (all(isinstance(item, str) for item in items) or all(map(is_ids, items))):
        raise ValueError("it must be a string, an array of strings, or arrays of token ids")
    if len(items) > most:
        raise ValueError(f"it has {len(items)} items. Send at most {most} at a time")
    return [*map(require_text, items)] if isinstance(items[0], str) else items


def dump_json(message: Any, *, finite: bool = True) -> bytes:
    if finite:
        return orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(message, default=np.ndarray.tolist).encode()  # orjson writes null for NaN


def json_response(message: Any) -> Response:
    return Response(dump_json(message), media_type="application/json")


def openai_error(error: RequestError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


async def sized(size: int, function: Callable[..., Result], *args: Any) -> Result:
    return function(*args) if size <= _INLINE_BYTES else await asyncio.to_thread(function, *args)


async def in_thread(function: Callable[..., Any], *args: Any) -> Response:
    """The JSON of a function's result, made off the event loop."""
    return await asyncio.to_thread(lambda: json_response(function(*args)))


async def unless_client_leaves(receive: Receive, answer: Awaitable[Result]) -> Result:
    working, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
