"""The arrays that hold every slot's state, on the device. Steps update them in place."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dynamo_xla.compat import pjrt
from dynamo_xla.integrations.slot_layout import POSITIONS, SlotLayout
from dynamo_xla.runtime.memory import allocator
from dynamo_xla.runtime.memory.aliases import ANY_MEMORY


class SlotStates:
    def __init__(self, layout: SlotLayout, arrays: Sequence[jax.Array], on_host: bool) -> None:
        """On the host, `arrays` may hold anything. Elsewhere they are zeros."""
        self.arrays, self._on_host = [*arrays], on_host
        self._by_position = tuple(state.kind == POSITIONS for state in layout.states)
        #: For each slot, the end of the positions that steps have written.
        self._written = [0] * layout.slots
        for array in jax.block_until_ready(self.arrays) if on_host else ():
            allocator.zero_lazily(array.unsafe_buffer_pointer(), array.nbytes)
        self.reset(0, 0, 0)  # so that no request waits for its compile

    def note_write(self, slot: int, end: int) -> None:
        self._written[slot] = max(self._written[slot], end)

    def reset(self, slot: int, origin: int, count: int) -> None:
        """Give `slot` the state of the first `count` tokens of `origin`, and zeros after them.

        A mask is not enough to hide an earlier sequence: a weight of 0 times NaN is NaN.
        """
        if self._on_host:
            for array, by_position in zip(self.arrays, self._by_position, strict=True):
                memory: Any = ANY_MEMORY.from_address(array.unsafe_buffer_pointer())
                self._reset_in(
                    np.ndarray(array.shape, array.dtype, memory), by_position, slot, origin, count
                )
        else:
            with pjrt.own_jax_settings():
                self.arrays = _reset_on_device(self.arrays, self._by_position, slot, origin, count)
        self._written[slot] = count

    def _reset_in(
        self, state: np.ndarray, by_position: bool, slot: int, origin: int, count: int
    ) -> None:
        if not by_position:
            state[slot] = state[origin] if count else 0
            return
        if origin != slot:
            state[slot, :, :count] = state[origin, :, :count]
        state[slot, :, count : self._written[slot]] = 0


@functools.partial(jax.jit, donate_argnums=0, static_argnums=1)
def _reset_on_device(
    arrays: list[jax.Array], by_position: tuple[bool, ...], slot: int, origin: int, count: int
) -> list[jax.Array]:
    def reset(state: jax.Array, has_positions: bool) -> jax.Array:
        positions = jnp.arange(state.shape[2])[:, None] if has_positions else 0
        return state.at[slot].set(jnp.where(positions < count, state[origin], 0))

    return [*map(reset, arrays, by_position)]
