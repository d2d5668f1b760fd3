"""Frozen inference on the zoo's untouched half, beside ONNX Runtime and OpenVINO."""

from typing import Any

import torch
from torch import Tensor, nn

from bench import peers, timing
from bench.processes import isolated, processor
from bench.zoo_models import HALVES, Inputs, make

_CONTENDERS = "eager", "onnxruntime", "xla frozen", "openvino"


class _Positional(nn.Module):
    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.model, self.given = model, inputs
        self.names = [name for name, x in inputs.items() if isinstance(x, Tensor)]

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**{**self.given, **dict(zip(self.names, tensors, strict=True))})


def run(only: str = "") -> dict[str, Any]:
    return {name: isolated(measure, name) for name in HALVES["untouched"] if only in name}


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    model = _Positional(*make(name)).eval()
    contenders = {each: peers.CONTENDERS[each] for each in _CONTENDERS}
    calls, failures = peers.prepared(contenders, model, tuple(map(model.given.get, model.names)))
    return {"processor": processor(), "times": timing.interleaved(calls, 5), "failures": failures}
