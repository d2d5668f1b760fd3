"""Making Hugging Face's `generate` run on XLA, with a static cache and few shapes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.training import compiled

_SMALLEST_PROMPT = 16
_SMALLEST_CACHE = 128
#: With any of these, `generate` or the caller could tell that the prompt was padded.
_SEES_PROMPT = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "assistant_model"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "prompt_lookup_num_tokens"),
    *("position_ids", "token_type_ids", "inputs_embeds", "output_attentions", "min_length"),
    *("output_hidden_states", "return_dict_in_generate", "guidance_scale", "custom_generate"),
)


def compile_generation(model: Any, **options: Any) -> Any:
    """Compile a transformers model, in place, for `model.generate(...)`. Returns the model.

    The key-value cache becomes a static one, updated in place, whose length is a power of two.
    Prompts are padded on the left to a power of two, and the padding is cut from the result.
    `options` are those of `dynamo_xla.compile`.
    """
    if not hasattr(model, "generate") or not hasattr(model, "generation_config"):
        raise TypeError(f"{type(model).__name__} is not a transformers model that can generate.")
    model.forward = compiled.compile(model.forward, **{"name": type(model).__name__, **options})
    compiled.expecting_many_shapes(model.forward)
    generate = type(model).generate.__get__(model)

    @functools.wraps(generate)
    def generate_on_xla(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(generate).bind(*args, **kwargs).arguments
        return _generate(model, generate, {**arguments.pop("kwargs", {}), **arguments})

    model.generate = generate_on_xla
    return model


def _bucket(size: int, smallest: int) -> int:
    return max(smallest, 1 << (size - 1).bit_length())


def _generate(model: Any, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    def setting(name: str) -> Any:
        configs = arguments.get("generation_config"), model.generation_config
        values = arguments.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    brings_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values"))
    if brings_cache or setting("use_cache") is False:
        return generate(**arguments)
    arguments |= {"cache_implementation": setting("cache_implementation") or "static"}
    arguments["disable_compile"] = True  # on a GPU, transformers would compile with Inductor
    key = "inputs" if arguments.get("inputs") is not None else "input_ids"
    prompt = arguments.get(key)
    if model.config.is_encoder_decoder or not isinstance(prompt, Tensor) or prompt.dim() != 2:
        return generate(**arguments)

    length, new = prompt.shape[1], setting("max_new_tokens")
    pad = _bucket(length, _SMALLEST_PROMPT) - length
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    limit = getattr(model.config, "max_position_embeddings", None) or float("inf")
    if new is None or not takes_positions or length + pad + new > limit:
        pad = 0
    if any(isinstance(value := setting(name), Tensor) or value for name in _SEES_PROMPT):
        pad = 0
    if new is not None and setting("max_cache_len") is None:
        arguments["max_cache_len"] = _bucket(length + pad + new, _SMALLEST_CACHE)
    if not pad:
        return generate(**arguments)

    mask = arguments.get("attention_mask")
    if mask is None:  # as transformers would infer it
        pad_id, ends = setting("pad_token_id"), torch.tensor(setting("eos_token_id") or -1)
        hides_padding = pad_id is not None and pad_id not in ends
        mask = (prompt != pad_id).long() if hides_padding else torch.ones_like(prompt)
    # Repeating the first token adds none that a repetition penalty could see.
    arguments[key] = torch.cat([prompt[:, :1].expand(-1, pad), prompt], 1)
    arguments["attention_mask"] = torch.cat([mask.new_zeros(len(mask), pad), mask], 1)
    if arguments.get("streamer") is not None:
        arguments["streamer"] = _UnpaddedStreamer(arguments["streamer"], pad)
    return generate(**arguments)[:, pad:]


class _UnpaddedStreamer:
    def __init__(self, streamer: Any, pad: int) -> None:
        self._streamer, self._pad = streamer, pad

    def put(self, tokens: Tensor) -> None:
        self._streamer.put(tokens[..., self._pad :])
        self._pad = 0  # only the first piece is the prompt

    def end(self) -> None:
        self._streamer.end()
