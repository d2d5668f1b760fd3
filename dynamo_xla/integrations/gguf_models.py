"""Loading a GGUF file into transformers' own model class, a tensor at a time."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from dynamo_xla.block_formats import FORMATS
from dynamo_xla.compat.transformers import gguf_header
from dynamo_xla.integrations import gguf_files, huggingface, quantization
from dynamo_xla.integrations.quantization import Blocks
from dynamo_xla.model import Model, ModelError

log = logging.getLogger("dynamo_xla.serving")
#: The architectures whose matrices lie in a file as their layers have them, but for Llama's heads.
_NARROW = "llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "lfm2", "starcoder2", "stablelm"
#: Llama 3's RoPE scaling, as a divisor for each frequency.
_ROPE_FACTORS = "rope_freqs.weight"


class _Info(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    start: int

    @property
    def nbytes(self) -> int:
        weights, nbytes = gguf.GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * nbytes


class _Header(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    tensors: list[_Info]

    @classmethod
    def of(cls, path: Path) -> "_Header":
        metadata, table, end = gguf_header(path)
        if metadata.get("split.count", 1) > 1:
            raise ModelError(
                f"{path} is one of several parts. Join them with llama-gguf-split --merge."
            )
        start = end + -end % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        tensors = [
            _Info(name, shape, gguf.GGMLQuantizationType(kind), start + offset)
            for name, shape, kind, offset in table
        ]
        if (size := path.stat().st_size) < (end := max(x.start + x.nbytes for x in tensors)):
            raise ModelError(
                f"{path} is cut short: it has {size:,} of {end:,} bytes. Download it again."
            )
        return cls(metadata["general.architecture"], metadata, tensors)


def load(path: Path, source: str, dtype: Any) -> Model:
    transformers = huggingface.library(source)
    dtype = torch.float32 if dtype == "auto" else dtype
    try:
        header = _Header.of(path)
        metadata = header.metadata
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
    except ImportError as error:
        raise ModelError(f"{error}. GGUF files need a recent transformers. Upgrade it.") from None
    except Exception as error:  # a wrong value in the header can raise anything
        reason = " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])[:400]
        raise ModelError(
            f"Cannot load {path}, which is damaged or of an unsupported kind ({reason}). "
            "Download it again, or serve the model's own folder."
        ) from None
    module.generation_config.eos_token_id = gguf_files.end_tokens(metadata, tokenizer)
    return huggingface.described(module.eval(), tokenizer, path.stem, source, [path])


class _Loader:
    def __init__(self, path: Path, header: _Header, config: Any, dtype: torch.dtype) -> None:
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
            if (info := self._unread.pop(own or name, None)) is None:
                raise ValueError(f"it has no tensor for {name}")
            if [n for n in info.shape if n > 1] != [n for n in weight.shape if n > 1]:
                raise ValueError(f"{own} has shape {[*info.shape]}, not {[*weight.shape]}")
            kind = info.kind.name
            if kind in FORMATS and quantization.takes_blocks(
                empty.get_submodule(name.rpartition(".")[0])
            ):
                narrow[name] = Blocks.of(self._rows(info), kind)
            else:
                wide[name] = self._wide(info).view(weight.shape).to(self._dtype)
                self._widened[kind] += info.nbytes < wide[name].nbytes
        self._widened = +self._widened
        return wide, narrow

    def _rows(self, info: _Info) -> np.ndarray:
        """A tensor's bytes, by its first dimension. A mapping would count as resident too."""
        rows = np.fromfile(self._path, np.uint8, info.nbytes, offset=info.start).reshape(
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

    def _wide(self, info: _Info) -> Tensor:
        rows = self._rows(info).reshape(*info.shape[:-1], -1)
        values = torch.tensor(gguf.dequantize(rows, info.kind))
        is_shifted = self._header.architecture.startswith("gemma") and info.name.endswith(
            "norm.weight"
        )
        return values - 1 if is_shifted else values  # Gemma's norms add the 1 themselves
