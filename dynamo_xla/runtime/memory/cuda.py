"""CUDA tensors on their GPU: XLA reads, updates and fills torch's own memory, in stream order.

All that comes from the host crosses in one transfer. So XLA's pool holds nothing but scratch.
"""

import contextlib
import ctypes
import functools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from dynamo_xla import metrics
from dynamo_xla.compat import cuda, pjrt
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.errors import warn_once
from dynamo_xla.executable import SCALAR_DTYPES, Executable, Signature
from dynamo_xla.layout import Layout, span_of
from dynamo_xla.runtime import async_errors
from dynamo_xla.runtime.memory.other_device import stored_values, write_stored
from dynamo_xla.runtime.memory.strategy import Strategy, sharing_storage, with_strides

_MAX_VIEWS = 1 << 14
_PROBE_SIZE, _PROBE_CYCLES, _PROBE_TURNS = 1 << 20, 10**8, 2000
#: An address, a shape and a dtype.
Place = tuple[int, tuple[int, ...], torch.dtype]


class InteropSupport(NamedTuple):
    #: XLA writes a result into the donated view of torch's memory.
    donation: bool
    #: DLPack makes each side's stream wait for the other's, without the host.
    ordering: bool


class CudaDevice:
    """One GPU, as torch and XLA share it. The methods up to `view` are all that touch CUDA."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.in_torch = torch.device("cuda", device.in_jax.local_hardware_id or 0)
        self._views = OrderedDict[Place, jax.Array]()

    def is_home(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.in_torch)

    def imported(self, place: Place) -> jax.Array:
        """Import torch's memory through DLPack.

        An execution that takes it waits for torch's current stream.
        """
        with jax.enable_x64(True):
            return jax.dlpack.from_dlpack(cuda.unowned(*place, self.in_torch), copy=False)

    def exported(self, result: jax.Array) -> Tensor:
        """Export a result through DLPack.

        Torch's current stream then waits for the execution that makes it.
        """
        return torch.from_dlpack(result)

    def is_running(self, result: Any) -> bool:
        return result.devices() == {self.device.in_jax} and not result.is_ready()

    def stream(self) -> Hashable:
        return torch.cuda.current_stream(self.in_torch)

    def upload(self, host: Tensor, block: Tensor) -> None:
        block.copy_(host.pin_memory(), non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def wait_for_torch(self) -> None:
        torch.cuda.current_stream(self.in_torch).synchronize()

    def wait_for_all(self) -> None:
        torch.cuda.synchronize(self.in_torch)

    @contextlib.contextmanager
    def on_a_busy_stream(self) -> Any:
        with torch.cuda.stream(torch.cuda.Stream(self.in_torch)):
            cuda.keep_busy(_PROBE_CYCLES)
            yield

    def empty_torch_cache(self) -> None:
        torch.cuda.empty_cache()

    def view(self, place: Place, *, afresh: bool = False) -> jax.Array:
        """A cached array over torch's memory.

        It owns nothing, and is looked up only by a live tensor's address.
        """
        if 0 in place[1]:
            with jax.enable_x64(True):
                return jax.device_put(np.empty(place[1], TO_NUMPY[place[2]]), self.device.sharding)
        array = self._views.get(place)
        if afresh or array is None or array.is_deleted():
            array = self.imported(place)
        self.remember(place, array)
        return array

    def remember(self, place: Place, array: jax.Array) -> None:
        self._views[place] = array
        self._views.move_to_end(place)
        if len(self._views) > _MAX_VIEWS:
            self._views.popitem(last=False)

    @functools.cached_property
    def interop(self) -> InteropSupport:
        with self.current():
            found = InteropSupport(self._updates_in_place(), self._keeps_order())
        slower = ["updated tensors are copied"] * (not found.donation)
        slower += ["each call waits for the GPU"] * (not found.ordering)
        if slower:
            reason = "these versions of torch and JAX do not share memory and streams as expected"
            warn_once("untrusted card", f"{' and '.join(slower)} on {self.in_torch}: {reason}.")
        return found

    def _probe(self, function: Any, **options: Any) -> tuple[Tensor, Place, pjrt.Runner]:
        x = torch.zeros(_PROBE_SIZE, dtype=torch.float32, device=self.in_torch)
        kind = jax.ShapeDtypeStruct(x.shape, np.float32, sharding=self.device.sharding)
        with pjrt.own_jax_settings():
            loaded = jax.jit(function, **options).lower(kind).compile().runtime_executable()
        self.wait_for_torch()
        return x, (x.data_ptr(), tuple(x.shape), x.dtype), pjrt.Runner(loaded, [kind])

    def _updates_in_place(self) -> bool:
        x, place, runner = self._probe(lambda x: x + 1, donate_argnums=0)
        try:
            # The second time, the view is an earlier result.
            (result,) = jax.block_until_ready(runner.run(runner.run([self.imported(place)])))
        except jax.errors.JaxRuntimeError:
            return False
        return result.unsafe_buffer_pointer() == place[0] and bool(self.download(x).eq(2).all())

    def _keeps_order(self) -> bool:
        """Probe whether the two sides wait for each other, by keeping each one busy."""

        def slowly(x: jax.Array) -> jax.Array:
            return jax.lax.fori_loop(0, _PROBE_TURNS, lambda _, y: jnp.abs(y) + 1, x)

        x, place, runner = self._probe(slowly)
        with self.on_a_busy_stream():
            x.fill_(1)
            (result,) = runner.run([self.imported(place)])
            seen = self.download(self.exported(result).clone())
        return bool(seen.eq(1 + _PROBE_TURNS).all())


in_use: dict[Device, CudaDevice] = {}


def cuda_device_of(device: Device) -> CudaDevice:
    return in_use.get(device) or in_use.setdefault(device, CudaDevice(device))


#: What XLA asks of an argument, whether it is donated or not.
_ALIGNMENT = 16


class _Arguments(list[jax.Array]):
    """One call's arguments, with the tensors behind them."""

    def __init__(self) -> None:
        self.places: list[Any] = []
        #: By position: dense copies that XLA takes in place of inputs.
        self.copies: dict[int, Tensor] = {}
        #: All that has come from the host, and where in it each input lies.
        self.staged: Tensor | None = None
        self.offsets: dict[int, int] = {}
        self.outputs: list[Tensor] = []


