"""A transformers model's generation as pure steps over the slots that many sequences share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_outputs import BaseModelOutput

from dynamo_xla.frontend.recording import attributes_restored
from dynamo_xla.integrations import slot_cache
from dynamo_xla.integrations.generation import supports_static_cache
from dynamo_xla.integrations.slot_cache import SlotCache
from dynamo_xla.integrations.slot_layout import SOURCE, Rows, SlotLayout
from dynamo_xla.lowering.ops.slots import write_to_slots

_CACHE_NAMES = "cache", "past_key_values", "cache_params"


def unsupported_reason(model: Any) -> str | None:
    """Why the model cannot be run in steps."""
    layers = transformers.DynamicCache(config=model.config).layers
    is_plain = not (model.config.is_encoder_decoder or any(map(slot_cache.is_recurrent, layers)))
    if is_plain and not supports_static_cache(model):
        return "transformers has no static cache for it"
    if not all(map(slot_cache.is_known, layers)):
        return "some of its layers keep a kind of state that a slot cannot hold"
    return None


class Decoder:
    def __init__(self, model: Any, tokens: Sequence[int], source: Tensor | None) -> None:
        """Run the model on an example, to learn its states. `source` is for an encoder."""
        self._model, self._parameters = model, inspect.signature(model.forward).parameters
        self._prefix = "decoder_" * model.config.is_encoder_decoder
        self._cache_name = next((x for x in _CACHE_NAMES if x in self._parameters), _CACHE_NAMES[1])
        #: The longest sequence, if the model says.
        self.limit = _position_limit(model.config.get_text_config(decoder=True))
        #: Whether rows may stand at different positions.
        self.takes_positions = f"{self._prefix}position_ids" in self._parameters
        cache, sources = slot_cache.empty_cache(model.config), self._sources(source)
        with torch.no_grad():
            outputs = self._forward(torch.tensor([tokens]), cache, **sources)
        #: The model's own logits after each of the example's tokens.
        self.expected: Tensor = outputs.logits[0].float()
        self.states = [*slot_cache.states_in(cache)]
        #: The shape of the encoder's output, without the batch.
        self.encoded = outputs.encoder_last_hidden_state.shape[1:] if sources else None

    def _sources(self, source: Tensor | None) -> dict[str, Tensor]:
        return {} if source is None else {self._model.main_input_name: source}

    def _forward(self, tokens: Tensor, cache: Any, **others: Any) -> Any:
        named = {f"{self._prefix}input_ids": tokens, self._cache_name: cache}
        return self._model(**named, **others, use_cache=True)

    def step(
        self, layout: SlotLayout, held: Sequence[Tensor], rows: Rows, every: bool
    ) -> list[Tensor]:
        """The new states, and the logits after each row's last token, or after `every` token."""
        own = cache = SlotCache(self._model.config, layout, held, rows)
        count, length = rows.tokens.shape
        optional = {
            f"{self._prefix}position_ids": rows.positions,
            "cache_position": rows.start + torch.arange(length),
            "logits_to_keep": 0 if every else 1,
        }
        if self.takes_positions:  # or some models would size one by the cache's length
            optional[f"{self._prefix}attention_mask"] = torch.ones(count, layout.context).long()
        if self.encoded is not None:  # the decoder reads only the shape of the encoder's output
            hidden = torch.zeros(
                count, layout.source_length, self.encoded[1], dtype=self._model.dtype
            )
            cache, optional["encoder_outputs"] = own.with_source(), BaseModelOutput(hidden)
            optional["attention_mask"] = _mask(layout.source_length, rows.source_ends)
        taken = {key: value for key, value in optional.items() if key in self._parameters}
        with (
            attributes_restored(self._model),
            _masks_by_row(rows.positions),
            _fixed_frequencies(self._model),
        ):
            logits = self._forward(rows.tokens, cache, **taken).logits
        return [*own.written(), (logits[0] if every else logits[:, -1]).float()]

    def encode(
        self, layout: SlotLayout, held: Sequence[Tensor], source: Tensor, slot: Tensor, end: Tensor
    ) -> list[Tensor]:
        """The states, with the keys and values of a source's first `end` positions in `slot`."""
        cache, given, states = (
            slot_cache.empty_cache(self._model.config),
            self._sources(source),
            [*held],
        )
        if not source.is_floating_point():
            given["attention_mask"] = _mask(source.shape[1], end)
        with attributes_restored(self._model):
            self._forward(torch.zeros(1, 1, dtype=torch.int64), cache, **given)
        for number, (first, second) in slot_cache.pairs(layout, SOURCE).items():
            layer = cache.cross_attention_cache.layers[number]
            positions = torch.arange(layer.keys.shape[2])[None]
            states[first], states[second] = write_to_slots(
                [held[first], held[second]], [layer.keys, layer.values], slot, positions, end
            )
        return states


def _mask(length: int, ends: Tensor) -> Tensor:
    return (torch.arange(length) < ends[:, None]).long()


def _position_limit(config: Any) -> int | None:
    """The longest sequence. Past its original length, LongRoPE would change the cached keys."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    limits = (getattr(config, x, None) for x in ("max_position_embeddings", "max_target_positions"))
    return next(filter(None, limits), None)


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
