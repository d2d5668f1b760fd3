"""Loading a Hugging Face model, and making example inputs for it."""

import contextlib
import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dynamo_xla.model import Model, ModelError

_SENTENCE = "A compiler turns a whole model into one program that the machine runs quickly."
_EXAMPLE_TOKENS, _UNLIMITED = 24, 10**6
_CHARACTERS_PER_TOKEN = 256
ADAPTER_CONFIG = "adapter_config.json"


def load(source: str, trust_remote_code: bool, dtype: Any = torch.float32) -> Model:
    transformers = library(source)
    trust = {"trust_remote_code": trust_remote_code}
    with explained(source):
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        module, report = _model_class(config, trust_remote_code).from_pretrained(
            source, dtype=dtype, output_loading_info=True, **trust
        )
        takes_text = module.main_input_name == "input_ids"
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(source, **trust) if takes_text else None
        )
    _require_all_weights(source, module.eval(), sorted(report["missing_keys"]))
    files = [] if trust_remote_code else files_of(source, "config.json")
    return described(module, tokenizer, name_of(source), source, files)


def load_adapter(source: str, trust_remote_code: bool, dtype: Any) -> Model:
    """A peft adapter's base model, with the adapter merged into its weights."""
    transformers = library(source)
    try:
        import peft
    except ModuleNotFoundError:
        raise ModelError(
            f"{source} is an adapter, which needs peft. Run: pip install peft"
        ) from None
    with explained(source):
        config = peft.PeftConfig.from_pretrained(source)
        if config.is_prompt_learning or not config.base_model_name_or_path:
            raise ModelError(
                f"{source} must name its base model, and be of a kind that merges, as LoRA does."
            )
        base = load(config.base_model_name_or_path, trust_remote_code, dtype)
        with warnings.catch_warnings():  # peft would go on with random weights
            warnings.filterwarnings("error", "Found missing adapter keys")
            module = peft.PeftModel.from_pretrained(base.function, source).merge_and_unload()
        tokenizer = base.tokenizer
        if find_file(source, "tokenizer_config.json"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=trust_remote_code
            )
    files = base.files and [*base.files, *files_of(source, ADAPTER_CONFIG)]
    return described(module.eval(), tokenizer, name_of(source), base.source, files)


def name_of(source: str) -> str:
    return Path(source).resolve().name if Path(source).exists() else source.rpartition("/")[2]


def files_of(source: str, known: str) -> list[Path]:
    """The files beside a known one of the model's."""
    found = find_file(source, known)
    return sorted(filter(Path.is_file, found.parent.iterdir())) if found else []


def described(
    module: Any, tokenizer: Any, name: str, source: str | None, files: Sequence[Path]
) -> Model:
    without_cache(module)
    limits = (
        position_limit(module),
        getattr(tokenizer, "model_max_length", None),
    )
    max_length = min((n for n in limits if isinstance(n, int) and 0 < n < _UNLIMITED), default=None)
    inputs = _example_inputs(module, tokenizer, max_length)
    pad_token = max(getattr(module.config, "pad_token_id", None) or 0, 0)
    return Model(name, module, inputs, source, tokenizer, max_length, pad_token, files=files)


def library(source: str) -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise ModelError(
            f"To load {source!r} as a Hugging Face model, transformers is needed. "
            "Check the path, or install dynamo-xla with its `hf` extra."
        ) from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def explained(source: str) -> Iterator[None]:
    """Turns what a library raises over a model's files into one line."""
    _require_json(source, "*config*.json", "modules.json", "*/config.json")  # some would be skipped
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # a wrong value in a file can raise anything
        _require_json(source, "*.json", "*/*.json")
        reason = " ".join(str(error).strip().splitlines()[:2])[:400] or type(error).__name__
        fix = "Give a Hugging Face id, a model folder, or file.py:factory."
        if "trust_remote_code" in str(error):
            reason, fix = "it needs its own code.", "If you trust that, pass --trust-remote-code."
        elif Path(source).is_dir():
            fix = "Check the values in its JSON files, and that no file is missing."
        raise ModelError(f"Cannot load {source!r}: {reason} {fix}") from None


