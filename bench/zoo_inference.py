"""Inference on the zoo's untouched half: the quickest measure of a change to the kernels."""

from typing import Any

from bench import zoo
from bench.processes import isolated
from bench.zoo_models import HALVES


def run(only: str = "") -> dict[str, Any]:
    return {name: isolated(zoo.inference, name) for name in HALVES["untouched"] if only in name}
