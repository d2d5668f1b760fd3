"""Running a jaxpr, part of one, or a StableHLO artifact as a JAX function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jaxlib import _jax


def as_function(traced: Any) -> Callable[..., list[jax.Array]]:
    return jax.extend.core.jaxpr_as_fun(traced)


def only_last_result(traced: Any) -> tuple[Callable[..., jax.Array], list[bool]]:
    """A function of the same arguments that computes nothing else, and which ones it reads."""
    wanted = [False] * (len(traced.out_avals) - 1) + [True]
    part, reads = _partial_eval.dce_jaxpr(traced.jaxpr, wanted)
    run = as_function(jax.extend.core.ClosedJaxpr(part, traced.consts))
    return lambda *args: run(*(x for x, read in zip(args, reads, strict=True) if read))[0], reads


#: What the oldest supported JAX writes. Newer ones choose a version that it cannot read.
_WIDELY_READ_VERSION = "1.15.0"


def widely_readable(exported: jax.export.Exported) -> jax.export.Exported:
    """Serialise a program in a StableHLO version that every supported JAX reads, if its features
    allow.
    """
    try:
        with _mlir.make_ir_context() as context:
            module = _jax.mlir.deserialize_portable_artifact(
                exported.mlir_module_serialized, context
            )
            artifact = _jax.mlir.serialize_portable_artifact(module, _WIDELY_READ_VERSION, True)
    except jax.errors.JaxRuntimeError:
        return exported
    return dataclasses.replace(exported, mlir_module_serialized=artifact)


def artifact_as_function(
    artifact: bytes,
    calling_convention: int,
    platforms: Sequence[str],
    arguments: Sequence[jax.ShapeDtypeStruct],
    results: Sequence[jax.ShapeDtypeStruct],
) -> Callable[..., Any]:
    """Load a StableHLO artifact as a JAX function. Raises ValueError if this JAX cannot read it."""
    oldest = jax.export.minimum_supported_calling_convention_version
    if not oldest <= calling_convention <= jax.export.maximum_supported_calling_convention_version:
        raise ValueError(f"it has calling convention {calling_convention}")

    def blank(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(result.shape, result.dtype) for result in results)

    # This JAX makes the wrapper, whose fields change between versions, for a program of that type.
    wrapper = jax.export.export(jax.jit(blank, keep_unused=True), platforms=platforms)(*arguments)
    exported = dataclasses.replace(
        wrapper, mlir_module_serialized=artifact, calling_convention_version=calling_convention
    )
    try:
        exported.mlir_module()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError("its StableHLO does not parse") from error
    return exported.call
