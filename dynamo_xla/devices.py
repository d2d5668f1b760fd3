"""The devices that XLA compiles for and runs on, each started at its first use."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import jax
import torch

from dynamo_xla import environment
from dynamo_xla.compat import pjrt

_PLUGINS = {"cuda": '"jax[cuda13]"', "rocm": '"jax[rocm7-local]"', "tpu": '"jax[tpu]"'}


class Device:
    def __init__(self, in_jax: pjrt.JaxDevice) -> None:
        self.in_jax = in_jax
        self.platform = "cuda" if in_jax.platform == "gpu" else in_jax.platform
        self.sharding = jax.sharding.SingleDeviceSharding(in_jax)
        #: Held while an execution writes to its inputs, and while a storage moves.
        self.state_lock = threading.RLock()


_started: dict[pjrt.JaxDevice | None, Device] = {}
_start_lock = threading.Lock()
#: The size of XLA's thread pool, which executables are compiled for.
cpu_threads: int | None = None
#: True in a child that was forked after XLA started. XLA's threads do not exist there.
forked = False


def own_cpu() -> Device:
    """The CPU, on a PJRT client that is separate from the one that the user's JAX starts."""
    return of(None)


def of(in_jax: pjrt.JaxDevice | None) -> Device:
    if in_jax not in _started:
        with _start_lock:
            if not _started and hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=_mark_forked)
            if in_jax not in _started:
                with _start_settings():
                    _started[in_jax] = Device(in_jax or pjrt.make_cpu_device())
    return _started[in_jax]


def named(name: str) -> Device:
    """One of JAX's devices, by a name such as `cuda`, `cuda:1` or `tpu`."""
    platform, _, index = name.partition(":")
    platform = "cuda" if platform == "gpu" else platform
    try:
        with _start_lock, _start_settings():
            found = jax.local_devices(backend=platform)
    except RuntimeError as error:
        plugin = _PLUGINS.get(platform)
        fix = f"Run: pip install {plugin}" if plugin else "Known platforms: cpu, cuda, rocm, tpu."
        raise RuntimeError(f"JAX has no platform {platform!r} on this machine. {fix}") from error
    # A GPU goes by CUDA's own number, as in torch. JAX may have been told to see only some.
    numbered = {
        str(d.local_hardware_id if platform == "cuda" else n): d for n, d in enumerate(found)
    }
    if index and index not in numbered:
        raise RuntimeError(f"There is no device {name!r}: {platform} has {len(found)}.")
    return of(numbered[index] if index else found[0])


@functools.cache
def start_jax() -> None:
    """Start JAX's own backends with our settings, before a call that would start them without."""
    with _start_lock, _start_settings():
        jax.devices()


def _mark_forked() -> None:
    global forked
    forked = True


@contextlib.contextmanager
def _start_settings() -> Iterator[None]:
    """Set the environment variables that XLA reads when a client starts.

    The user's own values win.
    """
    global cpu_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = environment.integer(min(torch.get_num_threads(), cores or 1), "PJRT_NPROC")
    cpu_threads = cpu_threads or threads
    # JAX would otherwise take most of a GPU's memory at start-up, and starve torch.
    wanted = {"PJRT_NPROC": str(threads), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        wanted["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    added = wanted.keys() - os.environ.keys()
    os.environ.update({name: wanted[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
