"""Private names of transformers and sentence-transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


def logits_processors(
    model: Any, settings: Mapping[str, Any], prompt_length: int, extra: Sequence[Any]
) -> Any:
    """The processors that `model.generate(**settings)` builds, with `extra` among them."""
    import transformers

    config = model._prepare_generation_config(None)[0]
    vars(config).update(settings)
    model._prepare_special_tokens(config, device="cpu")
    given = transformers.LogitsProcessorList(extra)
    return model._get_logits_processor(config, prompt_length, None, None, given, "cpu")


def load_without_weights(stage_class: Any, folder: Path) -> Any:
    """A sentence-transformers `Transformer` stage that can only preprocess."""
    import transformers

    class WithoutWeights(stage_class):
        def _load_model(self, path: Any, task: Any, config: Any, *_: Any, **__: Any) -> Any:
            with torch.device("meta"):
                return transformers.AutoModel.from_config(config)

    return WithoutWeights.load(str(folder))


def response_template(tokenizer: Any, config: Any) -> Any:
    """How transformers parses a model's replies, or None. Its server knows some that lack one."""
    if own := getattr(tokenizer, "response_template", None):
        return own
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:
        return None
    return get_response_template(tokenizer, config)


def gguf_header(path: Path) -> tuple[dict[str, Any], list[Any], int]:
    """A file's metadata; each tensor's name, shape, type and offset; and where that table ends.

    The gguf library takes many seconds over a vocabulary. transformers' own `GgufHeader` refuses
    common types, such as Q5_0.
    """
    from transformers.integrations.gguf import reader

    blob = reader._mapped(str(path))
    metadata, count, position = reader._read_metadata(blob, str(path))
    return metadata, *reader._read_tensor_table(blob, count, position)
