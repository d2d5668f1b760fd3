"""A loaded model with its engines, and the routes that it can answer."""

import asyncio
import logging
import threading
import time
from typing import TYPE_CHECKING, Any

import torch
from starlette.datastructures import Headers
from starlette.responses import Response

from dynamo_xla.model import Model
from dynamo_xla.serving.http import bodies
from dynamo_xla.serving.settings import RequestError, Settings, shown
from dynamo_xla.serving.telemetry import Telemetry

if TYPE_CHECKING:
    from dynamo_xla.serving.http.tensor_routes import TensorRoutes

log = logging.getLogger("dynamo_xla.serving")
_GENERATING = {
    "generate": ("chat", "completions", "tokenize", "detokenize"),
    "transcribe": ("transcriptions",),
}


class Service:
    def __init__(self, model: Model, settings: Settings, telemetry: Telemetry) -> None:
        self._model, self._settings, self._telemetry = model, settings, telemetry
        self.name, self._created = settings.name, int(time.time())
        #: Each has a `work` loop for a thread of its own, and `stop`.
        self.workers: list[Any] = []
        self._threads: list[threading.Thread] = []
        self._routes: bodies.Routes = {}
        self._why_not = {
            **dict.fromkeys(
                _GENERATING["generate"], "is not a model that generates text from text"
            ),
            **dict.fromkeys(("rerank", "rerank_tei"), "is not a cross-encoder with one label"),
            "transcriptions": "is not a Whisper model",
            "embeddings": "is not a text embedding model",
            "classify": "is not a classifier of texts or images",
        }
        self._tensors: TensorRoutes | None = None
        self._compiles_on_demand, self._starting = False, threading.Lock()

    def warm_up(self) -> None:
        kind = self._model.task and self._model.task.kind
        if kind in _GENERATING and self._start_generating(kind) and not self._settings.lengths:
            self._compiles_on_demand = True  # dozens of shapes, for a route that few will use
        else:
            self._routes |= self._tensor_routes().warm_up()

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        for thread in self._threads:
            thread.join()

    def _start(self, worker: Any) -> None:
        self.workers.append(worker)
        self._threads.append(threading.Thread(target=worker.work, name="model"))
        self._threads[-1].start()

    def _tensor_routes(self) -> "TensorRoutes":
        from dynamo_xla.serving.http.tensor_routes import TensorRoutes  # it imports the op table

        with self._starting:
            if self._tensors is None:
                self._tensors = TensorRoutes(self._model, self._settings, self._telemetry)
                self._start(self._tensors.batcher)
        return self._tensors

    def _start_generating(self, kind: str) -> bool:
        # These need transformers, which other models can do without.
        from dynamo_xla.serving.generate.plan import UnsupportedModel
        from dynamo_xla.serving.generate.scheduler import Scheduler
        from dynamo_xla.serving.generate.starting import start_runner

        task, settings = self._model.task, self._settings
        try:
            if settings.backend != "xla":
                raise UnsupportedModel("that needs --backend xla")
            runner = start_runner(task.model, self._model.files, settings)
        except UnsupportedModel as error:
            log.warning("Generation is off: %s.", error)
            self._why_not |= dict.fromkeys(_GENERATING[kind], f"cannot generate here: {error}")
            return False
        torch.set_num_threads(1)  # after sampling, torch's idle threads would spin on XLA's cores
        self._start(scheduler := Scheduler(runner, settings, self._telemetry))
        if kind == "transcribe":
            from dynamo_xla.serving.http.transcriptions import Transcriptions as Routes
        else:
            from dynamo_xla.serving.http.completions import Completions as Routes  # type: ignore[assignment]
        self._routes |= Routes(task, runner, scheduler, settings).routes()
        return True

    def require_name(self, name: str | None) -> None:
        if name and name not in (self.name, self._model.source):
            message = f"Unknown model {shown(name)}. This server has {self.name!r}."
            raise RequestError(message, 404, "model", "model_not_found")

    def card(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "user"}

    async def _prepared(self) -> "TensorRoutes":
        if self._compiles_on_demand and not (self._tensors and self._tensors.engine.is_prepared):
            await asyncio.to_thread(lambda: self._tensor_routes().engine.prepare())
        if not (self._tensors and self._tensors.engine.is_prepared):
            raise RequestError("The model is still compiling. Wait for /v2/health/ready.", 503)
        return self._tensors

    async def metadata(self) -> dict[str, Any]:
        return (await self._prepared()).metadata()

    async def config(self) -> dict[str, Any]:
        return (await self._prepared()).config()

    async def answer(self, route: str, headers: Headers, body: bytes) -> Response:
        if route == "infer":
            return await (await self._prepared()).infer(headers, body)
        if route not in self._routes:
            raise RequestError(f"{self.name} {self._why_not[route]}.", 404)
        kind, handler = self._routes[route]

        def parse() -> Any:
            if route == "classify" and headers.get("Content-Type", "").startswith("image/"):
                return bodies.checked(kind, {"images": [body]})
            return bodies.checked(kind, bodies.parse_json(body))

        if kind.is_form:
            request = bodies.checked(kind, await bodies.parse_form(headers, body))
        else:
            request = await bodies.sized(len(body), parse)
        self.require_name(request.model)
        return await handler(request)
