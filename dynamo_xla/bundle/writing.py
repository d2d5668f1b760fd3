"""Writing a model as a bundle, without damaging an earlier one."""

import contextlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import nn

from dynamo_xla.api import uncompiled
from dynamo_xla.bundle import manifest as format_
from dynamo_xla.bundle.tracing import Traced, trace
from dynamo_xla.compat import jaxprs

_FILES = {"program": ".stablehlo", "weights": ".safetensors", "task": ".zip", "graph": ".json"}
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    *,
    platforms: Sequence[str] = ("cpu",),
) -> None:
    """Write `model` to the folder `path`, as StableHLO, safetensors weights and a manifest.

    Args:
        args: example inputs: a tuple, or a dict of keyword arguments.
        dynamic_shapes: as for `torch.export.export`.
        platforms: those that the program is lowered for.
    """
    export_with_task(uncompiled(model), args, Path(path), dynamic_shapes, platforms, None)


def export_with_task(
    model: nn.Module,
    args: Any,
    folder: Path,
    dynamic_shapes: Any,
    platforms: Sequence[str],
    task: bytes | None,
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"export takes an nn.Module, not {type(model).__name__}.")
    if isinstance(platforms, str) or not platforms or not set(platforms) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be a list with some of: {', '.join(_PLATFORMS)}.")
    if folder.exists() and not (
        folder.is_dir() and (format_.is_bundle(folder) or not any(folder.iterdir()))
    ):
        raise FileExistsError(f"{folder} exists and is not a bundle. Choose a new or empty folder.")
    args = (args,) if isinstance(args, torch.Tensor) else args
    traced = trace(model, args, dynamic_shapes, tuple(platforms))
    folder.parent.mkdir(parents=True, exist_ok=True)
    home = folder if folder.exists() else folder.parent
    with tempfile.TemporaryDirectory(prefix=".export-", dir=home) as scratch:
        staged = Path(scratch) / "bundle"
        staged.mkdir()
        _write(traced, task, staged)
        if home is folder:
            _replace(folder, staged)
        else:
            staged.rename(folder)


def _write(traced: Traced, task: bytes | None, folder: Path) -> None:
    if task is not None:
        (folder / "task").write_bytes(task)
    if traced.aten_graph is not None:
        (folder / "graph").write_text(json.dumps(traced.aten_graph, separators=(",", ":")))
    (folder / "program").write_bytes(jaxprs.widely_readable(traced.exported).serialize())
    dense = torch.contiguous_format
    weights = {
        k: w.detach().to("cpu", copy=True, memory_format=dense) for k, w in traced.weights.items()
    }
    save_file(weights, folder / "weights")
    os.chmod(
        folder / "weights", (folder / "program").stat().st_mode
    )  # safetensors ignores the umask
    files = {}
    for role, suffix in _FILES.items():
        if not (folder / role).exists():
            continue
        digest = format_.digest(folder / role)
        files[role] = {"name": f"{role}-{digest[:16]}{suffix}", "sha256": digest}
        (folder / role).rename(folder / files[role]["name"])
    manifest = {"format": format_.FORMAT, "format_version": format_.VERSION, "files": files}
    manifest |= traced.description
    manifest["written_by"] = {"jax": jax.__version__, "torch": str(torch.__version__)}
    manifest["sha256"] = format_.checksum(manifest)
    (folder / format_.FILE).write_text(json.dumps(manifest, indent=1) + "\n")
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _replace(folder: Path, staged: Path) -> None:
    """Move a finished bundle into place.

    Files are named by content, so the old bundle stays whole until its manifest is replaced.
    """
    with FileLock(folder / ".lock"):
        names = sorted(
            (path.name for path in staged.iterdir()), key=lambda name: name == format_.FILE
        )
        for name in names:
            (staged / name).replace(folder / name)
        for role, suffix in _FILES.items():
            for path in folder.glob(f"{role}-{'[0-9a-f]' * 16}{suffix}"):
                if path.name not in names:
                    with contextlib.suppress(OSError):
                        path.unlink()
