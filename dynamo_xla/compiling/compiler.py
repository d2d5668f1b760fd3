"""Lowering a source to StableHLO, and compiling that. Any number of threads may do so at once."""

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from dynamo_xla import devices, metrics
from dynamo_xla.compat import jaxprs, pjrt
from dynamo_xla.compat.precision import Precision
from dynamo_xla.compiling import disk_cache, machine_code, xla_options
from dynamo_xla.compiling.source import Source
from dynamo_xla.devices import Device
from dynamo_xla.executable import Description, Executable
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
        lowered, description = lower(source, device)
        identity = lowered.as_text(), description
    options, in_jax = xla_options.wanted(device), device.in_jax
    machine = in_jax.device_kind, in_jax.id, _precision(device), devices.cpu_threads
    key = disk_cache.key_for(identity, source.signature, options, machine, source.shardings)
    if source.shardings is None and (stored := _load(key, device)):
        metrics.total.disk_hits += 1
        return source.siblings.setdefault(stored.description.program, stored)
    if lowered is None:
        lowered, description = lower(source, device)
    stablehlo = lowered.as_text()
    program = disk_cache.key_for(stablehlo, description, options, in_jax.id)
    kernels = machine_code.called_in(stablehlo)
    description = dataclasses.replace(description, program=program, kernels=kernels)
    machine_code.provide(kernels)
    metrics.total.lowering_seconds += time.perf_counter() - started
    # Once Dynamo has made a size symbolic, the first shape comes back through a new graph.
    executable = source.siblings.get(program)
    is_serialisable = not (source.shardings or pjrt.calls_python(lowered))
    if executable is None:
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


def _run_xla(lowered: jax.stages.Lowered, device: Device) -> jax.stages.Compiled:
    started = time.perf_counter()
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
    metrics.total.compile_seconds += time.perf_counter() - started
    return compiled


def _load(key: str, device: Device) -> Executable | None:
    started, entry = time.perf_counter(), disk_cache.load(key)
    if entry is None:
        return None
    description = Description.from_json(entry[0])
    if not machine_code.provide(description.kernels):
        return None
    try:
        loaded = pjrt.deserialize(entry[1], device.in_jax)
    except jax.errors.JaxRuntimeError:
        return None  # XLA has its own idea of a compatible machine
    return Executable(loaded, description, key, time.perf_counter() - started, True, len(entry[1]))
