"""A bundle's manifest. Every released format version must stay readable here."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import torch

FILE = "manifest.json"
FORMAT = "dynamo-xla bundle"
VERSION = 2
_KEYS = (
    *("files", "weights", "inputs", "outputs", "symbols", "arguments", "result"),
    *("updated", "random", "checks", "platforms"),
)
_MAX_BYTES = 64 << 20


class BundleError(ValueError):
    """The folder is not a bundle that this release can load."""


def is_bundle(folder: Path) -> bool:
    try:
        return _parse(folder).get("format") == FORMAT
    except BundleError:
        return any(folder.glob("program-*.stablehlo"))  # one whose manifest is damaged


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _parse(folder: Path) -> dict[str, Any]:
    try:
        with (folder / FILE).open("rb") as file:
            manifest = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise BundleError(f"{folder} is not a bundle: {FILE}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{FILE} is not valid JSON ({error})") from None
    return manifest if isinstance(manifest, dict) else {}


def damaged(folder: Path, how: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {how}. Copy or export it again.")


def out_of_reach(folder: Path, manifest: Mapping[str, Any], why: str) -> BundleError:
    # A manifest without `written_by` was written by this version.
    writer = manifest.get("written_by", {"jax": "0.10.2"})["jax"]
    return BundleError(
        f"jax {jax.__version__} cannot run the program in {folder}, which jax {writer} wrote: "
        f'{why}. Export the model again, or run: pip install "jax=={writer}"'
    )


def checksum(manifest: Mapping[str, Any]) -> str:
    """The hash of a manifest's content, which reformatting does not change."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def path_of(folder: Path, entry: Mapping[str, Any]) -> Path:
    """The path of a listed file. It is inside the folder, whatever the manifest says."""
    return folder / Path(entry["name"]).name


def read(folder: Path) -> dict[str, Any]:
    """The manifest, once it and every file that it lists have been verified."""
    manifest = _parse(folder)
    version = manifest.get("format_version")
    if manifest.get("format") != FORMAT or type(version) is not int or version < 1:
        raise BundleError(f"{folder} is not a bundle: {FILE} names no known format and version.")
    if version > VERSION:
        raise BundleError(
            f"The bundle {folder} has format version {version}, which is newer than the {VERSION} "
            "that this release reads. Upgrade dynamo-xla."
        )
    if manifest.get("sha256") != checksum(manifest) or not manifest.keys() >= set(_KEYS):
        raise damaged(folder, f"{FILE} has been changed")
    for entry in manifest["files"].values():
        path = path_of(folder, entry)
        if not path.is_file():
            raise damaged(folder, f"{path.name} is missing")
        if digest(path) != entry["sha256"]:
            raise damaged(folder, f"{path.name} does not match its checksum")
    if version == 1:  # it did not record what tracing had assumed
        manifest["guards"] = []
    return manifest


def encode_tree(value: Any, number: Callable[[Any], int | None]) -> Any:
    """Nested containers as JSON. `number` gives a tensor's position, and None for other leaves."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, encode_tree(item, number)] for key, item in value.items()]}
    elif isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [encode_tree(v, number) for v in value]
        }
    elif (position := number(value)) is not None:
        return {"tensor": position}
    elif value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    raise TypeError(
        f"A bundle cannot take or return a {type(value).__name__}. Use tensors, numbers, lists, "
        "tuples and dicts; for a transformers model, set config.use_cache = False."
    )


def decode_tree(tree: Any, tensors: list[torch.Tensor]) -> Any:
    ((kind, content),) = tree.items()
    if kind == "dict":
        return {key: decode_tree(item, tensors) for key, item in content}
    if kind in ("list", "tuple"):
        items = [decode_tree(item, tensors) for item in content]
        return items if kind == "list" else tuple(items)
    return tensors[content] if kind == "tensor" else content


def match_tree(tree: Any, value: Any, name: str) -> Iterator[tuple[int, Any]]:
    """The tensors in `value` by position. Raises if it is not built like the exported example."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        yield content, value
    elif kind == "constant":
        if isinstance(value, torch.Tensor) or value != content:
            raise ValueError(f"{name} was fixed at {content!r} when the model was exported.")
    else:
        items = content if kind == "dict" else list(enumerate(content))
        expected = Mapping if kind == "dict" else list | tuple
        if not isinstance(value, expected) or len(value) != len(items):  # type: ignore[arg-type]
            raise TypeError(
                f"{name} must be a {kind} of {len(items)} items, as when it was exported."
            )
        for key, item in items:
            yield from match_tree(item, value[key], f"{name}[{key!r}]")  # type: ignore[index]
