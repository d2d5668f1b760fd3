"""Sentence embeddings, pooled as a sentence-transformers model's own files say."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dynamo_xla.model import Model

log = logging.getLogger("dynamo_xla.serving")
OUTPUT = "sentence_embedding"


def _weighted_sum(tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return (tokens * weights[..., None]).sum(1), weights.sum(1, keepdim=True).clamp(min=1e-9)


def _mean(tokens: Tensor, mask: Tensor) -> Tensor:
    return torch.div(*_weighted_sum(tokens, mask))


def _mean_by_root(tokens: Tensor, mask: Tensor) -> Tensor:
    total, count = _weighted_sum(tokens, mask)
    return total / count.sqrt()


def _positions(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1)


def _last(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens[torch.arange(len(tokens)), _positions(mask).argmax(1)]


#: By name, with the key that older files use; in the order in which several are joined.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[:, 0]),
    "max": (
        "max_tokens",
        lambda tokens, mask: tokens.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    ),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", _mean_by_root),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _mean(tokens, _positions(mask))),
    "lasttoken": ("lasttoken", _last),
}


class Embedder(nn.Module):
    """The encoder's own outputs, and the sentence's embedding beside them."""

    def __init__(
        self, encoder: Any, modes: list[str], normalises: bool, prompt: str, lowers: bool
    ) -> None:
        super().__init__()
        self.encoder, self.modes, self.normalises = encoder, modes, normalises
        self.prompt, self.lowers_case = prompt, lowers

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        outputs = dict(self.encoder(**inputs))
        tokens = outputs["last_hidden_state"]
        mask = inputs["attention_mask"].to(tokens.dtype)
        pooled = torch.cat([_POOLINGS[mode][1](tokens, mask) for mode in self.modes], 1)
        return outputs | {OUTPUT: F.normalize(pooled) if self.normalises else pooled}


def with_embeddings(model: Model) -> Model:
    """The model itself, unless its files describe a text embedding model."""
    listed = _read(model, "modules.json") if model.tokenizer is not None else None
    if not listed:
        return model
    stages = {stage["type"].rpartition(".")[2]: stage["path"] for stage in listed}
    pooling = _read(model, f"{stages.get('Pooling')}/config.json") or {}
    settings = _read(model, "config_sentence_transformers.json") or {}
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    modes = _modes(pooling)
    if (
        stages.keys() - {"Transformer", "Pooling", "Normalize"}
        or not (modes and _POOLINGS.keys() >= set(modes))
        or (prompt and not pooling.get("include_prompt", True))
    ):
        log.warning("/v1/embeddings is off: the stages %s are not supported.", ", ".join(stages))
        return model
    text = _read(model, "sentence_bert_config.json") or {}
    encoder: Any = model.function
    lowers = bool(text.get("do_lower_case"))
    embedder = Embedder(encoder.base_model, modes, "Normalize" in stages, prompt, lowers).eval()
    max_length = text.get("max_seq_length") or model.max_length
    return dataclasses.replace(model, function=embedder, max_length=max_length)


def _modes(pooling: Mapping[str, Any]) -> list[str]:
    named = pooling.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(named)
    return [mode for mode, (key, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")]


def _read(model: Model, file: str) -> Any:
    from transformers.utils import cached_file

    try:
        return json.loads(Path(cached_file(model.source, file) or "").read_bytes())
    except OSError:
        return None
