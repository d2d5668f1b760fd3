"""The HTTP routes, and the limits that guard them. They answer while the model still loads."""

import asyncio
import hmac
import importlib.metadata
import json
import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.http.events import CLIENT_LEFT, EventStream
from dynamo_xla.serving.settings import RequestError, Settings, shown
from dynamo_xla.serving.telemetry import Telemetry

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
#: Each one's name is its label in the metrics.
_POSTS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/audio/transcriptions": "transcriptions",
    "/tokenize": "tokenize",
    "/detokenize": "detokenize",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/rerank": "rerank_tei",
    "/v1/classify": "classify",
    **{f"{path}/infer": "infer" for path in _MODEL_PATHS},
}
#: These routes time out only when the model stalls, however long the answer.
_OPEN_ENDED = ("chat", "completions", "transcriptions")
_NOT_READY = "The model is still loading or compiling. Wait for /v2/health/ready."


class App:
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        self._settings, self._telemetry = settings, telemetry
        #: A `Service`, once the model has loaded.
        self.service: Any = None
        self.ready = False
        self._accepted = 0
        telemetry.in_progress.set_function(lambda: self._accepted)

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._server_metadata),
            Route("/v1/models", self._models),
            Route("/v1/models/{model:path}", self._models),
            Route("/metrics", self._metrics),
        ]
        routes += [Route(path, self._guarded(n), methods=["POST"]) for path, n in _POSTS.items()]
        for path in _MODEL_PATHS:
            routes += [
                Route(path, self._model_metadata),
                Route(f"{path}/config", self._model_config),
                Route(f"{path}/ready", self._ready),
            ]
        handlers: Any = dict.fromkeys((RequestError, HTTPException, Exception), _error_response)
        middleware = [Middleware(_with_request_id)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    def _authorise(self, request: Request) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(
            token.strip().encode("latin-1"), self._settings.api_key.encode()
        )
        if scheme.lower() != "bearer" or not matches:
            raise RequestError("Send the server's key as `Authorization: Bearer KEY`.", 401)

    def _require_model(self, request: Request) -> None:
        own = self.service.name if self.service else self._settings.name
        if own and (name := request.path_params.get("name", own)) != own:
            raise RequestError(f"Unknown model {shown(name)}.", 404)
        if request.path_params.get("version", "1") != "1":
            raise RequestError("Unknown version. The model has only version 1.", 404)

    def _service_for(self, request: Request) -> Any:
        self._authorise(request)
        self._require_model(request)
        if self.service is None:
            raise RequestError(_NOT_READY, 503)
        return self.service

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _health(self, request: Request) -> Response:
        return JSONResponse(
            {"status": "ok" if self.ready else "loading"}, 200 if self.ready else 503
        )

    async def _ready(self, request: Request) -> Response:
        self._require_model(request)
        named = {"name": request.path_params["name"]} if request.path_params else {}
        # The protocol says false with a 4xx.
        return JSONResponse({**named, "ready": self.ready}, 200 if self.ready else 400)

    async def _server_metadata(self, request: Request) -> Response:
        self._authorise(request)
        version = importlib.metadata.version("dynamo-xla")
        extensions = ["binary_tensor_data", "model_configuration"]
        return JSONResponse({"name": "dynamo-xla", "version": version, "extensions": extensions})

    async def _models(self, request: Request) -> Response:
        service = self._service_for(request)
        service.require_name(name := request.path_params.get("model"))
        return JSONResponse(
            service.card() if name else {"object": "list", "data": [service.card()]}
        )

    async def _model_metadata(self, request: Request) -> Response:
        return JSONResponse(await self._service_for(request).metadata())

    async def _model_config(self, request: Request) -> Response:
        return JSONResponse(await self._service_for(request).config())

    async def _metrics(self, request: Request) -> Response:
        self._authorise(request)
        text = prometheus.generate_latest(self._telemetry.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _guarded(self, route: str) -> Callable[[Request], Awaitable[Response]]:
        """Make a route's endpoint.

        A request counts as queued from before its body is read to its answer's end.
        """
        self._telemetry.start_at_zero(route)

        def release(status: int) -> None:
            self._accepted -= 1
            if status != 200:
                self._telemetry.failures.labels(route, status).inc()

        async def endpoint(request: Request) -> Response:
            self._telemetry.requests.labels(route).inc()
            self._accepted += 1
            try:
                response = await self._admit(route, request)
            except BaseException as error:
                release(getattr(error, "status", 500))
                raise
            if isinstance(response, EventStream):
                response.on_end = release
            else:
                release(200)
            return response

        return endpoint

    async def _admit(self, route: str, request: Request) -> Response:
        service, settings, body = self._service_for(request), self._settings, None
        if not self.ready:
            raise RequestError(_NOT_READY, 503)
        if self._accepted > settings.max_queue:
            raise RequestError(f"The queue of {settings.max_queue} is full. Try again soon.", 503)
        try:
            async with asyncio.timeout(settings.timeout) as deadline:
                body = await bodies.read(request, settings.max_body)
                if route in _OPEN_ENDED:
                    deadline.reschedule(None)
                answer = service.answer(route, request.headers, body)
                return await bodies.unless_client_leaves(request.receive, answer)
        except TimeoutError:
            stage, status = ("arrive", 408) if body is None else ("finish", 504)
            message = f"The request did not {stage} in {settings.timeout:g} s."
            raise RequestError(message, status) from None
        except ClientDisconnect:
            raise RequestError("The client hung up.", CLIENT_LEFT) from None


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """Give every answer an `X-Request-Id`: the client's own, if it is a plain word."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = Headers(scope=scope).get("X-Request-Id", "")
                is_plain = re.fullmatch(r"[\w.:-]{1,200}", given, re.ASCII)
                headers = MutableHeaders(scope=message)
                headers["X-Request-Id"] = given if is_plain else uuid.uuid4().hex
            await send(message)

        await app(scope, receive, stamped)

    return wrapped


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, error.status_code)
    elif not isinstance(error, RequestError):
        error = RequestError("Internal error. The server's log has the cause.", 500)
    path = request.url.path
    content = {"error": bodies.openai_error(error) if path.startswith("/v1/") else str(error)}
    if path == "/rerank":
        content["error_type"] = "Validation" if error.status < 500 else "Backend"
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(error.status)
    return Response(json.dumps(content), error.status, headers, "application/json")
