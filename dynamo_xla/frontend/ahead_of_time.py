"""What `aot_compile` saves of a graph, and how that runs in a later process.

A plain inference graph is saved in ATen, so that nothing is traced again. Of any other, Dynamo's
graph is saved. That is traced at its first call, which is quicker than reading the model's code.
Executables are not saved: they come from the disk cache, or are compiled for the machine at hand.
"""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from dynamo_xla import waiting
from dynamo_xla.compat import dynamo, node_meta, saving
from dynamo_xla.frontend.aten import Origin, compile_aten, frozen_if_asked
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph.history import History
from dynamo_xla.lowering import nodes

_KEPT = node_meta.EXAMPLE, node_meta.STACK_TRACE, nodes.INPUT, nodes.RANDOM_SITE


@dataclasses.dataclass
class SavedGraph:
    name: str
    options: Options
    graph: bytes
    is_aten: bool = False


def pickled_aten(module: GraphModule) -> bytes | None:
    with contextlib.suppress(NotImplementedError):  # torch pickles no symbolic float or bool
        return saving.pickled(module, _KEPT)
    return None


class Saveable(saving.SerializableCallable):
    def __init__(self, run: Callable[..., Any], saved: SavedGraph) -> None:
        self._run, self._saved = run, saved

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Saveable") -> bytes:
        if fn._saved.options.mesh is not None:
            raise ValueError("A graph for a mesh cannot be saved. Compile it where it runs.")
        return pickle.dumps(fn._saved)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Saveable":
        saved: SavedGraph = pickle.loads(data)
        with waiting.stage("loading", saved.name):
            return cls(_runnable(saved, saving.unpickled(saved.graph)), saved)


def _runnable(saved: SavedGraph, module: GraphModule) -> Callable[..., Any]:
    options, origin = saved.options, Origin(History(saved.name), saved.name)
    if not saved.is_aten:
        given = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        return torch.compile(module.forward, backend="xla", options=given, fullgraph=True)
    run = frozen_if_asked(module, options, lambda graph: compile_aten(graph, options, origin)[0])
    return dynamo.untraced(lambda *args: run([*args]))
