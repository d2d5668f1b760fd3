"""Where a graph runs: on the CPU, on another device, on a mesh, or across processes."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dynamo_xla.compat import pjrt
from dynamo_xla.executable import Executable, Source
from dynamo_xla.layout import Layout
from dynamo_xla.runtime import executor as executors
from dynamo_xla.runtime.executor import Executor
from dynamo_xla.runtime.launcher import Launcher
from dynamo_xla.runtime.memory.resident import CopyingLauncher, DlpackLauncher

_PLUGINS = {"cuda": '"jax[cuda13]"', "rocm": '"jax[rocm7-local]"', "tpu": '"jax[tpu]"'}


class AnyLauncher(Protocol):
    executable: Executable
    last_used: int

    def __call__(self, tensors: Any, scalars: Any) -> list[Any]: ...


def find_device(name: str) -> pjrt.Device:
    """JAX's device for a name such as `cuda`, `cuda:1` or `tpu`."""
    platform, _, index = name.partition(":")
    platform = "cuda" if platform == "gpu" else platform
    # JAX would otherwise take most of the GPU's memory at start-up, and starve torch.
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = preallocates or "false"
    try:
        with executors.torch_sized_thread_pool():
            devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        plugin = _PLUGINS.get(platform)
        fix = f"Run: pip install {plugin}" if plugin else "Known platforms: cpu, cuda, rocm, tpu."
        raise RuntimeError(f"JAX has no platform {platform!r} on this machine. {fix}") from error
    finally:
        if preallocates is None:
            del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    if index and not (index.isdecimal() and int(index) < len(devices)):
        raise RuntimeError(f"There is no device {name!r}: {platform} has {len(devices)}.")
    return devices[int(index or 0)]


class Placement:
    """CPU tensors on the CPU. Subclasses place a graph elsewhere."""

    #: Whether XLA splits the program over several devices.
    partitioned = False
    #: The names and sizes of the axes that the program's collectives run over.
    manual_axes: Sequence[tuple[str, int]] = ()

    @property
    def executor(self) -> Executor:
        return executors.for_device(None)

    def lower(self, source: Source) -> jax.stages.Lowered:
        return self.executor.lower(source)

    def launcher(self, source: Source) -> AnyLauncher:
        return Launcher(self.executor, self.executor.compile(source), source.signature)


class OnDevice(Placement):
    def __init__(self, device: pjrt.Device, *, holds_tensors: bool) -> None:
        self._device = device
        self._launcher_type = DlpackLauncher if holds_tensors else CopyingLauncher

    @property
    def executor(self) -> Executor:
        return executors.for_device(self._device)

    def launcher(self, source: Source) -> AnyLauncher:
        return self._launcher_type(self.executor, self.executor.compile(source), source.signature)


class OnMesh(OnDevice):
    """`spec_for` gives an input's spec from its name, its shape, and whether it is a weight."""

    partitioned = True

    def __init__(self, mesh: Mesh, spec_for: Callable[[str, Sequence[int], bool], Any]) -> None:
        super().__init__(mesh.local_devices[0], holds_tensors=False)
        # With automatic axes XLA propagates shardings itself, so rules need know nothing of them.
        self._mesh = Mesh(
            mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.shape)
        )
        self._spec_for = spec_for

    def _shardings(self, source: Source) -> list[NamedSharding]:
        signature = source.signature
        specs = [
            _in_stored_order(self._spec_for(name, layout.shape, index in signature.weights), layout)
            for index, (name, layout) in enumerate(
                zip(source.input_names, signature.inputs, strict=True)
            )
        ]
        specs += [PartitionSpec()] * (len(signature.argument_types()) - len(specs))
        return [NamedSharding(self._mesh, spec) for spec in specs]

    def lower(self, source: Source) -> jax.stages.Lowered:
        return self.executor.lower(source, self._shardings(source))

    def launcher(self, source: Source) -> AnyLauncher:
        shardings = self._shardings(source)
        executable = self.executor.compile(source, shardings)
        return CopyingLauncher(self.executor, executable, source.signature, shardings)


def _in_stored_order(spec: Sequence[Any], layout: Layout) -> PartitionSpec:
    full = [*spec, *[None] * (len(layout.shape) - len(spec))]
    return PartitionSpec(*(None if dim in layout.expanded else full[dim] for dim in layout.order))


class AcrossProcesses(OnDevice):
    """Every process runs the program on its own tensors; only its collectives connect them."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh.local_devices[0], holds_tensors=True)
        self._mesh, self.manual_axes = mesh, list(mesh.shape.items())

    def _per_process(self, source: Source) -> tuple[Source, list[NamedSharding]]:
        # Declared replicated but never checked, so no value moves or changes shape at the edges.
        whole = PartitionSpec()
        function = jax.shard_map(
            source.function, mesh=self._mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
        shardings = [NamedSharding(self._mesh, whole)] * len(source.signature.argument_types())
        return dataclasses.replace(source, function=function), shardings

    def lower(self, source: Source) -> jax.stages.Lowered:
        return self.executor.lower(*self._per_process(source))

    def launcher(self, source: Source) -> AnyLauncher:
        executable = self.executor.compile(*self._per_process(source))
        executable = dataclasses.replace(executable, result_shardings=None)
        launcher_type: Any = Launcher if self.executor.platform == "cpu" else DlpackLauncher
        return _NamingLostRanks(launcher_type(self.executor, executable, source.signature))


class _NamingLostRanks:
    def __init__(self, launcher: AnyLauncher) -> None:
        self._launcher, self.executable, self.last_used = launcher, launcher.executable, 2**62

    def __call__(self, tensors: Any, scalars: Any) -> list[Any]:
        try:
            return self._launcher(tensors, scalars)
        except jax.errors.JaxRuntimeError as error:
            notes = " ".join(getattr(error, "__notes__", ()))
            raise RuntimeError(
                "A collective failed: another rank has died, or did not reach it in time. "
                f"Restart all ranks. {notes}"
            ) from error
