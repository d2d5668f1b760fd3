"""Loading and calling an exported bundle."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from dynamo_xla import devices
from dynamo_xla.bundle import guards, program
from dynamo_xla.bundle import manifest as format_
from dynamo_xla.compiling.memory_cache import ExecutableCache
from dynamo_xla.compiling.source import Source
from dynamo_xla.dtypes import name_of
from dynamo_xla.executable import DataError, Description, Output, Signature
from dynamo_xla.frontend import select_placement
from dynamo_xla.frontend.options import Options
from dynamo_xla.layout import Layout
from dynamo_xla.runtime import seeds
from dynamo_xla.runtime.launcher import Launcher


def load(path: str | os.PathLike[str], *, device: str | None = None) -> "Bundle":
    """Open an exported bundle as a callable on CPU tensors. Needs none of the model's source."""
    return Bundle(Path(path), device)


class Bundle:
    def __init__(self, folder: Path, device: str | None) -> None:
        #: The manifest, as docs/export.md describes it.
        self.manifest = manifest = format_.read(folder)
        files = {role: format_.path_of(folder, entry) for role, entry in manifest["files"].items()}
        self._folder = folder
        stored = load_file(files["weights"])
        with torch.inference_mode(False):
            self._weights = [stored[name].clone() for name in manifest["weights"]]  # now aligned
        devices.start_jax()
        try:
            self._program = program.read(files["program"].read_bytes(), manifest, self._weights)
        except ValueError as error:
            raise format_.out_of_reach(folder, manifest, str(error)) from error
        self._placement = select_placement.for_cpu_tensors(Options(device=device))
        if (platform := self._placement.platform) not in manifest["platforms"]:
            raise format_.BundleError(
                f"The bundle {folder} is for {', '.join(manifest['platforms'])}, not {platform}. "
                "Pass `device`, or export it again with other `platforms`."
            )
        self._launchers = ExecutableCache()

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.manifest["weights"], self._weights, strict=True))

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if devices.forked:
            raise RuntimeError("XLA cannot run in a forked child. Use the 'spawn' start method.")
        given = self._tensors(args, kwargs)
        inputs = [tensor.detach().resolve_conj().resolve_neg().contiguous() for tensor in given]
        key = tuple(tensor.shape for tensor in inputs)
        launcher = self._launchers.hit(key) or self._launchers.fill(
            key, lambda: self._compile(inputs)
        )
        seed = np.array(seeds.draw(torch.device("cpu"), 1)) if self.manifest["random"] else None
        try:
            outputs = launcher([*self._weights, *inputs], (), seed)
        except DataError as error:
            raise error.as_eager_error(
                self.manifest["checks"][error.check[2]]["op"], None
            ) from None
        for index in self.manifest["updated"]:
            position = index - len(self._weights)
            if position >= 0 and inputs[position].data_ptr() != given[position].data_ptr():
                given[position].detach().copy_(inputs[position])
        return format_.decode_tree(self.manifest["result"], outputs)

    def _tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        trees = dict(self.manifest["arguments"])
        named = dict(zip(trees, args, strict=False)) | kwargs
        constants = {name for name, tree in trees.items() if "constant" in tree}
        if len(named) != len(args) + len(kwargs) or named.keys() | constants != trees.keys():
            raise TypeError(f"The bundle takes the arguments {', '.join(trees)}, once each.")
        found = dict(pair for n, v in named.items() for pair in format_.match_tree(trees[n], v, n))
        for position, expected in enumerate(self.manifest["inputs"]):
            tensor = found[position]
            if not (
                isinstance(tensor, Tensor)
                and tensor.is_cpu
                and name_of(tensor.dtype) == expected["dtype"]
            ):
                raise TypeError(f"{expected['name']} must be a CPU tensor of {expected['dtype']}.")
        return [found[position] for position in range(len(found))]

    def _check_shapes(self, inputs: Sequence[Tensor]) -> None:
        sizes: dict[str, int] = {}
        names: dict[str, str] = {}
        for tensor, expected in zip(inputs, self.manifest["inputs"], strict=True):
            fits = tensor.dim() == len(expected["shape"])
            for dim, (size, wanted) in enumerate(
                zip(tensor.shape, expected["shape"], strict=False)
            ):
                if isinstance(wanted, int) or not (solved := guards.solve(wanted, size)):
                    fits &= size == wanted
                    continue
                symbol, value = solved
                limits = self.manifest["symbols"][symbol]
                fits &= sizes.setdefault(symbol, value) == value
                fits &= limits["min"] <= value <= (limits["max"] or value)
                names.setdefault(wanted, f"{expected['name']}.shape[{dim}]")
            if not fits:
                raise ValueError(
                    f"{expected['name']} has shape {list(tensor.shape)}, but the bundle takes "
                    f"{expected['shape']}"
                    + (f" with {self.manifest['symbols']}." if sizes else ".")
                )
        for guard in self.manifest["guards"]:
            if not guards.holds(guard, sizes):
                raise ValueError(
                    f"The bundle holds the model's path for {guards.in_words(guard, names)} only, "
                    f"which the shapes {[list(x.shape) for x in inputs]} do not meet. Export "
                    "another bundle with an example of these shapes."
                )

    def _compile(self, inputs: Sequence[Tensor]) -> Launcher:
        self._check_shapes(inputs)
        manifest = self.manifest
        layouts = tuple(Layout.contiguous(t.dtype, t.shape) for t in (*self._weights, *inputs))
        weights = frozenset(range(len(self._weights)))
        signature = Signature(
            layouts, (), tuple(manifest["updated"]), int(manifest["random"]), weights
        )
        checks = [(c["error"], c["message"], i) for i, c in enumerate(manifest["checks"])]

        def function(*arrays: jax.Array) -> tuple[Sequence[jax.Array], Description]:
            results = (
                self._program(*arrays[:-1], arrays[-1][0])
                if signature.seeds
                else self._program(*arrays)
            )
            shapes = [result.shape for result in results[len(signature.updated) :]]
            outputs = [
                Output.contiguous(output["dtype"], shape)
                for output, shape in zip(manifest["outputs"], shapes, strict=False)
            ]
            return results, Description(outputs, checks)

        source = Source(
            self._folder.resolve().name, signature, function, lambda: manifest["sha256"]
        )
        try:
            return self._placement.launcher(source)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(("NOT_FOUND", "UNIMPLEMENTED")):
                raise
            # Library calls, such as LAPACK's, are outside StableHLO's promise.
            raise format_.out_of_reach(self._folder, manifest, str(error)[:200]) from error
