"""Finding a GGUF file, and reading its configuration and its tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dynamo_xla.model import ModelError

_SUFFIX = ".gguf"
#: What to take from a repository of several files.
_PREFERRED = "Q4_K_M", "Q4_0", "Q8_0"
#: transformers reads these too, but takes seconds, and misses their head size and RoPE scaling.
_PLAIN_ARCHITECTURES = "llama", "qwen2", "qwen3"
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
#: These pre-tokenizers split numbers into digits, and otherwise as GPT-2 does.
_BY_DIGITS = "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva"
#: A file often names only one of the tokens that end a turn.
_END_TOKENS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"


def find(spec: str) -> Path | None:
    """The file for `file.gguf`, a folder, `owner/repository[:type]` or `owner/repository/file`.

    None if MODEL names no GGUF file.
    """
    path = Path(spec)
    if path.is_file():
        return path if path.suffix.lower() == _SUFFIX else None
    if path.is_dir():
        names = (
            [] if (path / "config.json").exists() else [x.name for x in path.glob(f"*{_SUFFIX}")]
        )
        return path / _chosen(spec, names, None) if names else None
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))?", spec, re.IGNORECASE)
    if found and (found[2] or found[3] or re.search(r"[-_]gguf", spec, re.IGNORECASE)):
        return _downloaded(*found.groups())
    if path.suffix.lower() == _SUFFIX:
        raise ModelError(f"There is no file {spec!r}. Check the path.")
    return None


def _downloaded(repository: str, kind: str | None, name: str | None) -> Path:
    import huggingface_hub as hub

    try:
        if name is None:
            listed = [x for x in hub.list_repo_files(repository) if x.lower().endswith(_SUFFIX)]
            name = _chosen(repository, listed, kind)
        return Path(hub.hf_hub_download(repository, name))
    except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot get a GGUF file from {repository}: {reason}") from None


def _chosen(place: str, names: Sequence[str], kind: str | None) -> str:
    names = sorted(name for name in names if "mmproj" not in name)
    for wanted in [kind] if kind else _PREFERRED:
        if own := [x for x in names if x.lower().endswith(f"{wanted}{_SUFFIX}".lower())]:
            return own[0]
    if len(names) == 1 and not kind:
        return names[0]
    raise ModelError(f"Name one of the GGUF files in {place}: {', '.join(names) or 'it has none'}.")


def config_of(path: Path, metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Any:
    import transformers

    architecture = metadata["general.architecture"]
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if architecture not in _PLAIN_ARCHITECTURES or own.get("expert_count"):
        return transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if (scaling := own.get("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": scaling, "factor": own.get("rope.scaling.factor", 1.0)}
        if original := own.get("rope.scaling.original_context_length"):
            rope["original_max_position_embeddings"] = original
    return transformers.AutoConfig.for_model(
        architecture,
        **{"num_key_value_heads": None}
        | {name: own[key] for key, name in _SIZES.items() if key in own},
        vocab_size=shapes["token_embd.weight"][0],
        tie_word_embeddings="output.weight" not in shapes,
        rope_parameters=rope,
        **({"attention_bias": True} if "blk.0.attn_output.bias" in shapes else {}),
        **{f"{x}_token_id": own.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos")},
    )


def tokenizer_of(path: Path, metadata: Mapping[str, Any]) -> Any:
    import transformers
    from tokenizers import Tokenizer, pre_tokenizers
    from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer

    architecture, parts, settings = get_gguf_tokenizer(str(path))
    spec = json.loads(convert_gguf_tokenizer(architecture, parts)[0].to_str())
    # The converter adds its own class's special tokens, which the model may not have.
    spec["added_tokens"] = [x for x in spec["added_tokens"] if x["id"] < len(parts["tokens"])]
    backend = Tokenizer.from_str(json.dumps(spec))
    if metadata.get("tokenizer.ggml.pre") in _BY_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    tokenizer.add_bos_token = bool(settings.get("add_bos_token"))
    return tokenizer


def end_tokens(metadata: Mapping[str, Any], tokenizer: Any) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("eos", "eot", "eom"))
    added = tokenizer.added_tokens_decoder
    usual = (token for token, each in added.items() if each.special and each.content in _END_TOKENS)
    return sorted({*usual, *(token for token in named if token is not None)})
