"""Device data that launches reuse: views of host memory, and small scalars."""

import ctypes
import functools
import math
import weakref
from typing import Any

import jax
import numpy as np

from dynamo_xla.compat import pjrt
from dynamo_xla.devices import Device
from dynamo_xla.dtypes import TO_NUMPY
from dynamo_xla.executable import SCALAR_DTYPES

ALIGNMENT = 64
#: Data comes at ever new addresses, and each alias takes some kilobytes.
_MAX_ALIASES_PER_SHAPE, _ALIASES_PER_INPUT = 4096, 32
_MAX_SCALARS = 1024


class NeedsCopy(Exception):
    """XLA cannot read this memory where it is."""


class Aliases(dict[int, jax.Array]):
    """Arrays of one shape and dtype that read host memory in place, by address.

    An alias owns nothing, so it never keeps a weight alive and never goes stale. It is only
    ever looked up by the address of a live tensor.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, device: pjrt.JaxDevice) -> None:
        self._shape, self._dtype = shape, dtype
        self._nbytes = math.prod(shape) * dtype.itemsize
        self._share = pjrt.array_maker(shape, dtype, device, copy=False)
        self._copy = pjrt.array_maker(shape, dtype, device, copy=True)
        self._room = 0

    def expect_input(self, *, is_weight: bool) -> None:
        wanted = _MAX_ALIASES_PER_SHAPE if is_weight else self._room + _ALIASES_PER_INPUT
        self._room = min(wanted, _MAX_ALIASES_PER_SHAPE)

    def __missing__(self, address: int) -> jax.Array:
        if self._nbytes and (address % ALIGNMENT or not address):
            raise NeedsCopy
        if len(self) >= self._room:
            self.clear()
        alias = self[address] = self._share(self._host_view(address))
        if self._nbytes and alias.unsafe_buffer_pointer() != address:
            del self[address]  # XLA made a copy, which would miss later writes
            raise NeedsCopy
        return alias

    def copy_of(self, address: int) -> jax.Array:
        """An array in XLA's own memory."""
        return self._copy(self._host_view(address))

    def _host_view(self, address: int) -> np.ndarray:
        if not self._nbytes:
            return np.zeros(self._shape, self._dtype)
        memory: Any = ANY_MEMORY.from_address(address)
        return np.ndarray(self._shape, self._dtype, memory)


# One type for all sizes: ctypes would keep a type per length.
ANY_MEMORY = ctypes.c_char * 2**46


class DeviceData:
    def __init__(self, device: pjrt.JaxDevice) -> None:
        self._device = device
        self._aliases: weakref.WeakValueDictionary[Any, Aliases] = weakref.WeakValueDictionary()
        self._scalar_makers = {
            kind: pjrt.array_maker((), TO_NUMPY[dtype], device, copy=True)
            for kind, dtype in SCALAR_DTYPES.items()
        }
        self._remembered = functools.lru_cache(_MAX_SCALARS, typed=True)(self._remember)

    def aliases(self, shape: tuple[int, ...], dtype: np.dtype) -> Aliases:
        return self._aliases.setdefault((shape, dtype), Aliases(shape, dtype, self._device))

    def scalar(self, value: Any) -> jax.Array:
        return self._remembered(value, value == 0 and repr(value))  # 0.0 equals -0.0

    def _remember(self, value: Any, _sign: object) -> jax.Array:
        kind = type(value)
        return self._scalar_makers[kind](np.array(value, TO_NUMPY[SCALAR_DTYPES[kind]]))


@functools.cache
def data_on(device: Device) -> DeviceData:
    return DeviceData(device.in_jax)
