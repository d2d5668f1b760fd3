"""PJRT below JAX's dispatcher: a client of our own, raw executables, zero-copy buffers."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config as _config
from jax._src import core as _core
from jax._src import source_info_util as _source_info
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.interpreters import pxla as _pxla
from jaxlib import _jax, _profiler, xla_client  # type: ignore[attr-defined]

JaxDevice = Any
LoadedExecutable = Any
#: Of `jax.numpy`'s functions, one for each shape. A large model needs some hundreds.
_MAX_KEPT_TRACES = 2048

to_dlpack_capsule: Callable[[jax.Array], Any] = _jax.buffer_to_dlpack_managed_tensor


# Locations in StableHLO then name the user's line instead of a rule's.
_source_info.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def make_cpu_device() -> JaxDevice:
    """A synchronous CPU client that is separate from the one the user's own JAX code starts."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def array_maker(
    shape: tuple[int, ...], dtype: np.dtype, device: JaxDevice, *, copy: bool
) -> Callable[[np.ndarray], jax.Array]:
    """A quick `device_put` for one shape. Without `copy`, aligned host memory is shared."""
    aval = _core.ShapedArray(shape, dtype)
    sharding = jax.sharding.SingleDeviceSharding(device)
    semantics = _jax.HostBufferSemantics
    mode = semantics.IMMUTABLE_ONLY_DURING_CALL if copy else semantics.ZERO_COPY
    put: Any = _jax.batched_device_put
    return lambda host: put(aval, sharding, [host], [device], True, copy, mode, True)


def can_share_host_memory() -> bool:
    room = np.zeros(128, np.uint8)
    aligned = room[-room.ctypes.data % 64 :][:64]
    array = array_maker(aligned.shape, aligned.dtype, make_cpu_device(), copy=False)(aligned)
    return array.unsafe_buffer_pointer() == aligned.ctypes.data


class Runner:
    """Calls an executable with no argument checks and no tree flattening."""

    def __init__(self, loaded: LoadedExecutable, results: Sequence[jax.ShapeDtypeStruct]) -> None:
        handler_for: Any = _pxla.global_aval_to_result_handler
        self._handlers = [
            handler_for(_core.ShapedArray(result.shape, result.dtype), result.sharding, True)
            for result in results
        ]
        self._execute = loaded.execute_sharded

    def run(self, arrays: list[jax.Array]) -> list[jax.Array]:
        # jaxlib only queues the release of a result that torch has dropped. This call can reuse it.
        _jax.collect_garbage()
        return self._execute(arrays).consume_with_handlers(self._handlers)


def thunk_events(run: Callable[[], Any]) -> list[tuple[str, float, float]]:
    """What XLA's profiler records during a call: names, starts and ends, in seconds.

    `jax.profiler` would start the user's own JAX backends. Empty while another profile is running.
    """
    options = _profiler.ProfileOptions()
    options.python_tracer_level = 0
    session = _profiler.ProfilerSession(options)
    try:
        run()
    finally:
        try:
            planes = [*jax.profiler.ProfileData.from_serialized_xspace(session.stop()).planes]
        except RuntimeError:
            planes = []
    lines = [line for plane in planes for line in plane.lines]
    return [(x.name, x.start_ns * 1e-9, x.end_ns * 1e-9) for line in lines for x in line.events]


def scratch_bytes(loaded: LoadedExecutable) -> int:
    return loaded.get_compiled_memory_stats().temp_size_in_bytes


def allocated_bytes(loaded: LoadedExecutable) -> int:
    """What one execution allocates on each device: scratch, and results that are not donated."""
    stats = loaded.get_compiled_memory_stats()
    return stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes


def serialize(loaded: LoadedExecutable) -> bytes:
    return loaded.client.serialize_executable(loaded)


def deserialize(data: bytes, device: JaxDevice) -> LoadedExecutable:
    if b"lapack_" in data:
        from jaxlib.cpu import _lapack

        # Lowering does this as a side effect. Without it a loaded LAPACK call segfaults.
        _lapack.initialize()
    devices = xla_client.DeviceList((device,))
    return device.client.deserialize_executable(data, executable_devices=devices)


@contextlib.contextmanager
def own_jax_settings() -> Iterator[None]:
    """The settings that the op table assumes, whatever the user's JAX uses. Per thread."""
    with (
        _core.eval_context(),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
        _config.enable_compilation_cache(False),
        # From jax 0.12 a larger constant would become an argument, which only its dispatcher has.
        _config.embedded_constants_max_bytes(sys.maxsize),
        # One frame, the user's line. In this form each HLO op's name keeps its ATen op's.
        _config.include_full_tracebacks_in_locations(True),
        _config.traceback_in_locations_limit(1),
    ):
        yield


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Leave the transformations and the mesh that the caller is in."""
    with _core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def forget_lowered_programs() -> None:
    """Clear the two caches of JAX that would grow with every compile."""
    # From jax 0.11 an entry of this weak cache holds its own key, and so its executable.
    _pxla._dce_jaxpr.cache_clear()
    if kept_traces() > _MAX_KEPT_TRACES:
        _partial_eval.trace_to_jaxpr.cache_clear()


def kept_traces() -> int:
    return _partial_eval.trace_to_jaxpr.cache_info().currsize


def calls_python(lowered: jax.stages.Lowered) -> bool:
    """Whether a program has a Python callback.

    It then holds this process's addresses, and cannot be saved.
    """
    return bool(lowered._lowering.compile_args.get("host_callbacks"))  # type: ignore[attr-defined]
