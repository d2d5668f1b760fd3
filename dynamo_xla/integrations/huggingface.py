"""Loading a Hugging Face model, and making example inputs for it."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.model import Model, ModelError

_SENTENCE = "A compiler turns a whole model into one program that the machine runs quickly."
_UNLIMITED = 10**6


def load(source: str, trust_remote_code: bool) -> Model:
    try:
        import transformers
    except ModuleNotFoundError:
        raise ModelError(
            f"{source!r} is no file or folder, and Hugging Face models need transformers. "
            "Check the path, or install dynamo-xla with its `hf` extra."
        ) from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        architecture = (config.architectures or ["AutoModel"])[0]
        model_class = getattr(transformers, architecture, transformers.AutoModel)
        module = model_class.from_pretrained(source, dtype=torch.float32, **trust).eval()
        takes_text = module.main_input_name == "input_ids"
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(source, **trust) if takes_text else None
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        fix = "Give a Hugging Face id, a model folder, or file.py:factory."
        if "trust_remote_code" in str(error):
            reason, fix = "it needs its own code.", "If you trust that, pass --trust-remote-code."
        raise ModelError(f"Cannot load {source!r}: {reason} {fix}") from None
    without_cache(module)
    limits = (
        getattr(config, "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    )
    max_length = min((n for n in limits if isinstance(n, int) and 0 < n < _UNLIMITED), default=None)
    name = Path(source).resolve().name if Path(source).exists() else source.rpartition("/")[2]
    return Model(name, module, _example_inputs(module, tokenizer), source, tokenizer, max_length)


def without_cache(module: torch.nn.Module) -> None:
    """Outputs are then tensors alone. Parts of a model may hold their own copy of the config."""
    for config in (getattr(part, "config", None) for part in module.modules()):
        if hasattr(config, "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]


def _example_inputs(module: Any, tokenizer: Any) -> dict[str, Tensor]:
    config, main = module.config, module.main_input_name
    generator = torch.Generator().manual_seed(0)
    if tokenizer is not None:
        accepted = inspect.signature(module.forward).parameters
        inputs = {
            k: v for k, v in tokenizer(_SENTENCE, return_tensors="pt").items() if k in accepted
        }
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        inputs = {
            main: torch.randn(1, getattr(config, "num_channels", 3), *size, generator=generator)
        }
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs = {main: torch.randn(1, config.num_mel_bins, frames, generator=generator)}
    elif main == "input_values":
        inputs = {main: torch.randn(1, 16000, generator=generator)}
    else:
        raise ModelError(
            f"No example is known for the input {main!r}. Use file.py:factory to give one."
        )
    if config.is_encoder_decoder:
        start = getattr(config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = torch.full((1, 1), start)
    return inputs
