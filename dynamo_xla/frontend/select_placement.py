"""Choosing a graph's placement, from the options and from where its tensors are."""

import functools

from torch.fx import Graph

from dynamo_xla import devices
from dynamo_xla.frontend import sharding
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph.placement import AcrossProcesses, OnCuda, OnDevice, OnMesh, Placement
from dynamo_xla.lowering import nodes
from dynamo_xla.lowering.ops import collectives


def placement_for(graph: Graph, options: Options) -> Placement:
    if collectives.world is not None and any(map(collectives.is_collective, graph.nodes)):
        return AcrossProcesses(collectives.world.mesh, kernels=options.kernels)
    if options.mesh is not None:
        return OnMesh(
            options.mesh, functools.partial(sharding.spec_for, options), resident=options.resident
        )
    tensors = nodes.tensors_in(nodes.example(list(graph.nodes)))
    home = next((str(t.device) for t in tensors if t.device.type == "cuda"), None)
    if home is None:
        return for_cpu_tensors(options)
    if options.device is not None and not home.startswith(options.device.replace("gpu", "cuda")):
        raise ValueError(f"The tensors are on {home}, but option device is {options.device!r}.")
    return OnCuda(devices.named(home))


def for_cpu_tensors(options: Options) -> Placement:
    if options.device is None or options.device == "cpu":
        return Placement(kernels=options.kernels)
    return OnDevice(
        devices.named(options.device), resident=options.resident, kernels=options.kernels
    )
