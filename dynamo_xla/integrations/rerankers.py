"""Cross-encoders that sentence-transformers has saved, with their prompts and scoring stages."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dynamo_xla.integrations import classifiers, sentences
from dynamo_xla.integrations.classifiers import Classification
from dynamo_xla.model import Model


class Scorer(nn.Module):
    """Runs a cross-encoder's stages, such as a causal model and the logit of "yes"."""

    def __init__(self, loaded: Any) -> None:
        super().__init__()
        self.first, self.later = loaded[0], nn.ModuleList([*loaded][1:])
        self.modality = "message" if "message" in self.first.modality_config else "text"
        self.is_causal = self.first.module_output_name == "causal_logits"

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features: dict[str, Any] = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        if self.is_causal:  # the score is read at the last position, so pad on the left
            length = input_ids.shape[1]
            positions = torch.arange(length) + attention_mask.sum(1, keepdim=True) - length
            places = torch.where(positions < 0, positions + length, positions)
            features = {name: x.gather(1, places) for name, x in features.items()}
            features |= {"position_ids": positions.clamp(min=0), "logits_to_keep": 1}
        features = self.first(features | {"modality": self.modality})
        for stage in self.later:
            features = stage(features)
        return {classifiers.OUTPUT: features["scores"].reshape(input_ids.shape[0], -1)}


class CrossEncoding(Classification):
    kind = "cross_encode"

    def __init__(self, first: Any, prompt: str | None, label_count: int) -> None:
        config = copy.copy(first.config)
        config.num_labels = label_count
        super().__init__(config, first.tokenizer, first.max_seq_length)
        self._first, self._prompt = first, prompt

    def _tokenized(self, texts: list[str], truncation: dict[str, Any]) -> Any:
        item = tuple(texts) if len(texts) > 1 else texts[0]
        return self._first.preprocess([item], self._prompt, processing_kwargs={"text": truncation})

    def save(self, folder: Path) -> dict[str, Any]:
        sentences.save_stage(self._first, folder)
        return {"prompt": self._prompt, "labels": len(self.labels)}

    @classmethod
    def restore(cls, folder: Path, settings: Any, weights: Any) -> "CrossEncoding":
        return cls(sentences.restore_stage(folder), settings["prompt"], settings["labels"])


def as_cross_encoder(model: Model, trust_remote_code: bool) -> Model:
    loaded = sentences.load("CrossEncoder", model, trust_remote_code)
    prompt = loaded.prompts.get(loaded.default_prompt_name) or None
    task = CrossEncoding(loaded[0], prompt, loaded.num_labels)
    function = Scorer(loaded).eval() if len(loaded) > 1 else model.function
    inputs = {name: x for name, x in model.inputs.items() if not name.startswith("decoder_")}
    limit = loaded[0].max_seq_length
    return dataclasses.replace(model, function=function, inputs=inputs, max_length=limit, task=task)
