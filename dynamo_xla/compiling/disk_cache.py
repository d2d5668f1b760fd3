"""Executables and kernels on disk. An entry is machine code, so the folder must be private."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import stat
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import llvmlite
import platformdirs
import torch

from dynamo_xla import environment
from dynamo_xla.errors import warn_once

_MAGIC = b"dynamo-xla executable 1\n"
#: The kinds of file, by suffix.
EXECUTABLE, KERNEL, STEPS, _PARTIAL = ".xla", ".kernel", ".steps", ".partial"
_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 2048
_ABANDONED_SECONDS = 3600

#: Bytes that may still be written to a folder before its size is looked at again.
_headroom: dict[Path, int] = {}


def folder() -> Path:
    chosen = os.environ.get("DYNAMO_XLA_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("dynamo-xla")


def limit_bytes() -> int:
    return environment.integer(_DEFAULT_MEGABYTES, "DYNAMO_XLA_CACHE_SIZE_MB") * 2**20


def key_for(*parts: object) -> str:
    """A hash of `parts` and of everything else that shapes an executable."""
    text = repr((_installation(), os.environ.get("XLA_FLAGS"), parts))
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _installation() -> tuple[str, ...]:
    sources = hashlib.sha256()
    package = Path(__file__).parent.parent
    for path in sorted({*package.rglob("*.py"), *(package / "lowering").rglob("*.py")}):
        sources.update(path.read_bytes())
    versions = torch.__version__, jax.__version__, jaxlib.version.__version__, llvmlite.__version__
    capability = torch.backends.cpu.get_cpu_capability()  # decides how torch packs 4-bit weights
    return sources.hexdigest(), *versions, platform.machine(), _cpu_features(), capability


def _cpu_features() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.node()  # features unknown: never share entries with another machine
    return "".join(sorted({x for x in lines if x.startswith(("flags", "Features", "model name"))}))


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _usable_folder() -> Path | None:
    if limit_bytes() == 0:
        return None
    path = folder()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return path
        _give_up(path, f"other users can write to it. Run `chmod go-w {path}`")
    except OSError as error:
        _give_up(path, error.strerror)
    return None


def _give_up(path: Path, reason: str | None) -> None:
    warn_once(
        ("disk cache", path),
        f"executables are not being saved in {path}: {reason}. "
        "Set DYNAMO_XLA_CACHE_DIR to use another folder.",
    )


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def load(key: str, kind: str = EXECUTABLE) -> tuple[Any, bytes] | None:
    """The description and the content, or None if the entry is missing or damaged."""
    directory = _usable_folder()
    if directory is None:
        return None
    path = directory / f"{key}{kind}"
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())) or file.read(len(_MAGIC)) != _MAGIC:
                return None
            digest, body = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    description, _, content = body.partition(b"\n")
    return json.loads(description), content


def touch(key: str, kind: str) -> bool:
    """Mark an entry as used, and return whether it exists."""
    try:
        os.utime(folder() / f"{key}{kind}")
    except OSError:
        return False
    return True


def store(key: str, description: Any, content: bytes, kind: str = EXECUTABLE) -> None:
    directory = _usable_folder()
    if directory is None:
        return
    body = json.dumps(description).encode() + b"\n" + content
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=directory)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_MAGIC + _digest(key, body) + body)
        os.replace(partial, directory / f"{key}{kind}")
        _headroom[directory] = _headroom.get(directory, 0) - len(body)
        if _headroom[directory] < 0:
            _evict(directory)
    except OSError as error:
        _give_up(directory, error.strerror)
        if partial is not None:
            with contextlib.suppress(OSError):
                os.unlink(partial)


def entries(*kinds: str) -> list[tuple[Path, os.stat_result]]:
    """The cache's files of these kinds, least recently used first."""
    found = []
    for path in (path for kind in kinds for path in folder().glob(f"*{kind}")):
        with contextlib.suppress(OSError):  # another process may be evicting too
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def _evict(directory: Path) -> None:
    stored, limit = entries(EXECUTABLE, KERNEL, STEPS), limit_bytes()
    total = sum(status.st_size for _, status in stored)
    for path, status in stored:
        if total > limit:
            path.unlink(missing_ok=True)
            total -= status.st_size
    for path, status in entries(_PARTIAL):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    # Other processes write here too, so look again well before the limit.
    _headroom[directory] = (limit - total) // 8


def clear() -> int:
    """Empty the cache, and return the number of executables removed."""
    stored = entries(EXECUTABLE)
    for path, _ in stored + entries(KERNEL, STEPS, _PARTIAL):
        path.unlink(missing_ok=True)
    return len(stored)