class Cuda(Strategy):
    async_errors = True

    def __init__(
        self,
        device: Device,
        executable: Executable,
        signature: Signature,
        *,
        overlaps: bool = False,
    ) -> None:
        super().__init__(device, executable, signature)
        self.overlaps = overlaps
        self._block: tuple[Hashable, Tensor] | None = None
        self.needs_lock, self._gpu = True, cuda_device_of(device)
        self._interop, self._updated = self._gpu.interop, frozenset(signature.updated)
        self._outputs = [(each, each.layout) for each in executable.description.outputs]
        count = len(signature.argument_types())
        #: The arguments that become results, in the order of those.
        self._written = [*signature.updated, *range(count, count + len(self._outputs))]
        self._is_verified = False

    def bind(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[jax.Array]:
        gpu, call = self._gpu, _Arguments()
        with gpu.current():
            from_host = self._locate(tensors, call)
            for value in [*scalars, *[seeds] * (seeds is not None)]:
                dtype = SCALAR_DTYPES.get(type(value), torch.int64)
                from_host[len(call.places)] = torch.tensor(value, dtype=dtype, device="cpu")
                call.places.append(None)
            if self.signature.follows_failure:  # what it takes if no earlier call is running
                from_host[len(call.places)] = torch.zeros(2, dtype=torch.int64, device="cpu")
                call.places.append(None)
            if from_host:
                self._stage(from_host, call)
            for _, layout in self._outputs:
                output = torch.empty(layout.stored_shape, dtype=layout.dtype, device=gpu.in_torch)
                call.outputs.append(output)
                call.places.append((output.data_ptr(), layout.stored_shape, layout.dtype))
            earlier = async_errors.still_running(gpu.is_running) if self.overlaps else None
            last = len(call.places) - len(self._outputs) - 1
            is_chained = earlier is not None and self.signature.follows_failure
            call += self._views(call.places, last if is_chained else None)
            if earlier is not None and is_chained:
                call[last] = earlier
        return call

    def _locate(self, tensors: Sequence[Tensor], call: _Arguments) -> dict[int, Tensor]:
        """Record where each input lies on the GPU.

        Returns those that are on the host, by position.
        """
        from_host: dict[int, Tensor] = {}
        shared = _overlapping(tensors, self.signature.updated) if self._updated else ()
        for index, (tensor, layout) in enumerate(zip(tensors, self.signature.inputs, strict=True)):
            if not self._gpu.is_home(tensor):
                from_host[index] = _dense(tensor, layout)
            elif not layout.dense or tensor.data_ptr() % _ALIGNMENT or index in shared:
                metrics.total.bytes_copied += layout.nbytes
                tensor = call.copies[index] = _dense(tensor, layout, copy=True)
            call.places.append((tensor.data_ptr(), layout.stored_shape, layout.dtype))
        return from_host

    def _stage(self, from_host: dict[int, Tensor], call: _Arguments) -> None:
        size = 0
        for index, tensor in from_host.items():
            call.offsets[index] = size
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        for index, x in from_host.items():
            ctypes.memmove(packed.data_ptr() + call.offsets[index], x.data_ptr(), x.nbytes)
            metrics.total.bytes_copied += x.nbytes
        # At one address, so that XLA's CUDA graph need not be patched. A stream orders its uses.
        if self._block is None or self._block[0] != self._gpu.stream():
            self._block = self._gpu.stream(), torch.empty_like(packed, device=self._gpu.in_torch)
        call.staged = self._block[1]
        self._gpu.upload(packed, call.staged)
        for index, x in from_host.items():
            address = call.staged.data_ptr() + call.offsets[index]
            call.places[index] = address, tuple(x.shape), x.dtype

    def _views(self, places: Sequence[Place], unused: int | None) -> list[jax.Array]:
        """The arrays for these places.

        One is imported afresh, which orders the execution behind torch's stream.
        """
        gpu = self._gpu
        filled = (at for at in reversed(range(len(places))) if 0 not in places[at][1])
        fresh = next((at for at in filled if at != unused), None)
        if not all(self._interop):
            gpu.wait_for_torch()
        arrays = [gpu.view(place, afresh=at == fresh) for at, place in enumerate(places)]
        if not self._interop.donation:
            with jax.enable_x64(True):
                for at in self._written:
                    arrays[at] = jnp.copy(arrays[at])
        return arrays

    def wait_for(self, results: list[Any], arrays: Any) -> None:
        """Make torch's stream wait, and not the host.

        The outputs' tensors take their arrays' places.
        """
        gpu = self._gpu
        pairs = zip((arrays.places[at] for at in self._written), results, strict=False)
        written: list[tuple[Place, Any]] = [(place, x) for place, x in pairs if 0 not in place[1]]
        is_in_place = self._is_verified = self._interop.donation and (
            self._is_verified or all(x.unsafe_buffer_pointer() == place[0] for place, x in written)
        )
        with gpu.current():
            if not self._interop.ordering:
                jax.block_until_ready(results)
            elif (last := next((x for x in reversed(results) if x.size), None)) is not None:
                gpu.exported(last)
            for place, result in written:
                if is_in_place:
                    gpu.remember(place, result)
                else:
                    metrics.total.bytes_copied += result.nbytes
                    cuda.unowned(*place, gpu.in_torch).copy_(gpu.exported(result))
            if not is_in_place:  # XLA must not reuse its results before torch has read them
                gpu.wait_for_torch()
        results[len(self._updated) : len(self._written)] = arrays.outputs

    def write_back(self, tensors: Sequence[Tensor], arrays: Any, results: Any) -> None:
        """Copy back the updates that were not in place.

        Only that of a CPU tensor makes the host wait.
        """
        staged = self._updated & arrays.offsets.keys()
        packed: Any = self._gpu.download(arrays.staged) if staged else None
        for index in staged | (self._updated & arrays.copies.keys()):
            layout, stored = self.signature.inputs[index], arrays.copies.get(index)
            if stored is None:
                stored = packed[arrays.offsets[index] :][: layout.nbytes].view(layout.dtype)
            metrics.total.bytes_copied += layout.nbytes
            write_stored(tensors[index], layout, stored.view(layout.stored_shape))

    def wrap(self, results: Sequence[Any]) -> list[Tensor]:
        here = self._gpu.in_torch.type
        return [
            with_strides(x if each.device.startswith(here) else self._gpu.download(x), each, layout)
            for x, (each, layout) in zip(results, self._outputs, strict=False)
        ]

    def make_room(self) -> bool:
        self._gpu.empty_torch_cache()
        return True


def _overlapping(tensors: Sequence[Tensor], updated: Sequence[int]) -> set[int]:
    """The updated inputs that another input reaches into. Parts of one flat buffer are apart."""
    if not (found := sharing_storage(tensors, updated)):
        return found
    spans = sorted((*span_of(x), at) for at, x in enumerate(tensors) if x.numel())
    meeting, (reach, farthest) = set(), (0, -1)
    for start, end, at in spans:
        meeting |= {at, farthest} if start < reach else set()
        reach, farthest = max((reach, farthest), (end, at))
    return found & meeting


def _dense(tensor: Tensor, layout: Layout, *, copy: bool = False) -> Tensor:
    stored = stored_values(tensor, layout).resolve_conj().resolve_neg()
    return stored.clone(memory_format=torch.contiguous_format) if copy else stored.contiguous()
