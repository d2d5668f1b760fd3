"""A loaded model with its engines, and the routes that it can answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import torch
from starlette.responses import Response

from dynamo_xla.integrations import sentences
from dynamo_xla.integrations.classifiers import Classification
from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.batch.batcher import Batcher
from dynamo_xla.serving.batch.engine import Engine
from dynamo_xla.serving.batch.items import Items
from dynamo_xla.serving.http import bodies, completion_requests, scoring, tensors
from dynamo_xla.serving.http.embeddings import Embeddings, EmbeddingsRequest
from dynamo_xla.serving.settings import RequestError, Settings, shown
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")
_GENERATING = ("chat", "completions")


class Service:
    def __init__(self, model: Model, settings: Settings, telemetry: Telemetry) -> None:
        self._model, self._settings, self._telemetry = model, settings, telemetry
        self.name, self._created = settings.name, int(time.time())
        self._engine = Engine(model, settings)
        self._batcher = Batcher(self._engine, settings.max_wait, telemetry)
        #: Each has a `work` loop for a thread of its own, and `stop`.
        self.workers: list[Any] = [self._batcher]
        self._routes: dict[str, tuple[Any, Callable[[Any], Awaitable[Response]]]] = {}
        self._why_not = {
            **dict.fromkeys(_GENERATING, "is not a decoder that generates text"),
            **dict.fromkeys(("rerank", "rerank_tei"), "is not a cross-encoder with one label"),
            "embeddings": "is not a text embedding model",
            "classify": "is not a classifier of texts or images",
        }
        self._compiles_on_demand = False

    def warm_up(self) -> None:
        kind = self._model.task and self._model.task.kind
        if kind == "generate" and self._start_generating() and not self._settings.lengths:
            self._compiles_on_demand = True  # dozens of shapes, for a route that few will use
            return
        self._engine.warm_up()
        for name, spec in (self._engine.inputs | self._engine.outputs).items():
            if spec.dtype not in tensors.DATATYPES:
                raise ModelError(f"{name} is {spec.dtype}, which the protocol cannot carry.")
        task, items = self._model.task, Items(self._engine, self._batcher, self._model.pad_token)
        if kind == "embed":
            width = self._engine.outputs[sentences.OUTPUT].shape[1]
            embeddings = Embeddings(task, items, width, self._settings)
            self._routes["embeddings"] = EmbeddingsRequest, embeddings.answer
        elif isinstance(task, Classification):
            scorer = scoring.Scoring(task, items, self.name)
            self._routes["classify"] = scoring.ClassifyRequest, scorer.classify
            if scorer.reranks:
                self._routes["rerank"] = scoring.RerankRequest, scorer.rerank
                self._routes["rerank_tei"] = scoring.TeiRerankRequest, scorer.rerank_as_tei

    def _start_generating(self) -> bool:
        # These need transformers, which other models can do without.
        from dynamo_xla.serving.generate.model_runner import ModelRunner, UnsupportedModel
        from dynamo_xla.serving.generate.scheduler import Scheduler
        from dynamo_xla.serving.http.completions import Completions

        task = self._model.task
        try:
            if self._settings.backend != "xla":
                raise UnsupportedModel("that needs --backend xla")
            runner = ModelRunner(task.model, self._settings)
            runner.warm_up()
        except UnsupportedModel as error:
            log.warning("Generation is off: %s.", error)
            self._why_not |= dict.fromkeys(_GENERATING, f"cannot generate here: {error}")
            return False
        torch.set_num_threads(1)  # after sampling, torch's idle threads would spin on XLA's cores
        self.workers.append(Scheduler(runner, self._settings.share_prefixes, self._telemetry))
        completions = Completions(task, runner, self.workers[-1], self._settings)
        self._routes["chat"] = completion_requests.ChatRequest, completions.chat
        self._routes["completions"] = completion_requests.CompletionRequest, completions.complete
        return True

    def require_name(self, name: str | None) -> None:
        if name and name not in (self.name, self._model.source):
            message = f"Unknown model {shown(name)}. This server has {self.name!r}."
            raise RequestError(message, 404, "model", "model_not_found")

    def card(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "user"}

    async def _prepared(self) -> Engine:
        if self._compiles_on_demand and not self._engine.is_prepared:
            await asyncio.to_thread(self._engine.prepare)
        if not self._engine.is_prepared:
            raise RequestError("The model is still compiling. Wait for /v2/health/ready.", 503)
        return self._engine

    async def metadata(self) -> dict[str, Any]:
        engine = await self._prepared()
        inputs, outputs = map(tensors.described, (engine.inputs, engine.outputs))
        return {**self._identity(), "versions": ["1"], "inputs": inputs, "outputs": outputs}

    async def config(self) -> dict[str, Any]:
        return self._identity() | tensors.model_config(await self._prepared())

    def _identity(self) -> dict[str, Any]:
        return {"name": self.name, "platform": f"pytorch_{self._settings.backend}"}

    async def answer(self, route: str, headers: Mapping[str, str], body: bytes) -> Response:
        if route == "infer":
            return await self._infer(headers.get(tensors.HEADER_LENGTH), body)
        if route not in self._routes:
            raise RequestError(f"{self.name} {self._why_not[route]}.", 404)
        kind, handler = self._routes[route]

        def parse() -> Any:
            if route == "classify" and headers.get("Content-Type", "").startswith("image/"):
                return bodies.checked(kind, {"images": [body]})
            return bodies.checked(kind, bodies.parse_json(body))

        request = await bodies.sized(len(body), parse)
        self.require_name(request.model)
        return await handler(request)

    async def _infer(self, header_length: str | None, body: bytes) -> Response:
        engine = await self._prepared()
        request = await bodies.sized(len(body), tensors.parse_request, body, header_length, engine)
        results = await self._batcher.submit(engine.accept(request.inputs))
        size = sum(results[name].nbytes for name in request.outputs)
        content, split = await bodies.sized(
            size, tensors.build_response, self.name, request, results
        )
        if split is None:
            return Response(content, media_type="application/json")
        headers = {tensors.HEADER_LENGTH: str(split)}
        return Response(content, 200, headers, "application/octet-stream")
