"""Plain StableHLO text for given sizes, for runtimes other than JAX."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import torch
from torch import nn

from dynamo_xla.api import uncompiled
from dynamo_xla.bundle.tracing import trace
from dynamo_xla.compat import pjrt
from dynamo_xla.dtypes import numpy_copy
from dynamo_xla.errors import GraphBreakError

_DESCRIBED = "inputs", "outputs", "result", "random", "checks"


def export_stablehlo(
    model: nn.Module, args: Any, path: str | os.PathLike[str], *, embed_weights: bool = True
) -> None:
    """Write `model` as StableHLO text for the sizes of `args`, as `iree-compile` reads it.

    Args:
        args: example inputs: a tuple, or a dict of keyword arguments.
        embed_weights: whether the weights are constants. If not, they are the first arguments.
    """
    if not isinstance(model := uncompiled(model), nn.Module):
        raise TypeError(f"export_stablehlo takes an nn.Module, not {type(model).__name__}.")
    traced = trace(model, (args,) if isinstance(args, torch.Tensor) else args, None, ())
    count, updated = len(traced.weights), traced.description["updated"]
    if embed_weights and any(index < count for index in updated):
        raise ValueError(
            "The model writes to its buffers. Call model.eval(), or pass embed_weights=False."
        )
    weights = [*map(numpy_copy, traced.weights.values())] if embed_weights else []

    def main(*arrays: jax.Array) -> Sequence[jax.Array]:
        return traced.function(*weights, *arrays)

    with pjrt.own_jax_settings():
        text = jax.jit(main, keep_unused=True).lower(*traced.types[len(weights) :]).as_text()
    if call := re.search(r"custom_call @(\S+?)\(", text):
        raise GraphBreakError(
            f"The model needs {call[1]}, a library call that only JAX has. Export a bundle instead."
        )
    description = {name: traced.description[name] for name in _DESCRIBED}
    description["weights"] = [*traced.weights][len(weights) :]
    description["updated"] = [index - len(weights) for index in updated]
    # An earlier file stays whole until the new one is.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=Path(path).parent) as scratch:
        (staged := Path(scratch, "program")).write_text(f"// {json.dumps(description)}\n{text}")
        staged.replace(path)
