"""CUDA tensors on their GPU: XLA reads, updates and fills torch's own memory, in stream order.

All that comes from the host crosses in one transfer. So XLA's pool holds nothing but scratch.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from dynamo_xla import counters
from dynamo_xla.compat import cuda
from dynamo_xla.devices import Device
from dynamo_xla.executable import SCALAR_DTYPES, Executable, Signature
from dynamo_xla.layout import Layout
from dynamo_xla.runtime.memory import card as cards
from dynamo_xla.runtime.memory.card import Place
from dynamo_xla.runtime.memory.other_device import stored_values, write_stored
from dynamo_xla.runtime.memory.strategy import Strategy, sharing_storage, with_strides

#: What XLA asks of an argument, and of a result.
_READ_ALIGNMENT, _WRITE_ALIGNMENT = 16, 256


class _Arguments(list[jax.Array]):
    """Those of one call, with the tensors behind them."""

    def __init__(self) -> None:
        self.places: list[Any] = []
        #: By position: dense copies that XLA takes in place of inputs.
        self.copies: dict[int, Tensor] = {}
        #: All that has come from the host, and where in it each input lies.
        self.staged: Tensor | None = None
        self.offsets: dict[int, int] = {}
        self.outputs: list[Tensor] = []


class Cuda(Strategy):
    checks_late = True

    def __init__(self, device: Device, executable: Executable, signature: Signature) -> None:
        super().__init__(device, executable, signature)
        self.takes_turns, self._card = True, cards.card_of(device)
        self._trust, self._updated = self._card.trust, frozenset(signature.updated)
        self._outputs = [(each, each.layout) for each in executable.description.outputs]
        count = len(signature.argument_types())
        #: The arguments that become results, in the order of those.
        self._written = [*signature.updated, *range(count, count + len(self._outputs))]
        self._is_verified = False

    def bind(
        self, tensors: Sequence[Tensor], scalars: Sequence[Any], seeds: Any
    ) -> list[jax.Array]:
        card, call = self._card, _Arguments()
        with card.current():
            from_host = self._locate(tensors, call)
            for value in [*scalars, *[seeds] * (seeds is not None)]:
                dtype = SCALAR_DTYPES.get(type(value), torch.int64)
                from_host[len(call.places)] = torch.tensor(value, dtype=dtype, device="cpu")
                call.places.append(None)
            if from_host:
                self._stage(from_host, call)
            for _, layout in self._outputs:
                output = torch.empty(layout.stored_shape, dtype=layout.dtype, device=card.in_torch)
                call.outputs.append(output)
                call.places.append((output.data_ptr(), layout.stored_shape, layout.dtype))
            call += self._views(call.places)
        return call

    def _locate(self, tensors: Sequence[Tensor], call: _Arguments) -> dict[int, Tensor]:
        """Returns the tensors that are on the host, by position."""
        from_host: dict[int, Tensor] = {}
        shared = sharing_storage(tensors, self.signature.updated) if self._updated else ()
        for index, (tensor, layout) in enumerate(zip(tensors, self.signature.inputs, strict=True)):
            alignment = _WRITE_ALIGNMENT if index in self._updated else _READ_ALIGNMENT
            if not self._card.is_home(tensor):
                from_host[index] = _dense(tensor, layout)
            elif not layout.dense or tensor.data_ptr() % alignment or index in shared:
                counters.total.bytes_copied += layout.nbytes
                tensor = call.copies[index] = _dense(tensor, layout, copy=True)
            call.places.append((tensor.data_ptr(), layout.stored_shape, layout.dtype))
        return from_host

    def _stage(self, from_host: dict[int, Tensor], call: _Arguments) -> None:
        size = 0
        for index, tensor in from_host.items():
            call.offsets[index] = size
            size += -(-tensor.nbytes // _WRITE_ALIGNMENT) * _WRITE_ALIGNMENT
        packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        for index, x in from_host.items():
            ctypes.memmove(packed.data_ptr() + call.offsets[index], x.data_ptr(), x.nbytes)
            counters.total.bytes_copied += x.nbytes
        call.staged = self._card.upload(packed)
        for index, x in from_host.items():
            address = call.staged.data_ptr() + call.offsets[index]
            call.places[index] = address, tuple(x.shape), x.dtype

    def _views(self, places: Sequence[Place]) -> list[jax.Array]:
        """One is imported afresh, which orders the whole execution behind torch's stream."""
        card = self._card
        fresh = next((at for at in reversed(range(len(places))) if 0 not in places[at][1]), None)
        if not all(self._trust):
            card.wait_for_torch()
        arrays = [card.view(place, afresh=at == fresh) for at, place in enumerate(places)]
        if not self._trust.donation:
            with jax.enable_x64(True):
                for at in self._written:
                    arrays[at] = jnp.copy(arrays[at])
        return arrays

    def wait_for(self, results: list[Any], arrays: Any) -> None:
        """The stream waits, and not the host. The outputs' tensors take their arrays' places."""
        card = self._card
        pairs = zip((arrays.places[at] for at in self._written), results, strict=False)
        written: list[tuple[Place, Any]] = [(place, x) for place, x in pairs if 0 not in place[1]]
        is_in_place = self._is_verified = self._trust.donation and (
            self._is_verified or all(x.unsafe_buffer_pointer() == place[0] for place, x in written)
        )
        with card.current():
            if not self._trust.ordering:
                jax.block_until_ready(results)
            elif (last := next((x for x in reversed(results) if x.size), None)) is not None:
                card.exported(last)
            for place, result in written:
                if is_in_place:
                    card.remember(place, result)
                else:
                    counters.total.bytes_copied += result.nbytes
                    cuda.unowned(*place, card.in_torch).copy_(card.exported(result))
            if not is_in_place:  # XLA must not reuse its results before torch has read them
                card.wait_for_torch()
        results[len(self._updated) : len(self._written)] = arrays.outputs

    def write_back(self, tensors: Sequence[Tensor], arrays: Any, results: Any) -> None:
        """Only an update of a CPU tensor makes the host wait."""
        staged = self._updated & arrays.offsets.keys()
        packed: Any = self._card.download(arrays.staged) if staged else None
        for index in staged | (self._updated & arrays.copies.keys()):
            layout, stored = self.signature.inputs[index], arrays.copies.get(index)
            if stored is None:
                stored = packed[arrays.offsets[index] :][: layout.nbytes].view(layout.dtype)
            counters.total.bytes_copied += layout.nbytes
            write_stored(tensors[index], layout, stored.view(layout.stored_shape))

    def wrap(self, results: Sequence[Any]) -> list[Tensor]:
        here = self._card.in_torch.type
        return [
            with_strides(
                x if each.device.startswith(here) else self._card.download(x), each, layout
            )
            for x, (each, layout) in zip(results, self._outputs, strict=False)
        ]

    def make_room(self) -> bool:
        self._card.give_back_torchs_cache()
        return True


def _dense(tensor: Tensor, layout: Layout, *, copy: bool = False) -> Tensor:
    stored = stored_values(tensor, layout).resolve_conj().resolve_neg()
    return stored.clone(memory_format=torch.contiguous_format) if copy else stored.contiguous()
