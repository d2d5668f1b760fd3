"""Loading a GGUF file into transformers' own model class, a tensor at a time."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from dynamo_xla.block_formats import FORMATS
from dynamo_xla.integrations import gguf_files, huggingface, quantization
from dynamo_xla.integrations.quantization import Blocks
from dynamo_xla.model import Model, ModelError

log = logging.getLogger("dynamo_xla.serving")
#: The architectures whose matrices lie in a file as their layers have them, but for Llama's heads.
_NARROW = "llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "lfm2", "starcoder2", "stablelm"
#: Llama 3's RoPE scaling, as a divisor for each frequency.
_ROPE_FACTORS = "rope_freqs.weight"


def load(path: Path, source: str, dtype: Any) -> Model:
    transformers = huggingface.library(source)
    try:
        from transformers.integrations.gguf import GgufHeader, read_gguf_metadata
    except ImportError:
        raise ModelError("GGUF files need a newer transformers. Upgrade it.") from None
    dtype = torch.float32 if dtype == "auto" else dtype
    try:
        header, metadata = GgufHeader.from_file(str(path)), read_gguf_metadata(str(path))[0]
        _require_whole(path, header, metadata)
        config = gguf_files.config_of(path, metadata, {x.name: x.shape for x in header.tensors})
        tokenizer = gguf_files.tokenizer_of(path, metadata)
        if header.architecture in _NARROW and not metadata.get(
            f"{header.architecture}.expert_count"
        ):
            module = _Loader(path, header, config, dtype).module()
        else:
            log.warning("All weights are widened: %s has no narrow form here.", header.architecture)
            auto = transformers.AutoModelForCausalLM
            module = auto.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)
    except ModelError:
        raise
    except Exception as error:  # a wrong value in the header can raise anything
        reason = " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])[:400]
        raise ModelError(
            f"Cannot load {path}, which is damaged or of an unsupported kind ({reason}). "
            "Download it again, or serve the model's own folder."
        ) from None
    module.generation_config.eos_token_id = gguf_files.end_tokens(metadata, tokenizer)
    return huggingface.described(module.eval(), tokenizer, path.stem, source, [path])


def _require_whole(path: Path, header: Any, metadata: Any) -> None:
    if metadata.get("split.count", 1) > 1:
        raise ModelError(
            f"{path} is one of several parts. Join them with llama-gguf-split --merge."
        )
    end = header.data_start + max(info.offset + info.nbytes for info in header.tensors)
    if (size := path.stat().st_size) < end:
        raise ModelError(
            f"{path} is cut short: it has {size:,} of {end:,} bytes. Download it again."
        )


class _Loader:
    def __init__(self, path: Path, header: Any, config: Any, dtype: torch.dtype) -> None:
        self._path, self._header, self._config, self._dtype = path, header, config, dtype
        self._unread = {info.name: info for info in header.tensors}
        self._widened = Counter[str]()

    def module(self) -> Any:
        import transformers

        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(self._config)
        wide, narrow = self._weights(empty)
        # The layers that are replaced next get weights that take no memory.
        zero = torch.zeros((), dtype=self._dtype)
        wide |= {name: zero.expand(empty.get_parameter(name).shape) for name in narrow}
        module = type(empty).from_pretrained(
            None, config=self._config, state_dict=wide, dtype=self._dtype
        )
        by_weight = {id(module.get_parameter(name)): blocks for name, blocks in narrow.items()}
        quantization.use_blocks(module, lambda layer: by_weight.get(id(layer.weight)))
        if _ROPE_FACTORS in self._unread:
            module.model.rotary_emb.inv_freq /= self._wide(self._unread.pop(_ROPE_FACTORS))
        if self._unread:
            raise ValueError(f"the model has no place for {min(self._unread)}")
        for kind, count in self._widened.items():
            log.warning("%d tensors of type %s are widened to %s.", count, kind, self._dtype)
        return module

    def _weights(self, empty: nn.Module) -> tuple[dict[str, Tensor], dict[str, Blocks]]:
        architecture = next(
            x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == self._header.architecture
        )
        names = gguf.get_tensor_name_map(architecture, self._config.num_hidden_layers)
        wide, narrow = {}, {}
        for name, weight in empty.named_parameters():
            own = names.get_name(name, (".weight", ".bias"))
            if (info := self._unread.pop(own, None)) is None:
                raise ValueError(f"it has no tensor for {name}")
            if [n for n in info.shape if n > 1] != [n for n in weight.shape if n > 1]:
                raise ValueError(f"{own} has shape {[*info.shape]}, not {[*weight.shape]}")
            kind = gguf.GGMLQuantizationType(info.ggml_type).name
            if kind in FORMATS and quantization.takes_blocks(
                empty.get_submodule(name.rpartition(".")[0])
            ):
                narrow[name] = Blocks.of(self._rows(info), kind)
            else:
                wide[name] = self._wide(info).view(weight.shape).to(self._dtype)
                self._widened[kind] += info.nbytes < wide[name].nbytes
        self._widened = +self._widened
        return wide, narrow

    def _rows(self, info: Any) -> np.ndarray:
        """A tensor's bytes, by its first dimension. A mapping would count as resident too."""
        offset = self._header.data_start + info.offset
        rows = np.fromfile(self._path, np.uint8, info.nbytes, offset=offset).reshape(
            info.shape[0], -1
        )
        if self._header.architecture == "llama" and info.name.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):
            # llama.cpp rotates neighbouring features, transformers the two halves of a head.
            by_pair = rows.reshape(-1, self._config.head_dim // 2, 2, rows.shape[1])
            return by_pair.swapaxes(1, 2).reshape(rows.shape)
        return rows

    def _wide(self, info: Any) -> Tensor:
        rows = self._rows(info).reshape(*info.shape[:-1], -1)
        values = torch.tensor(gguf.dequantize(rows, gguf.GGMLQuantizationType(info.ggml_type)))
        is_shifted = self._header.architecture.startswith("gemma") and info.name.endswith(
            "norm.weight"
        )
        return values - 1 if is_shifted else values  # Gemma's norms add the 1 themselves
