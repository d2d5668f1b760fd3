"""Weights as 8-bit integers, with one scale for each output or token."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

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
        elif type(layer).__module__ == "transformers.pytorch_utils" and hasattr(layer, "nf"):
            setattr(parent, name, Int8Linear(*rounded(layer.weight, True), layer.bias))  # Conv1D
        elif type(layer) is nn.Embedding and layer.max_norm is None:
            setattr(parent, name, Int8Embedding(*rounded(layer.weight), layer.padding_idx))


def _layers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for parent in model.modules():
        yield from ((parent, name, child) for name, child in parent.named_children())
