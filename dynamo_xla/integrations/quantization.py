"""Narrow weights: 8-bit integers with one scale for each row, or GGUF's blocks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from dynamo_xla import block_formats
from dynamo_xla.block_formats import FORMATS, TILE
from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.lowering.ops.blocks import block_embedding, block_linear

#: So many rows are packed at a time, which bounds the copies.
_PIECE_ROWS = 64 * TILE
_LARGEST = 127


class _Int8(nn.Module):
    integers: Tensor
    scales: Tensor

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("integers", integers)
        self.register_buffer("scales", scales)

    @property
    def weight(self) -> Tensor:
        """The dequantised weight.

        Models read its dtype; a compiled graph drops the values if unused.
        """
        return self.integers * self.scales[:, None]


class Int8Linear(_Int8):
    def __init__(self, integers: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        super().__init__(integers, scales)
        self.bias = bias
        self.out_features, self.in_features = integers.shape

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.integers.to(x.dtype)) * self.scales
        return y if self.bias is None else y + self.bias


class Int8Embedding(_Int8):
    def __init__(self, integers: Tensor, scales: Tensor, padding_idx: int | None) -> None:
        super().__init__(integers, scales)
        self.num_embeddings, self.embedding_dim = integers.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        rows = nn.functional.embedding(input, self.integers)
        return rows * nn.functional.embedding(input, self.scales[:, None])


def to_int8(model: nn.Module) -> None:
    """Quantise plain linear layers and embeddings in place. Tied weights stay tied."""
    done: dict[tuple[int, bool], tuple[Tensor, Tensor, Tensor]] = {}

    def rounded(weight: Tensor, is_turned: bool = False) -> tuple[Tensor, Tensor]:
        if (key := (id(weight), is_turned)) not in done:
            rows = weight.detach().T if is_turned else weight.detach()
            peaks = rows.abs().amax(1)
            scales = (peaks / _LARGEST).clamp(min=torch.finfo(rows.dtype).tiny)
            integers = (rows.float() / scales[:, None]).round().clamp(-_LARGEST, _LARGEST)
            done[key] = integers.to(torch.int8).contiguous(), scales, weight
        return done[key][:2]

    for parent, name, layer in [*_layers(model)]:
        if type(layer) is nn.Linear:
            setattr(parent, name, Int8Linear(*rounded(layer.weight), layer.bias))
        elif _is_conv1d(layer):
            setattr(parent, name, Int8Linear(*rounded(layer.weight, True), layer.bias))
        elif type(layer) is nn.Embedding and layer.max_norm is None:
            setattr(parent, name, Int8Embedding(*rounded(layer.weight), layer.padding_idx))


class Blocks(NamedTuple):
    """A packed weight."""

    tiles: Tensor
    name: str
    rows: int

    @classmethod
    def of(
        cls, rows: Any, name: str, quantize: Callable[[Any], np.ndarray] = np.asarray
    ) -> "Blocks":
        """From rows that are, or that `quantize` turns into, bytes as GGUF stores them."""
        form = FORMATS[name]
        shape = -(-len(rows) // TILE), quantize(rows[:1]).size // form.nbytes, form.words
        tiles = torch.empty(shape, dtype=torch.int32)
        for start in range(0, len(rows), _PIECE_ROWS):
            piece = block_formats.packed(quantize(rows[start : start + _PIECE_ROWS]), form)
            tiles[start // TILE :][: len(piece)] = torch.from_numpy(piece)
        return cls(tiles, name, len(rows))


class _WithBlocks(nn.Module):
    tiles: Tensor

    def hold(self, blocks: Blocks, dtype: torch.dtype) -> None:
        self.register_buffer("tiles", blocks.tiles)
        self.format, self.rows, self.dtype = blocks.name, blocks.rows, dtype

    def rows_at(self, indices: Tensor) -> Tensor:
        return block_embedding(indices, self.tiles, self.format, self.rows).to(self.dtype)

    @property
    def weight(self) -> Tensor:
        """The dequantised weight. Models read its dtype; a compiled graph drops unused values."""
        return self.rows_at(torch.arange(self.rows))


class BlockLinear(_WithBlocks):
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return block_linear(x, self.tiles, self.bias, self.format, self.rows)


class BlockEmbedding(_WithBlocks, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.rows_at(input)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.format}"


@functools.cache
def _with_blocks(kind: type) -> type:
    """An embedding's subclass keeps its own `forward`, which may scale what its base gives."""
    if not issubclass(kind, nn.Embedding):
        return BlockLinear
    return (
        BlockEmbedding
        if kind is nn.Embedding
        else type(kind.__name__, (kind, BlockEmbedding), {"__module__": __name__})
    )


def takes_blocks(layer: Any) -> bool:
    is_embedding = isinstance(layer, nn.Embedding) and layer.max_norm is None
    is_table = type(layer) is nn.Embedding or hasattr(layer, "embed_scale")
    return type(layer) is nn.Linear or _is_conv1d(layer) or (is_embedding and is_table)


def use_blocks(model: nn.Module, blocks_of: Callable[[Any], Blocks | None]) -> None:
    """Replace the weights of those layers for which `blocks_of` gives blocks, in place."""
    found = [(layer, blocks_of(layer)) for layer in model.modules() if takes_blocks(layer)]
    for layer, blocks in found:
        if blocks is not None:
            dtype = layer.get_parameter("weight").dtype
            del layer.weight
            layer.__class__ = _with_blocks(type(layer))  # type: ignore[arg-type]
            cast(_WithBlocks, layer).hold(blocks, dtype)


def to_int4(model: nn.Module) -> None:
    """Quantise to Q4_0 in place. Embeddings and the output layer, which suffer most, get Q8_0."""
    import gguf

    head = getattr(model, "get_output_embeddings", lambda: None)()
    done: dict[tuple[int, str, bool], Blocks] = {}

    def blocks_of(layer: Any) -> Blocks | None:
        name = "Q8_0" if layer is head or isinstance(layer, nn.Embedding) else "Q4_0"
        rows = layer.weight.detach().T if _is_conv1d(layer) else layer.weight.detach()
        if rows.shape[1] % FORMATS[name].size:
            return None

        def quantize(part: Tensor) -> np.ndarray:
            return gguf.quantize(numpy_copy(part.float()), gguf.GGMLQuantizationType[name])

        if (key := (id(layer.weight), name, _is_conv1d(layer))) not in done:
            done[key] = Blocks.of(rows, name, quantize)
        return done[key]

    use_blocks(model, blocks_of)


def _is_conv1d(layer: Any) -> bool:
    """transformers' `Conv1D` is a linear layer whose weight is stored transposed."""
    return type(layer).__module__ == "transformers.pytorch_utils" and hasattr(layer, "nf")


def _layers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for parent in model.modules():
        yield from ((parent, name, child) for name, child in parent.named_children())
