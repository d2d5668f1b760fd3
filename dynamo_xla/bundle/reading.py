"""Loading and calling an exported bundle."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from dynamo_xla import devices
from dynamo_xla.bundle import aten_graph, guards, program
from dynamo_xla.bundle import manifest as format_
from dynamo_xla.compat import jaxprs
from dynamo_xla.compiling.memory_cache import ExecutableCache
from dynamo_xla.compiling.source import Source
from dynamo_xla.dtypes import name_of
from dynamo_xla.executable import DataError, Description, Output, Signature
from dynamo_xla.frontend import select_placement
from dynamo_xla.frontend.options import Options
from dynamo_xla.kernels import launch
from dynamo_xla.layout import Layout
from dynamo_xla.lowering import context, support
from dynamo_xla.lowering.program import Program
from dynamo_xla.lowering.targets import WITH_KERNELS
from dynamo_xla.runtime import seeds
from dynamo_xla.runtime.launcher import Launcher

#: A program's results, and its checks as a `Description` has them.
_Lowered = tuple[Sequence[jax.Array], list[tuple[str, str, int]]]


def load(
    path: str | os.PathLike[str], *, device: str | None = None, kernels: bool = True
) -> "Bundle":
    """Open an exported bundle as a callable on CPU tensors. Needs none of the model's source."""
    return Bundle(Path(path), Options(device=device, kernels=kernels))


class Bundle:
    def __init__(self, folder: Path, options: Options) -> None:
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
        self._placement = select_placement.for_cpu_tensors(options)
        if (platform := self._placement.platform) not in manifest["platforms"]:
            raise format_.BundleError(
                f"The bundle {folder} is for {', '.join(manifest['platforms'])}, not {platform}. "
                "Pass `device`, or export it again with other `platforms`."
            )
        self._launchers = ExecutableCache()
        has_kernels = self._placement.target is WITH_KERNELS and "graph" in files
        self._graph = json.loads(files["graph"].read_bytes()) if has_kernels else None
        #: What a check's position stands for: those of the manifest, and then the graph's nodes.
        self._ops = [check["op"] for check in manifest["checks"]]
        self._ops += [node[0] for node in self._graph["nodes"]] if self._graph else []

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
            raise error.as_eager_error(self._ops[error.check[2]], None) from None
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

    def _checked_sizes(self, inputs: Sequence[Tensor]) -> dict[str, int]:
        """The value of each symbol. Raises ValueError for shapes that the bundle does not take."""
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
        return sizes

    def _compile(self, inputs: Sequence[Tensor]) -> Launcher:
        sizes, manifest = self._checked_sizes(inputs), self.manifest
        layouts = tuple(Layout.contiguous(t.dtype, t.shape) for t in (*self._weights, *inputs))
        weights = frozenset(range(len(self._weights)))
        signature = Signature(
            layouts, (), tuple(manifest["updated"]), int(manifest["random"]), weights
        )

        def function(*arrays: jax.Array) -> tuple[Sequence[jax.Array], Description]:
            arrays = (*arrays[:-1], arrays[-1][0]) if signature.seeds else arrays
            results, checks = self._on_kernels(arrays, layouts, sizes) or self._as_stored(arrays)
            shapes = [result.shape for result in results[len(signature.updated) :]]
            outputs = [
                Output.contiguous(output["dtype"], shape)
                for output, shape in zip(manifest["outputs"], shapes, strict=False)
            ]
            return results, Description(outputs, checks)

        identity = manifest["sha256"], self._placement.target.name, torch.get_default_dtype()
        source = Source(self._folder.resolve().name, signature, function, lambda: identity)
        try:
            return self._placement.launcher(source)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith(("NOT_FOUND", "UNIMPLEMENTED")):
                raise
            # Library calls, such as LAPACK's, are outside StableHLO's promise.
            raise format_.out_of_reach(self._folder, manifest, str(error)[:200]) from error

    def _as_stored(self, arrays: Sequence[jax.Array]) -> _Lowered:
        checks = [(c["error"], c["message"], i) for i, c in enumerate(self.manifest["checks"])]
        return self._program(*arrays), checks

    def _on_kernels(
        self, arrays: Sequence[jax.Array], layouts: Sequence[Layout], sizes: dict[str, int]
    ) -> _Lowered | None:
        """The stored graph, lowered anew. None unless a kernel then runs some of it."""
        graph = aten_graph.decode(self._graph, sizes) if self._graph else None
        if graph is None:
            return None
        manifest, draws = self.manifest, len(support.random_ops(graph))
        checks: list[tuple[str, str, int]] = []
        dense = [Layout.contiguous(torch.uint8, [1] * len(x["shape"])) for x in manifest["outputs"]]
        lower = Program(graph, layouts, (), manifest["updated"], dense, WITH_KERNELS, exported=True)

        def run(*given: jax.Array) -> Sequence[jax.Array]:
            seeds = [context.mixed_seed(given[-1], jnp.arange(draws))] if draws else []
            results = lower(*given[: len(layouts)], *seeds)
            checks.extend(
                (c.error, c.message, len(manifest["checks"]) + c.node) for c in results.checks
            )
            return results.arrays

        traced = jax.make_jaxpr(run)(*arrays)
        targets = (str(equation.params.get("target_name")) for equation in traced.eqns)
        if not any(target.startswith(launch.PREFIX) for target in targets):
            return None
        return jaxprs.as_function(traced)(*arrays), checks
