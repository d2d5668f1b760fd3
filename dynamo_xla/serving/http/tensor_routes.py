"""The routes that run a model's `forward` in batches: tensors, embeddings and scores."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from dynamo_xla.diagnostics import debug_log  # noqa: F401  # it listens from its import on
from dynamo_xla.integrations import sentences
from dynamo_xla.integrations.classifiers import Classification
from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.batch.batcher import Batcher
from dynamo_xla.serving.batch.engine import Engine
from dynamo_xla.serving.batch.items import Items
from dynamo_xla.serving.http import bodies, scoring, tensors
from dynamo_xla.serving.http.embeddings import Embeddings, EmbeddingsRequest
from dynamo_xla.serving.settings import Settings
from dynamo_xla.serving.telemetry import Telemetry


class TensorRoutes:
    def __init__(self, model: Model, settings: Settings, telemetry: Telemetry) -> None:
        self._model, self._settings, self.engine = model, settings, Engine(model, settings)
        self.batcher = Batcher(self.engine, settings.max_wait, telemetry)
        self._identity = {"name": settings.name, "platform": f"pytorch_{settings.backend}"}

    def warm_up(self) -> bodies.Routes:
        """Compile every size, and return the routes of the model's task."""
        self.engine.warm_up()
        for name, spec in (self.engine.inputs | self.engine.outputs).items():
            if spec.dtype not in tensors.DATATYPES:
                raise ModelError(f"{name} is {spec.dtype}, which the protocol cannot carry.")
        task, items = self._model.task, Items(self.engine, self.batcher, self._model.pad_token)
        routes: bodies.Routes = {}
        if isinstance(task, sentences.Embedding):
            width = self.engine.outputs[sentences.OUTPUT].shape[1]
            routes["embeddings"] = (
                EmbeddingsRequest,
                Embeddings(task, items, width, self._settings).answer,
            )
        elif isinstance(task, Classification):
            scorer = scoring.Scoring(task, items, self._settings.name)
            routes["classify"] = scoring.ClassifyRequest, scorer.classify
            if scorer.reranks:
                routes["rerank"] = scoring.RerankRequest, scorer.rerank
                routes["rerank_tei"] = scoring.TeiRerankRequest, scorer.rerank_as_tei
        return routes

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = map(tensors.described, (self.engine.inputs, self.engine.outputs))
        return {**self._identity, "versions": ["1"], "inputs": inputs, "outputs": outputs}

    def config(self) -> dict[str, Any]:
        return self._identity | tensors.model_config(self.engine)

    async def infer(self, headers: Headers, body: bytes) -> Response:
        header_length, engine = headers.get(tensors.HEADER_LENGTH), self.engine
        request = await bodies.sized(len(body), tensors.parse_request, body, header_length, engine)
        results = await self.batcher.submit(engine.accept(request.inputs))
        size = sum(results[name].nbytes for name in request.outputs)
        content, split = await bodies.sized(
            size, tensors.build_response, self._settings.name, request, results
        )
        if split is None:
            return Response(content, media_type="application/json")
        return Response(
            content, 200, {tensors.HEADER_LENGTH: str(split)}, "application/octet-stream"
        )
