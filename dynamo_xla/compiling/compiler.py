"""Lowering a source to StableHLO, and compiling that. Any number of threads may do so at once."""

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from dynamo_xla import devices, metrics, waiting
from dynamo_xla.compat import jaxprs, pjrt
from dynamo_xla.compat.precision import Precision
from dynamo_xla.compiling import disk_cache, loading, machine_code, xla_options
from dynamo_xla.compiling.source import Source
from dynamo_xla.devices import Device
from dynamo_xla.executable import Description, Executable
from dynamo_xla.kernels import isa
from dynamo_xla.lowering.targets import target_for


def lower(source: Source, device: Device) -> tuple[jax.stages.Lowered, Description]:
    types, described = source.signature.argument_types(), []
    shardings = source.shardings or [device.sharding] * len(types)

    def program(*arrays: jax.Array) -> list[jax.Array]:
        results, description = source.function(*arrays)
        described.append(description)
        return list(results)

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        if source.processes is None:
            results = program(*arrays)
        else:  # declared replicated but never checked, so no value moves at the edges
            whole = PartitionSpec()
            results = jax.shard_map(
                program, mesh=source.processes, in_specs=whole, out_specs=whole, check_vma=False
            )(*arrays)
        for at, index in enumerate(source.signature.updated if source.shardings else ()):
            results[at] = jax.lax.with_sharding_constraint(results[at], shardings[index])
        return results

    arguments = [
        jax.ShapeDtypeStruct(*kind, sharding=sharding)
        for kind, sharding in zip(types, shardings, strict=True)
    ]
    donated, precision = [*source.signature.updated], _precision(device)
    with pjrt.own_jax_settings(), jax.default_matmul_precision(precision and precision.matmuls):
        whole: Any = function
        if source.signature.brings_outputs:
            traced = jax.make_jaxpr(function)(*arguments)
            outputs = traced.out_avals[len(donated) :][: len(described[0].outputs)]
            donated += range(len(arguments), len(arguments) + len(outputs))
            home = shardings[0] if shardings else device.sharding
            arguments += [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=home) for x in outputs]

            def whole(*arrays: jax.Array) -> Any:
                return jaxprs.as_function(traced)(*arrays[: len(types)])

        whole.__name__ = re.sub(r"\W", "_", source.name, flags=re.ASCII)
        placed = None if source.shardings else device.sharding
        jitted = jax.jit(whole, donate_argnums=donated, keep_unused=True, out_shardings=placed)
        lowered = jitted.lower(*arguments)
    pjrt.forget_lowered_programs()
    return lowered, described[0]


def _precision(device: Device) -> Precision | None:
    read = target_for(device.platform).precision
    return read() if read else None


def compile_source(source: Source, device: Device) -> Executable:
    """Compile, or load from disk. Programs over several devices are not kept there."""
    started = time.perf_counter()
    lowered, identity = None, source.identity()
    if identity is None:
        lowered, description, stablehlo = _lowered_with_text(source, device)
        identity = stablehlo, description
    options, in_jax = xla_options.wanted(device), device.in_jax
    machine = (
        in_jax.device_kind,
        in_jax.id,
        _precision(device),
        devices.cpu_threads,
        isa.available(),
    )
    key = disk_cache.key_for(identity, source.signature, options, machine, source.shardings)
    if source.shardings is None and (stored := loading.load(key, device)):
        return source.siblings.setdefault(stored.description.program, stored)
    if lowered is None:
        lowered, description, stablehlo = _lowered_with_text(source, device)
    program = disk_cache.key_for(stablehlo, description, options, in_jax.id)
    kernels = machine_code.called_in(stablehlo)
    description = dataclasses.replace(description, program=program, kernels=kernels)
    with waiting.stage("compile", source.name):
        machine_code.provide(kernels)
    # Once Dynamo has made a size symbolic, the first shape comes back through a new graph.
    executable = source.siblings.get(program)
    is_serialisable = not (source.shardings or pjrt.calls_python(lowered))
    if executable is None:
        with waiting.stage("compile", source.name):
            compiled = _run_xla(lowered, device)
        is_sharded = source.shardings is not None and source.processes is None
        placed = compiled.output_shardings if is_sharded else None
        loaded, seconds = compiled.runtime_executable(), time.perf_counter() - started
        content = pjrt.serialize(loaded) if is_serialisable else b""
        executable = Executable(loaded, description, key, seconds, False, len(content), placed)
    else:
        is_wanted = is_serialisable and not executable.from_disk and disk_cache.limit_bytes()
        content = pjrt.serialize(executable.loaded) if is_wanted else b""
    if content:
        disk_cache.store(key, description.to_json(), content)
    return source.siblings.setdefault(program, executable)


def _lowered_with_text(
    source: Source, device: Device
) -> tuple[jax.stages.Lowered, Description, str]:
    with waiting.stage("lowering", source.name):
        lowered, description = lower(source, device)
        return lowered, description, lowered.as_text()


def _run_xla(lowered: jax.stages.Lowered, device: Device) -> jax.stages.Compiled:
    target, options = target_for(device.platform), xla_options.accepted(device)
    with pjrt.own_jax_settings():
        for rewrite in target.module_passes:
            options = options | (rewrite(lowered.compiler_ir("stablehlo")) or {})
        compiled = lowered.compile(options)
        for review in target.reviews:
            if changes := review(compiled.as_text() or ""):
                options = options | changes
                compiled = lowered.compile(options)
    metrics.total.compiles += 1
    return compiled
