"""One executor per device: its executables, the device data that it reuses, and its metrics."""

import contextlib
import dataclasses
import itertools
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import torch

from dynamo_xla import environment
from dynamo_xla.compat import pjrt
from dynamo_xla.compiling import disk_cache, xla_options
from dynamo_xla.counters import Counters
from dynamo_xla.executable import Description, Executable, Source
from dynamo_xla.runtime.memory.aliases import DeviceData

_DEFAULT_MAX_EXECUTABLES = 512


class Cached(Protocol):
    last_used: int


Entry = TypeVar("Entry", bound=Cached)


class Shelf(dict[Hashable, Any]):
    """One graph's part of an executor's cache. It dies with the graph."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Executor:
    def __init__(self, device: pjrt.Device) -> None:
        self.device = device
        self.platform = "cuda" if device.platform == "gpu" else device.platform
        self.sharding = jax.sharding.SingleDeviceSharding(device)
        self.counters = Counters()
        self.data = DeviceData(device)
        self.clock = itertools.count()
        #: Held while an execution writes to its inputs, and while a storage moves.
        self.state_lock = threading.RLock()
        #: One item per running execution. Appending is atomic, so a cache hit takes no lock.
        self.in_flight: list[None] = []
        #: Memory that storages have left, which a running execution may still be reading.
        self.retired: list[Any] = []
        self._lock = threading.Lock()
        self._shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()
        self._building: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    def cached(self, shelf: Shelf, key: Hashable, build: Callable[[], Entry]) -> Entry:
        """Fill a miss. Threads that miss the same key wait for one build, and block no other."""
        with self._lock:
            turn = self._building.setdefault((id(shelf), key), threading.RLock())
        with turn:
            entry = shelf.get(key)
            if entry is None:
                entry = build()
                entry.last_used = next(self.clock)
                with self._lock:
                    shelf[key] = entry
                    self._shelves.add(shelf)
                    self._evict()
            return entry

    def _evict(self) -> None:
        limit = environment.integer(
            _DEFAULT_MAX_EXECUTABLES, "DYNAMO_XLA_MAX_EXECUTABLES", minimum=1
        )
        entries = [(shelf, key) for shelf in self._shelves for key in shelf]
        if len(entries) > limit:
            entries.sort(key=lambda entry: entry[0][entry[1]].last_used)
            for shelf, key in entries[:-limit]:
                del shelf[key]

    def cached_count(self) -> int:
        with self._lock:
            return sum(map(len, self._shelves))

    def lower(self, source: Source, shardings: Sequence[Any] | None = None) -> jax.stages.Lowered:
        def function(*arrays: jax.Array) -> Sequence[jax.Array]:
            results = list(source.function(*arrays))
            for position, index in enumerate(source.signature.updated if shardings else ()):
                results[position] = jax.lax.with_sharding_constraint(
                    results[position], arguments[index].sharding
                )
            return results

        function.__name__ = re.sub(r"\W", "_", source.name, flags=re.ASCII)
        types = source.signature.argument_types()
        arguments = [
            jax.ShapeDtypeStruct(*kind, sharding=sharding)
            for kind, sharding in zip(types, shardings or [self.sharding] * len(types), strict=True)
        ]
        jitted = jax.jit(
            function,
            donate_argnums=source.signature.updated,
            keep_unused=True,
            out_shardings=None if shardings else self.sharding,
        )
        with pjrt.own_jax_settings(), jax.default_matmul_precision(self._matmul_precision()):
            return jitted.lower(*arguments)

    def _matmul_precision(self) -> str | None:
        if self.platform == "cpu":
            return None
        precisions = {"highest": "highest", "high": "tensorfloat32", "medium": "bfloat16"}
        return precisions[torch.get_float32_matmul_precision()]

    def compile(self, source: Source, shardings: Sequence[Any] | None = None) -> Executable:
        """Compile, or load from disk. Programs over several devices are not kept there."""
        started = time.perf_counter()
        lowered, identity = None, source.identity()
        if identity is None:
            lowered = self.lower(source, shardings)
            identity = lowered.as_text(), source.describe()
        options = xla_options.wanted(self.device.platform)
        machine = self.device.device_kind, self.device.id, self._matmul_precision(), _cpu_threads
        key = disk_cache.key_for(identity, source.signature, options, machine, shardings)
        if shardings is None and (found := self._load(key)):
            self.counters.disk_hits += 1
            stored = Executable(*found, key, time.perf_counter() - started, from_disk=True)
            return source.siblings.setdefault(stored.description.program, stored)
        lowered = lowered or self.lower(source, shardings)
        description = source.describe()
        program = disk_cache.key_for(lowered.as_text(), description, options, self.device.id)
        description = dataclasses.replace(description, program=program)
        self.counters.lowering_seconds += time.perf_counter() - started
        # Once Dynamo has made a size symbolic, the first shape comes back through a new graph.
        executable = source.siblings.get(program)
        if executable is None:
            compiled = self._run_xla(lowered)
            loaded, placed = compiled.runtime_executable(), shardings and compiled.output_shardings
            seconds = time.perf_counter() - started
            executable = Executable(loaded, description, key, seconds, False, placed)
        if shardings is None and not (executable.from_disk or pjrt.calls_python(lowered)):
            _store(key, executable)
        return source.siblings.setdefault(program, executable)

    def _run_xla(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        started = time.perf_counter()
        with pjrt.own_jax_settings():
            compiled = lowered.compile(xla_options.accepted(self.device))
        self.counters.compiles += 1
        self.counters.compile_seconds += time.perf_counter() - started
        return compiled

    def _load(self, key: str) -> tuple[pjrt.LoadedExecutable, Description] | None:
        entry = disk_cache.load(key)
        if entry is None:
            return None
        try:
            return pjrt.deserialize(entry[1], self.device), Description.from_json(entry[0])
        except jax.errors.JaxRuntimeError:
            return None  # XLA has its own idea of a compatible machine

    def retire(self, memory: Any) -> None:
        """Free memory once no other execution can be reading it. The caller is in flight."""
        if len(self.in_flight) > 1:
            self.retired.append(memory)

    def wait(self) -> None:
        """Calls return only when their results are ready, so this waits for other threads."""
        while self.in_flight:
            time.sleep(0.0005)


def _store(key: str, executable: Executable) -> None:
    if disk_cache.limit_bytes():
        disk_cache.store(key, executable.description.to_json(), pjrt.serialize(executable.loaded))


_executors: dict[Any, Executor] = {}
_start_lock = threading.Lock()
_cpu_threads: int | None = None
#: True in a child that was forked after XLA started. XLA's threads do not exist there.
forked = False


def started() -> list[Executor]:
    return list(_executors.values())


def for_device(device: pjrt.Device | None) -> Executor:
    """The executor of a JAX device; for None, that of this package's own CPU client."""
    if device not in _executors:
        with _start_lock:
            if device not in _executors:
                if not _executors and hasattr(os, "register_at_fork"):
                    os.register_at_fork(after_in_child=_mark_forked)
                _executors[device] = Executor(device or _start_cpu())
    return _executors[device]


def _mark_forked() -> None:
    global forked
    forked = True


def _start_cpu() -> pjrt.Device:
    with torch_sized_thread_pool():
        return pjrt.make_cpu_device()


@contextlib.contextmanager
def torch_sized_thread_pool() -> Iterator[None]:
    """XLA reads its thread count from the environment, once, when a client starts."""
    global _cpu_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    given = "PJRT_NPROC" in os.environ
    _cpu_threads = environment.integer(min(torch.get_num_threads(), cores or 1), "PJRT_NPROC")
    os.environ.setdefault("PJRT_NPROC", str(_cpu_threads))
    try:
        yield
    finally:
        if not given:
            del os.environ["PJRT_NPROC"]


def sync() -> None:
    """Wait until every device has finished its work."""
    for executor in [] if forked else started():
        executor.wait()
