"""Making Hugging Face's `generate` run on XLA, with a static cache where that is right."""

import functools
import inspect
from typing import Any

from torch import Tensor

from dynamo_xla import api
from dynamo_xla.compat import capturing
from dynamo_xla.frontend.options import Options
from dynamo_xla.graph import events
from dynamo_xla.graph.fallback_reasons import Cause, FallbackReason
from dynamo_xla.integrations import wrapping

_SMALLEST_PROMPT = 16
_SMALLEST_CACHE = 128
#: Tracing a deep model for prompts takes about as long as decoding so many tokens. Until short
#: prompts have added up to that, they go token by token through the one graph that decodes.
_TRACE_IN_TOKENS, _SHORT_PROMPT, _DEEP = 1024, 64, 12
#: These roll the cache back, or keep a second one.
_NEED_A_GROWING_CACHE = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_BYPASSED = FallbackReason(
    Cause.BREAK,
    "generate ran wholly in eager: it did not call the model's compiled forward",
    "Call dynamo_xla.compile_generation on the model that generates, after all other wrapping.",
    None,
    "generate",
)


def compile_generation(model: Any, **options: Any) -> Any:
    """Compile a transformers model, in place, for `model.generate(...)`. Returns the model.

    Where the model supports one, the KV cache becomes a static one, updated in place,
    whose length is a power of two. `options` are those of `dynamo_xla.compile`.
    """
    inner = wrapping.under_peft(api.uncompiled(model))
    if not hasattr(inner, "generate") or not hasattr(inner, "generation_config"):
        raise TypeError(f"{type(model).__name__} is not a transformers model that can generate.")
    name, limit = options.pop("name", None), options.pop("max_different_graphs", None)
    buckets = {dim: [_SMALLEST_PROMPT] for dim in (1, 2)}
    parsed = Options.parse({"buckets": buckets, **options})
    recipe = wrapping.Wrapping(parsed, name, api.checked_limit(limit), (r".*\.max_cache_len",))
    wrapping.compile_in_place(inner, recipe)
    if inner.config.is_encoder_decoder:  # generate calls the encoder itself
        wrapping.compile_in_place(inner.get_encoder(), wrapping.Wrapping(parsed))
    inner.generate = CompiledGenerate(inner, wrapping.own_method(inner, "generate"))
    return model


def supports_static_cache(model: Any) -> bool:
    """Whether transformers declares a static cache for the model.

    ALiBi's biases would change with one.
    """
    config = model.config.get_text_config(decoder=True)
    return getattr(model, "_can_compile_fullgraph", False) and not getattr(config, "alibi", False)


class CompiledGenerate(wrapping.InPlace):
    def __init__(self, model: Any, earlier: Any) -> None:
        super().__init__(model, "generate", earlier)
        self._tokens_left = _TRACE_IN_TOKENS

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledGenerate, (self.module, self.earlier)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(self.plain).bind(*args, **kwargs).arguments
        given = {**given.pop("kwargs", {}), **given}
        if settings := _cache_settings(self.module, given):
            settings |= self._prefill_settings(given)
        forward = inspect.unwrap(self.module.forward, stop=lambda f: hasattr(f, "calls"))
        before = getattr(forward, "calls", None)
        # On a GPU, transformers would compile with Inductor.
        result = self.plain(*args, **{**kwargs, **settings, "disable_compile": True})
        if getattr(forward, "calls", None) == before:
            events.record_fallback(_BYPASSED)
        if settings and getattr(result, "past_key_values", None) is not None:
            result.past_key_values = _as_growing(result.past_key_values, self.module.config)
        return result

    def _prefill_settings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        length = _plain_prompt_length(self.module, arguments)
        if length is None:
            return {}
        self._tokens_left -= length if length <= _SHORT_PROMPT else _TRACE_IN_TOKENS
        return {"prefill_chunk_size": 1} if self._tokens_left > 0 else {}


def _plain_prompt_length(model: Any, arguments: dict[str, Any]) -> int | None:
    """None unless the model is deep, and nobody could tell that it reads a prompt in pieces."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    prompts = [tensors.pop(name) for name in ("inputs", "input_ids") if name in tensors]
    config, watchers = (
        model.config,
        ("prefill_chunk_size", "output_hidden_states", "output_attentions"),
    )
    is_plain = (
        len(prompts) == 1
        and tensors.keys() <= {"attention_mask"}
        and not any(_setting(model, arguments, name) for name in watchers)
        and config.get_text_config(decoder=True).num_hidden_layers >= _DEEP
        and _keeps_every_position(config)
        and not capturing.has_forward_hooks(model)
    )
    return prompts[0].shape[-1] if is_plain else None


def _setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    configs = arguments.get("generation_config"), model.generation_config
    values = arguments.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _as_growing(static: Any, config: Any) -> Any:
    """Copy a static cache into the kind that eager `generate` returns, which can be extended."""
    from transformers import DynamicCache

    cache = DynamicCache(config=config)
    for index, layer in enumerate(static.layers):
        length = int(layer.get_seq_length())
        cache.update(layer.keys[:, :, :length], layer.values[:, :, :length], index)
    return cache


def _keeps_every_position(config: Any) -> bool:
    from transformers import DynamicCache, DynamicLayer

    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)


def _cache_settings(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    setting = functools.partial(_setting, model, arguments)
    chosen = ("cache", "past_key_values", "max_cache_len", *_NEED_A_GROWING_CACHE)
    if any(setting(name) is not None for name in chosen) or setting("use_cache") is False:
        return {}
    if setting("cache_implementation") not in (None, "static") or not _is_plain_decoder(model):
        return {}
    # Attention weights would be as wide as the static cache, and a sliding one is not copied back.
    if setting("return_dict_in_generate") and (
        setting("output_attentions") or not _keeps_every_position(model.config)
    ):
        return {}
    prompts = (arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))
    length = next((x.shape[1] for x in prompts if isinstance(x, Tensor) and x.dim() > 1), 1)
    new = setting("max_new_tokens")
    total = length + new if new is not None else max(setting("max_length") or 0, length)
    # transformers would keep to the longest cache so far, and warm buckets would compile again.
    vars(model).pop("_previous_max_cache_length", None)
    cache_length = max(_SMALLEST_CACHE, 1 << (total - 1).bit_length())
    return {"cache_implementation": "static", "max_cache_len": cache_length}


def _is_plain_decoder(model: Any) -> bool:
    adapter = getattr(model.prepare_inputs_for_generation, "__self__", None)
    learns_prompts = getattr(
        getattr(adapter, "active_peft_config", None), "is_prompt_learning", False
    )
    return supports_static_cache(model) and not (model.config.is_encoder_decoder or learns_prompts)