def _require_json(source: str, *patterns: str) -> None:
    for path in (path for pattern in patterns for path in Path(source).glob(pattern)):
        try:
            json.loads(path.read_text("utf-8"))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON in UTF-8: {error}. Correct it.") from None


def auto_classes(config: Any, class_name: str) -> list[str]:
    """The names under which a model's `auto_map` lists this class of its own code."""
    listed = getattr(config, "auto_map", None) or {}
    return [auto for auto, target in listed.items() if str(target).endswith(f".{class_name}")]


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    """The class that the weights were saved from, which may be in the model's own code."""
    import transformers

    architecture = (config.architectures or ["AutoModel"])[0]
    own = [
        getattr(transformers, x)
        for x in auto_classes(config, architecture)
        if hasattr(transformers, x)
    ]
    if own and (trust_remote_code or not hasattr(transformers, architecture)):
        if not trust_remote_code:
            raise ValueError("trust_remote_code")
        return own[0]
    return getattr(transformers, architecture, transformers.AutoModel)


def _require_all_weights(source: str, module: Any, missing: Sequence[str]) -> None:
    if missing and all(name.startswith("pooler.") for name in missing):
        module.pooler = None  # encoders are often saved without it, and run without it
    elif missing:
        raise ModelError(
            f"{source} has no weights for {', '.join(missing[:3])}{', ...' * (len(missing) > 3)}, "
            f'so they would be random in {type(module).__name__}. Check "architectures" in its '
            "config.json, or pass --trust-remote-code if it has code of its own."
        )


def without_cache(module: torch.nn.Module) -> None:
    """Turn `use_cache` off in every part's config, so that outputs are tensors alone."""
    for config in (getattr(part, "config", None) for part in module.modules()):
        if hasattr(config, "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]


def _example_inputs(module: Any, tokenizer: Any, limit: int | None) -> dict[str, Tensor]:
    config, main = module.config, module.main_input_name
    generator = torch.Generator().manual_seed(0)
    if tokenizer is not None:
        accepted = inspect.signature(module.forward).parameters
        cut = {"truncation": True, "max_length": min(limit or _EXAMPLE_TOKENS, _EXAMPLE_TOKENS)}
        encoded = tokenizer(_SENTENCE, return_tensors="pt", **cut)
        inputs = {name: tensor for name, tensor in encoded.items() if name in accepted}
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
    return {name: x.to(module.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def find_file(source: str, name: str) -> Path | None:
    from transformers.utils import cached_file

    try:
        return Path(found) if (found := cached_file(source, name)) else None
    except OSError:
        return None


def position_limit(module: Any) -> int | None:
    """The most tokens that the model has positions for."""
    for name, part in module.named_modules():
        # RoBERTa and its kin count positions from one past the padding index.
        is_table = isinstance(part, torch.nn.Embedding) and name.endswith("position_embeddings")
        if is_table and part.padding_idx is not None:
            return part.num_embeddings - part.padding_idx - 1
    limit = getattr(module.config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def unpadded(batch: Any) -> list[dict[str, Tensor]]:
    """The rows of a tokenizer's batch."""
    ids = batch["input_ids"]
    masks = batch.get("attention_mask", torch.ones_like(ids)).bool()
    columns = {k: v for k, v in batch.items() if isinstance(v, Tensor) and v.shape == ids.shape}
    return [{name: x[row][mask] for name, x in columns.items()} for row, mask in enumerate(masks)]


def clipped(text: str, tokenizer: Any, limit: int) -> str:
    """Cut off text that lies so far past `limit` tokens that it need not be tokenised."""
    size = limit * _CHARACTERS_PER_TOKEN
    return text[-size:] if tokenizer.truncation_side == "left" else text[:size]
