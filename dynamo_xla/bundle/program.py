"""A bundle's program, read without JAX's own deserialiser.

JAX reads what it has serialised for only six months. The StableHLO inside is promised for five
years, so only that is taken from the file, and the types around it from the manifest.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from flatbuffers import number_types
from flatbuffers.table import Table
from torch import Tensor

from dynamo_xla.compat import jaxprs, pjrt
from dynamo_xla.dtypes import TO_NUMPY

#: Where the FlatBuffers table of a `jax.export.Exported` has two fields. Slots never move.
_ARTIFACT_SLOT, _CALLING_CONVENTION_SLOT = 30, 32


def read(data: bytes, manifest: Mapping[str, Any], weights: Sequence[Tensor]) -> Callable[..., Any]:
    """Load a program file as a JAX function.

    Raises ValueError if the installed JAX cannot run it.
    """
    table = Table(data, int.from_bytes(data[:4], "little"))
    artifact = table.Offset(_ARTIFACT_SLOT)
    start = table.Vector(artifact)
    convention = table.GetSlot(_CALLING_CONVENTION_SLOT, 0, number_types.Uint16Flags)
    with pjrt.own_jax_settings():
        return jaxprs.artifact_as_function(
            data[start : start + table.VectorLen(artifact)],
            convention,
            manifest["platforms"],
            *_types(manifest, weights),
        )


def constraints(symbols: Mapping[str, Mapping[str, int | None]]) -> list[str]:
    """A manifest's `symbols`, as JAX takes them."""
    lower = [f"{name} >= {limits['min']}" for name, limits in symbols.items() if limits["min"] != 1]
    return lower + [
        f"{name} <= {limits['max']}" for name, limits in symbols.items() if limits["max"]
    ]


def _types(manifest: Mapping[str, Any], weights: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    """The arguments and the results of the calling convention."""
    scope = jax.export.SymbolicScope(constraints(manifest["symbols"]))

    def described(entry: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        shape = jax.export.symbolic_shape(", ".join(map(str, entry["shape"])), scope=scope)
        return jax.ShapeDtypeStruct(shape, TO_NUMPY[getattr(torch, entry["dtype"])])

    arguments = [jax.ShapeDtypeStruct(tuple(w.shape), TO_NUMPY[w.dtype]) for w in weights]
    arguments += map(described, manifest["inputs"])
    results = [arguments[index] for index in manifest["updated"]]
    results += map(described, manifest["outputs"])
    arguments += [jax.ShapeDtypeStruct((), np.int64)] * manifest["random"]
    results += [jax.ShapeDtypeStruct((2,), np.int64)] * bool(manifest["checks"])
    return arguments, results
