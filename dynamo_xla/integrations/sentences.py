"""Sentence embeddings. sentence-transformers prepares the texts, and its stages pool them."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dynamo_xla.compat.transformers import load_without_weights
from dynamo_xla.integrations import huggingface
from dynamo_xla.model import Model, ModelError

OUTPUT = "sentence_embedding"


class Embedder(nn.Module):
    """The encoder's own outputs, and the sentence's embedding beside them."""

    def __init__(self, model: Any, prompt_length: int | None) -> None:
        super().__init__()
        self.first, self.later = model[0], nn.ModuleList([*model][1:])
        self.width, self.prompt_length = model.truncate_dim, prompt_length
        way = getattr(self.first, "modality_config", {})
        self.modality = "message" if "message" in way else "text"
        self.is_plain = type(self.first) is _library().Transformer and (
            way[self.modality]["method"],
            way[self.modality]["method_output_name"],
            self.first.module_output_name,
        ) == ("forward", "last_hidden_state", "token_embeddings")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        outputs = {}
        if self.is_plain:  # its own forward would drop the encoder's other outputs
            outputs = dict(self.first.model(**features))
            features["token_embeddings"] = outputs["last_hidden_state"]
        else:
            features = self.first(features | {"modality": self.modality})
        for stage in self.later:
            features = stage(self._with_prompt(stage, features))
        return outputs | {OUTPUT: features[OUTPUT][:, : self.width]}

    def _with_prompt(self, stage: Any, features: dict[str, Any]) -> dict[str, Any]:
        if not self.prompt_length or getattr(stage, "include_prompt", True):
            return features
        if "weightedmean" in stage.pooling_mode:
            return features | {"prompt_length": self.prompt_length}
        # The same for texts that are padded on the right, and it needs no graph break.
        mask = features["attention_mask"]
        counts = torch.arange(mask.shape[1]) >= self.prompt_length
        return features | {"attention_mask": mask * counts}


class Embedding:
    kind = "embed"

    def __init__(
        self, first: Any, prompt: str | None, normalises: bool, prompts: Mapping[str, str]
    ) -> None:
        """`prompt` is the default, and `prompts` are those that a request may name."""
        self._first, self._prompt, self.prompts = first, prompt, prompts
        self.tokenizer, self.normalises = first.tokenizer, normalises

    def prepare(self, texts: Sequence[str], name: str | None = None) -> list[dict[str, Tensor]]:
        limit = self._first.max_seq_length
        short = [huggingface.clipped(text, self.tokenizer, limit) for text in texts]
        prompt = self._prompt if name is None else self.prompts[name] or None
        return huggingface.unpadded(self._first.preprocess(short, prompt=prompt))

    def save(self, folder: Path) -> dict[str, Any]:
        save_stage(self._first, folder)
        return {"prompt": self._prompt, "normalises": self.normalises, "prompts": self.prompts}

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Any) -> "Embedding":
        return cls(
            restore_stage(folder),
            settings["prompt"],
            settings["normalises"],
            settings.get("prompts", {}),
        )


def save_stage(first: Any, folder: Path) -> None:
    """Save what a model's first stage needs to preprocess texts."""
    first.config.save_pretrained(folder)
    first.processor.save_pretrained(folder)
    first.save_config(str(folder))


def restore_stage(folder: Path) -> Any:
    return load_without_weights(_library().Transformer, folder)


def _library() -> Any:
    try:
        from sentence_transformers.sentence_transformer import modules
    except ModuleNotFoundError:
        raise ModelError(
            "Embeddings need sentence-transformers. Install dynamo-xla with its `serve` extra."
        ) from None
    return modules


def saved_kind(source: str) -> str | None:
    """The sentence-transformers class that saved the model, if one did."""
    if not huggingface.find_file(source, "modules.json"):
        return None
    path = huggingface.find_file(source, "config_sentence_transformers.json")
    return (json.loads(path.read_bytes()) if path else {}).get("model_type", "SentenceTransformer")


def load(kind: str, model: Model, trust_remote_code: bool) -> Any:
    """The model as sentence-transformers loads it, with its stages and prompts."""
    _library()
    import sentence_transformers

    loaded = getattr(sentence_transformers, kind)(
        model.source,
        device="cpu",
        trust_remote_code=trust_remote_code,
        model_kwargs={"dtype": model.function.dtype},
    )
    loaded.to(model.function.dtype).eval()
    huggingface.without_cache(loaded)
    if positions := huggingface.position_limit(model.function):
        loaded[0].max_seq_length = min(loaded[0].max_seq_length, positions)
    return loaded


def as_embedder(model: Model, trust_remote_code: bool) -> Model:
    stages, loaded = _library(), load("SentenceTransformer", model, trust_remote_code)
    if getattr(model.function, "pooler", True) is None:
        loaded[0].auto_model.pooler = None
    prompt = loaded.prompts.get(loaded.default_prompt_name) or None

    def length_of(text: str | None) -> int | None:
        return loaded.preprocess(["a"], prompt=text or None).get("prompt_length")

    embedder = Embedder(loaded, length_of(prompt))
    # Pooling that leaves the prompt out is compiled for the default's length.
    pools_all = all(getattr(stage, "include_prompt", True) for stage in loaded)
    prompts = {
        k: x for k, x in loaded.prompts.items() if pools_all or length_of(x) == length_of(prompt)
    }
    task = Embedding(loaded[0], prompt, isinstance(loaded[-1], stages.Normalize), prompts)
    return dataclasses.replace(
        model, function=embedder.eval(), max_length=loaded.max_seq_length, task=task
    )
