"""One GPU as torch and XLA share it: memory, the order of work, and what can be trusted."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from dynamo_xla.compat import cuda, pjrt
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.notices import warn_once

_MAX_VIEWS = 1 << 14
_PROBE_SIZE, _PROBE_CYCLES, _PROBE_TURNS = 1 << 20, 10**8, 2000
#: An address, a shape and a dtype.
Place = tuple[int, tuple[int, ...], torch.dtype]


class Trust(NamedTuple):
    #: XLA writes a result into the donated view of torch's memory.
    donation: bool
    #: DLPack makes each side's stream wait for the other's, without the host.
    ordering: bool


class Card:
    """The methods up to `view` are all that touch CUDA."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.in_torch = torch.device("cuda", device.in_jax.local_hardware_id or 0)
        self._views: dict[Place, jax.Array] = {}

    def is_home(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.in_torch)

    def imported(self, place: Place) -> jax.Array:
        """An execution that takes this starts after all that torch's current stream has queued."""
        with jax.enable_x64(True):
            return jax.dlpack.from_dlpack(cuda.unowned(*place, self.in_torch), copy=False)

    def exported(self, result: jax.Array) -> Tensor:
        """From here on, torch's current stream waits for the execution that makes this result."""
        return torch.from_dlpack(result)

    def upload(self, host: Tensor) -> Tensor:
        return host.pin_memory().to(self.in_torch, non_blocking=True)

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

    def give_back_torchs_cache(self) -> None:
        torch.cuda.empty_cache()

    def view(self, place: Place, *, afresh: bool = False) -> jax.Array:
        """It owns nothing, and is only ever looked up by the address of a live tensor."""
        if 0 in place[1]:
            with jax.enable_x64(True):
                return jax.device_put(np.empty(place[1], TO_NUMPY[place[2]]), self.device.sharding)
        array = None if afresh else self._views.get(place)
        if array is None or array.is_deleted():
            array = self.imported(place)
            self.remember(place, array)
        return array

    def remember(self, place: Place, array: jax.Array) -> None:
        if len(self._views) >= _MAX_VIEWS:
            self._views.clear()
        self._views[place] = array

    @functools.cached_property
    def trust(self) -> Trust:
        with self.current():
            found = Trust(self._updates_in_place(), self._keeps_order())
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
        """Each side is kept busy, so the other would overtake it if it did not wait."""

        def slowly(x: jax.Array) -> jax.Array:
            return jax.lax.fori_loop(0, _PROBE_TURNS, lambda _, y: jnp.abs(y) + 1, x)

        x, place, runner = self._probe(slowly)
        with self.on_a_busy_stream():
            x.fill_(1)
            (result,) = runner.run([self.imported(place)])
            seen = self.download(self.exported(result).clone())
        return bool(seen.eq(1 + _PROBE_TURNS).all())


in_use: dict[Device, Card] = {}


def card_of(device: Device) -> Card:
    return in_use.get(device) or in_use.setdefault(device, Card(device))
