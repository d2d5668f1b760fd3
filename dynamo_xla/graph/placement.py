"""Where a graph runs: on the CPU, on another device, on a mesh, or across processes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor

from dynamo_xla import devices
from dynamo_xla.compiling.compiler import compile_source
from dynamo_xla.compiling.source import Source
from dynamo_xla.devices import Device
from dynamo_xla.executable import Executable
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.layout import Layout
from dynamo_xla.lowering.target import Target
from dynamo_xla.lowering.targets import target_for
from dynamo_xla.runtime import signals
from dynamo_xla.runtime.launcher import Launcher
from dynamo_xla.runtime.memory.cpu import Host
from dynamo_xla.runtime.memory.cuda import Cuda, cuda_device_of
from dynamo_xla.runtime.memory.other_device import Resident


class Placement:
    """CPU tensors on the CPU. Subclasses place a graph elsewhere."""

    #: Whether XLA splits the program over several devices.
    partitioned = False
    #: Not where shards, or other processes, count on the true shapes.
    may_pad = True
    platform = "cpu"
    #: Whether a failed data check is raised after the call that met it.
    async_errors = False
    #: Whether a call that updates tensors takes the failure code of the call before it.
    chains_failures = False

    def __init__(self, *, kernels: bool = True) -> None:
        #: Whether the CPU's hottest ops run on kernels of our own.
        self.kernels = kernels

    @property
    def device(self) -> Device:
        return devices.own_cpu()

    @property
    def target(self) -> Target:
        return target_for(self.platform, kernels=self.kernels)

    def placed(self, source: Source) -> Source:
        """Add this placement's shardings and calling convention to a source."""
        return source

    def launcher(self, source: Source) -> Launcher:
        """Compile a source that has been `placed`, and make its launcher."""
        with signals.let_through(), collecting_rarely():
            executable = compile_source(source, self.device)
        return self.launcher_for(source, executable)

    def launcher_for(self, source: Source, executable: Executable) -> Launcher:
        return Launcher(Host(self.device, executable, source.signature))


class OnDevice(Placement):
    """CPU tensors on another device. With `resident`, a whole step may leave its state there."""

    def __init__(self, device: Device, *, resident: bool = False, kernels: bool = False) -> None:
        super().__init__(kernels=kernels)
        self._device, self.platform, self._resident = device, device.platform, resident

    @property
    def device(self) -> Device:
        return self._device

    def launcher_for(self, source: Source, executable: Executable) -> Launcher:
        options = source.signature, source.shardings, self._resident
        return Launcher(Resident(self.device, executable, *options))


class OnCuda(OnDevice):
    """CUDA tensors on their own GPU."""

    async_errors = chains_failures = True

    def launcher(self, source: Source) -> Launcher:
        cuda_device_of(self.device).empty_torch_cache()  # for the autotuner, and for the scratch
        return super().launcher(source)

    def placed(self, source: Source) -> Source:
        signature = dataclasses.replace(source.signature, brings_outputs=True)
        return dataclasses.replace(source, signature=signature)

    def launcher_for(self, source: Source, executable: Executable) -> Launcher:
        return Launcher(Cuda(self.device, executable, source.signature, overlaps=True))


class OnMesh(OnDevice):
    """CPU tensors, sharded over a mesh.

    `spec_for` gives an input's spec from its name, its shape, and whether it is a weight.
    """

    partitioned, may_pad = True, False

    def __init__(
        self, mesh: Mesh, spec_for: Callable[[str, Sequence[int], bool], Any], *, resident: bool
    ) -> None:
        super().__init__(devices.of(mesh.local_devices[0]), resident=resident)
        # With automatic axes XLA propagates shardings itself, so rules need know nothing of them.
        self._mesh = Mesh(
            mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * len(mesh.shape)
        )
        self._spec_for = spec_for

    def placed(self, source: Source) -> Source:
        signature = source.signature
        specs = [
            _in_stored_order(self._spec_for(name, layout.shape, index in signature.weights), layout)
            for index, (name, layout) in enumerate(
                zip(source.input_names, signature.inputs, strict=True)
            )
        ]
        specs += [PartitionSpec()] * (len(signature.argument_types()) - len(specs))
        return dataclasses.replace(source, shardings=[NamedSharding(self._mesh, s) for s in specs])


def _in_stored_order(spec: Sequence[Any], layout: Layout) -> PartitionSpec:
    full = [*spec, *[None] * (len(layout.shape) - len(spec))]
    return PartitionSpec(*(None if dim in layout.expanded else full[dim] for dim in layout.order))


class AcrossProcesses(OnDevice):
    """Every process runs the program on its own tensors; only its collectives connect them."""

    may_pad = False

    def __init__(self, mesh: Mesh, *, kernels: bool) -> None:
        super().__init__(devices.of(mesh.local_devices[0]), kernels=kernels)
        self._mesh, self.async_errors = mesh, self.platform != "cpu"

    def placed(self, source: Source) -> Source:
        whole = NamedSharding(self._mesh, PartitionSpec())
        shardings = [whole] * len(source.signature.argument_types())
        signature = dataclasses.replace(source.signature, brings_outputs=self.platform != "cpu")
        return dataclasses.replace(
            source, signature=signature, shardings=shardings, processes=self._mesh
        )

    def launcher_for(self, source: Source, executable: Executable) -> Launcher:
        strategy = Host if self.platform == "cpu" else Cuda
        return _NamingLostRanks(strategy(self.device, executable, source.signature))


class _NamingLostRanks(Launcher):
    def __call__(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[Tensor]:
        self.last_used = 2**62  # never evicted: the other ranks would wait for the next compile
        try:
            return super().__call__(tensors, scalars, seeds)
        except jax.errors.JaxRuntimeError as error:
            notes = " ".join(getattr(error, "__notes__", ()))
            raise RuntimeError(
                "A collective failed: another rank has died, or did not reach it in time. "
                f"Restart all ranks. {notes}"
            ) from error
