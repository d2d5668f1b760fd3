"""`torch.compile(...).aot_compile(...)`, and graphs as bytes."""

import contextlib
import inspect
from collections.abc import Collection

import torch
import torch._functorch.config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

__all__ = ["SerializableCallable"]

#: With these, AOTAutograd would save what it has compiled itself, as only Inductor's code allows.
_OWN_SAVING = "strict_autograd_cache", "bundled_autograd_cache", "force_autograd_cache"


def is_compiling_ahead() -> bool:
    """Whether `aot_compile` is calling the backend."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "torch._dynamo.aot_compile":
        frame = frame.f_back
    return frame is not None


def without_own_saving() -> contextlib.AbstractContextManager[None]:
    config = torch._functorch.config
    return config.patch({name: False for name in _OWN_SAVING if hasattr(config, name)})


def pickled(module: GraphModule, meta_keys: Collection[str]) -> bytes:
    from torch.fx._graph_pickler import GraphPickler, Options

    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {key: value for key, value in node.meta.items() if key in meta_keys}
    return GraphPickler.dumps(GraphModule(module, graph), Options(ops_filter=None))


def unpickled(data: bytes) -> GraphModule:
    from torch.fx._graph_pickler import GraphPickler

    module = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
    assert isinstance(module, GraphModule)
    module.recompile()
    return module
