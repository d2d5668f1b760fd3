"""The HTTP routes, and the limits that guard them."""

import asyncio
import hmac
import importlib.metadata
import json
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dynamo_xla.integrations import sentence_pooling
from dynamo_xla.model import Model
from dynamo_xla.serving import protocol
from dynamo_xla.serving.batcher import Batcher
from dynamo_xla.serving.embeddings import Embeddings
from dynamo_xla.serving.engine import Engine, Spec
from dynamo_xla.serving.settings import RequestError, Settings, shown
from dynamo_xla.serving.telemetry import Telemetry

Handler = Callable[[Request, bytes], Awaitable[Response]]
#: Larger messages are parsed and written off the event loop, so that liveness keeps answering.
_INLINE_BYTES = 1 << 17
_CLIENT_LEFT = 499


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        model = sentence_pooling.with_embeddings(model)
        self.settings, self.telemetry = settings, Telemetry()
        self.engine = Engine(model, settings)
        self.batcher = Batcher(self.engine, settings.max_wait, self.telemetry)
        self.ready = False
        self._embeddings = None
        if isinstance(model.function, sentence_pooling.Embedder):
            self._embeddings = Embeddings(model, settings.name, self.engine, self.batcher)
        self._accepted = 0
        self.telemetry.in_progress.set_function(lambda: self._accepted)

    def app(self) -> Starlette:
        routes = [
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._server_metadata),
            Route("/v1/embeddings", self._guarded("embeddings", self._embed), methods=["POST"]),
            Route("/metrics", self._metrics),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/infer", self._guarded("infer", self._infer), methods=["POST"]),
            ]
        handlers: Any = dict.fromkeys((RequestError, HTTPException, Exception), _error_response)
        return Starlette(routes=routes, exception_handlers=handlers)

    def _authorise(self, request: Request) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(
            token.strip().encode("latin-1"), self.settings.api_key.encode()
        )
        if scheme.lower() != "bearer" or not matches:
            raise RequestError("Send the server's key as `Authorization: Bearer KEY`.", 401)

    def _require_model(self, request: Request) -> None:
        name = request.path_params.get("name", self.settings.name)
        if name != self.settings.name:
            raise RequestError(f"Unknown model {shown(name)}.", 404)
        if request.path_params.get("version", "1") != "1":
            raise RequestError("Unknown version. The model has only version 1.", 404)

    def _require_ready(self) -> None:
        if not self.ready:
            raise RequestError("The model is still compiling. Wait for /v2/health/ready.", 503)

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._require_model(request)
        named = {"name": self.settings.name} if request.path_params else {}
        # The protocol says false with a 4xx.
        return JSONResponse({**named, "ready": self.ready}, 200 if self.ready else 400)

    async def _server_metadata(self, request: Request) -> Response:
        self._authorise(request)
        version = importlib.metadata.version("dynamo-xla")
        return JSONResponse(
            {"name": "dynamo-xla", "version": version, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: Request) -> Response:
        self._authorise(request)
        self._require_model(request)
        if not self.engine.outputs:
            self._require_ready()
        return JSONResponse(
            {
                "name": self.settings.name,
                "versions": ["1"],
                "platform": f"pytorch_{self.settings.backend}",
                "inputs": _described(self.engine.inputs),
                "outputs": _described(self.engine.outputs),
            }
        )

    async def _metrics(self, request: Request) -> Response:
        self._authorise(request)
        text = prometheus.generate_latest(self.telemetry.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _guarded(self, route: str, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            self.telemetry.requests.labels(route).inc()
            try:
                return await self._admit(request, handler)
            except Exception as error:
                self.telemetry.failures.labels(route, getattr(error, "status", 500)).inc()
                raise

        return endpoint

    async def _admit(self, request: Request, handler: Handler) -> Response:
        """A request holds one of the queue's slots from before its body is read to its answer."""
        self._authorise(request)
        self._require_model(request)
        self._require_ready()
        if self._accepted >= self.settings.max_queue:
            raise RequestError(
                f"The queue of {self.settings.max_queue} is full. Try again soon.", 503
            )
        self._accepted += 1
        body = None
        try:
            async with asyncio.timeout(self.settings.timeout):
                body = await self._body(request)
                return await _unless_client_leaves(request, handler(request, body))
        except TimeoutError:
            stage, status = ("arrive", 408) if body is None else ("finish", 504)
            raise RequestError(
                f"The request did not {stage} in {self.settings.timeout:g} s.", status
            ) from None
        except ClientDisconnect:
            raise RequestError("The client hung up.", _CLIENT_LEFT) from None
        finally:
            self._accepted -= 1

    async def _body(self, request: Request) -> bytes:
        limit = self.settings.max_body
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

    async def _infer(self, request: Request, body: bytes) -> Response:
        engine, header_length = self.engine, request.headers.get(protocol.HEADER_LENGTH)
        parsed = await _sized(
            len(body), protocol.parse_request, body, header_length, engine.inputs, engine.outputs
        )
        results = await self.batcher.submit(engine.accept(parsed.inputs))
        size = sum(results[name].nbytes for name in parsed.outputs)
        content, split = await _sized(
            size, protocol.build_response, self.settings.name, parsed, results
        )
        if split is None:
            return Response(content, media_type="application/json")
        return Response(
            content, 200, {protocol.HEADER_LENGTH: str(split)}, "application/octet-stream"
        )

    async def _embed(self, request: Request, body: bytes) -> Response:
        if self._embeddings is None:
            raise RequestError(f"{self.settings.name} is not a text embedding model.", 404)
        message = await _sized(len(body), protocol.parse_json, body)
        return Response(await self._embeddings.answer(message), media_type="application/json")


async def _sized(size: int, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if size <= _INLINE_BYTES else await asyncio.to_thread(function, *args)


async def _unless_client_leaves(request: Request, answer: Awaitable[Response]) -> Response:
    working, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def _described(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": protocol.DATATYPES[spec.dtype], "shape": spec.protocol_shape()}
        for name, spec in specs.items()
    ]


async def _error_response(request: Request, error: Exception) -> Response:
    message, status = "Internal error. The server's log has the cause.", 500
    if isinstance(error, RequestError):
        message, status = str(error), error.status
    elif isinstance(error, HTTPException):
        message, status = error.detail, error.status_code
    content: Any = message
    if request.url.path.startswith("/v1/"):
        kind = "invalid_request_error" if status < 500 else "server_error"
        content = {"message": message, "type": kind, "param": None, "code": None}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps({"error": content}), status, headers, "application/json")
