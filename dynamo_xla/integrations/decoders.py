"""A transformers decoder as one pure step over a KV cache that many sequences share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import cache_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from dynamo_xla.frontend.recording import attributes_restored
from dynamo_xla.integrations.generation import supports_static_cache


class Rows(NamedTuple):
    """One step's inputs. Each row belongs to another sequence."""

    #: [row, token]
    tokens: Tensor
    positions: Tensor
    #: [row]: where the sequence's keys are, and how many there are after this step.
    slots: Tensor
    ends: Tensor
    #: The first row's first position, for a model that asks its cache instead of `positions`.
    start: Tensor


def unsupported_reason(model: Any) -> str | None:
    """Why the model cannot be run in steps."""
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not supports_static_cache(model):
        return "transformers has no static cache for it"
    kinds = {type(layer) for layer in transformers.DynamicCache(config=model.config).layers}
    if not kinds <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}:
        return "some of its layers keep a state other than keys and values"
    return None


class Decoder:
    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config.get_text_config(decoder=True)
        self._parameters = inspect.signature(model.forward).parameters
        self._layer_count = config.num_hidden_layers
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        #: The longest sequence, if the model says.
        self.limit = _position_limit(config)
        #: Whether rows may stand at different positions.
        self.takes_positions = "position_ids" in self._parameters
        seen = _Slots(self._layer_count, None, 1, _first_token())
        with torch.no_grad():
            self._forward(seen, _first_token())
        self._layers = [*seen.held]
        #: One position's keys and values for each layer that has its own, as [1, heads, 1, width].
        self.entries: list[Tensor] = [_as_stored(x) for pair in seen.held.values() for x in pair]

    def step(self, caches: Sequence[Tensor], rows: Rows) -> list[Tensor]:
        """The new caches, and the scores for the token after each row's last."""
        pairs = dict(zip(self._layers, zip(caches[::2], caches[1::2], strict=True), strict=True))
        cache = _Slots(self._layer_count, pairs, caches[0].shape[2], rows)
        with attributes_restored(self._model):
            scores = self._forward(cache, rows)
        return [*(each for pair in cache.held.values() for each in pair), scores]

    def in_eager(self, tokens: Sequence[int]) -> Tensor:
        """The model's own scores after each of these tokens."""
        with torch.no_grad():
            return self._model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    def _forward(self, cache: "_Slots", rows: Rows) -> Tensor:
        name = "cache" if "cache" in self._parameters else "past_key_values"
        optional = {
            "position_ids": rows.positions,
            "cache_position": rows.start + torch.arange(rows.tokens.shape[1]),
            "logits_to_keep": 1,
        }
        if self.takes_positions:  # or some models would size one by the cache's length
            optional["attention_mask"] = torch.ones(len(rows.tokens), cache.get_max_length()).long()
        taken = {key: value for key, value in optional.items() if key in self._parameters}
        with _masks_by_row(rows.positions), _fixed_frequencies(self._model):
            outputs = self._model(rows.tokens, use_cache=True, **{name: cache}, **taken)
        return outputs.logits[:, -1].float()


def _first_token() -> Rows:
    zero = torch.zeros(1, dtype=torch.int64)
    return Rows(zero[None], zero[None], zero, zero + 1, zero[0])


def _as_stored(entry: Tensor) -> Tensor:
    """View 16-bit floats as int16.

    To write a row of floats, XLA:CPU would widen the whole cache.
    """
    return entry.view(torch.int16) if entry.itemsize == 2 else entry


def _position_limit(config: Any) -> int | None:
    """The longest sequence. Past its original length, LongRoPE would change the cached keys."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


class _Slots(transformers.Cache):
    """A transformers cache over the shared slots.

    Without `held` tensors, it records what the model gives it.
    """

    is_compileable = True

    def __init__(self, layers: int, held: Any, length: int, rows: Rows) -> None:
        super().__init__(layers=[cache_utils.DynamicLayer() for _ in range(layers)])
        self.held: dict[int, tuple[Tensor, ...]] = held or {}
        self._length, self._rows = length, rows

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if layer_idx not in self.held:
            self.held[layer_idx] = keys, values
            return keys, values
        rows, heads = self._rows, torch.arange(keys.shape[1])
        places = rows.slots[:, None, None], heads[:, None], rows.positions[:, None]
        pairs = zip(self.held[layer_idx], (keys, values), strict=True)
        written = tuple(cache.index_put(places, _as_stored(new)) for cache, new in pairs)
        self.held[layer_idx] = written
        read = (cache.index_select(0, rows.slots) for cache in written)
        return tuple(x if x.dtype == keys.dtype else x.view(keys.dtype) for x in read)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._rows.start

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, queries: Any, layer_idx: int = 0) -> tuple[int, int]:
        return self._length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._length


@contextlib.contextmanager
def _masks_by_row(positions: Tensor) -> Iterator[None]:
    """Make transformers' masks use each row's own positions.

    They assume one position for all rows.
    """

    def by_row(make: Callable[..., Any], *, mask_function: Any, **settings: Any) -> Any:
        def allows(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask_function(batch, head, positions[batch, query], key)

        return make(mask_function=allows, **settings | {"allow_is_causal_skip": False})

    plain = {name: ALL_MASK_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "eager")}
    try:
        for name, make in plain.items():
            ALL_MASK_ATTENTION_FUNCTIONS[name] = functools.partial(by_row, make)
        yield
    finally:
        for name, make in plain.items():
            ALL_MASK_ATTENTION_FUNCTIONS[name] = make


@contextlib.contextmanager
def _fixed_frequencies(model: Any) -> Iterator[None]:
    """Turn off dynamic RoPE scaling, which reads the largest position but changes nothing within
    `limit`.
    """
    kinds = {part: getattr(part, "rope_type", None) for part in model.modules()}
    growing = {part: kind for part, kind in kinds.items() if kind in ("dynamic", "longrope")}
    try:
        for part in growing:
            part.rope_type = "default"
        yield
    finally:
        for part, kind in growing.items():
            part.rope_type = kind
