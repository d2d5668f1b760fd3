"""A transformers cache that reads and writes the slots that many sequences share."""

from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from torch import Tensor
from transformers import cache_utils

from dynamo_xla.dtypes import name_of
from dynamo_xla.integrations.slot_layout import (
    POSITIONS,
    RECURRENT,
    SOURCE,
    Rows,
    SlotLayout,
    State,
)
from dynamo_xla.lowering.ops.slots import read_slots, write_states, write_to_slots

_ATTENTION = "keys", "values"
_RECURRENT = "conv_states", "recurrent_states"
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


def is_recurrent(layer: Any) -> bool:
    return hasattr(layer, _RECURRENT[0])


def is_known(layer: Any) -> bool:
    """Whether a slot can hold this layer's state. Older transformers kept it in other forms."""
    return type(layer).__name__ in _KNOWN_LAYERS and type(getattr(layer, _RECURRENT[0], {})) is dict


def empty_cache(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.EncoderDecoderCache(
            transformers.DynamicCache(), transformers.DynamicCache()
        )
    return transformers.DynamicCache(config=config)


def states_in(cache: Any, kind: str = POSITIONS) -> Iterator[State]:
    """The states of an ordinary cache that has seen some tokens of one sequence."""
    if isinstance(cache, transformers.EncoderDecoderCache):
        yield from states_in(cache.self_attention_cache)
        yield from states_in(cache.cross_attention_cache, SOURCE)
        return
    for number, layer in enumerate(cache.layers):
        for name in _ATTENTION:
            if (x := getattr(layer, name, None)) is not None and x.numel():
                yield State(kind, number, name, 0, (x.shape[1], x.shape[3]), name_of(x.dtype))
        for name in _RECURRENT:
            for key, x in getattr(layer, name, {}).items():
                if x is not None:
                    yield State(RECURRENT, number, name, key, (*x.shape[1:],), name_of(x.dtype))


def pairs(layout: SlotLayout, kind: str) -> dict[int, list[int]]:
    """By layer: where its keys and its values are among the states."""
    found: dict[int, list[int]] = {}
    for at, state in enumerate(layout.states):
        if state.kind == kind:
            found.setdefault(state.layer, []).append(at)
    return found


class SlotCache(transformers.Cache):
    is_compileable = True

    def __init__(self, config: Any, layout: SlotLayout, held: Sequence[Tensor], rows: Rows) -> None:
        own = transformers.DynamicCache(config=config).layers
        super().__init__(layers=[x if is_recurrent(x) else cache_utils.DynamicLayer() for x in own])
        self._layout, self._held, self._rows = layout, [*held], rows
        self._pairs = pairs(layout, POSITIONS)
        for at, state in self._recurrent():
            # A new sequence continues from zeros, which is how these layers start.
            layer = self.layers[state.layer]
            getattr(layer, state.name)[state.key] = self._read(at, rows.ends)
            getattr(layer, f"is_{state.name}_initialized")[state.key] = True
            layer.has_previous_state[state.key] = True
            if state.name == "conv_states":
                layer.conv_kernel_size[state.key] = state.shape[-1]

    def _recurrent(self) -> list[tuple[int, State]]:
        return [(at, x) for at, x in enumerate(self._layout.states) if x.kind == RECURRENT]

    def _read(self, at: int, ends: Tensor) -> Tensor:
        return read_slots(
            self._held[at], self._rows.slots, ends, self._layout.states[at].model_dtype
        )

    def with_source(self) -> Any:
        """This cache, beside one that holds the keys and values of each row's source."""
        cross = transformers.DynamicCache()
        for places in pairs(self._layout, SOURCE).values():
            cross.layers.append(layer := cache_utils.DynamicLayer())
            layer.keys, layer.values = (self._read(at, self._rows.source_ends) for at in places)
            layer.is_initialized = True
        both: Any = transformers.EncoderDecoderCache(self, cross)
        both.get_query_offset = self.get_query_offset
        return both

    def written(self) -> list[Tensor]:
        """The states after the model has run."""
        for at, state in self._recurrent():
            new = getattr(self.layers[state.layer], state.name)[state.key]
            self._held[at] = write_states(self._held[at], new, self._rows.slots, self._rows.ends)
        return self._held

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        rows, (first, second) = self._rows, self._pairs[layer_idx]
        self._held[first], self._held[second] = write_to_slots(
            [self._held[first], self._held[second]],
            [keys, values],
            rows.slots,
            rows.positions,
            rows.ends,
        )
        return self._read(first, rows.ends), self._read(second, rows.ends)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._rows.start

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, queries: Any, layer_idx: int = 0) -> tuple[int, int]:
        return self._layout.context, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._layout.context
