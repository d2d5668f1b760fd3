"""Inference in bfloat16 on the zoo's untouched half, beside eager and Inductor."""

from typing import Any

from bench.processes import isolated, processor
from bench.zoo import inference
from bench.zoo_models import HALVES
from dynamo_xla.kernels import isa


def run(only: str = "") -> dict[str, Any]:
    if not isa.current().has_bfloat16_dot:  # eager is then so slow that a ratio says nothing
        return {}
    return {
        name: isolated(inference, name, "bfloat16") | {"processor": processor()}
        for name in HALVES["untouched"]
        if only in name
    }
