"""Finding the calls that eager refuses, by making them in eager on small tensors.

Tracing checks little besides shapes. It lets through mixed dtypes in a matmul, a fill value that
its tensor cannot hold, and many other bad arguments. Only eager's own kernels know them all.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from dynamo_xla.compat import graphs, modes, operators, pytree, symints
from dynamo_xla.lowering import nodes

#: In elements. A call larger than `_SMALL` is tried shrunk first; one past `_AFFORDABLE` only so.
_SMALL, _AFFORDABLE = 1 << 14, 1 << 25
#: Sizes up to this one are never shrunk: they are often a kernel's or a rank's, and must match.
_KEPT_SIZE = 8
#: The ops that are tried on a GPU. In others, made-up data could trip a fatal device assertion.
_SAFE_ON_A_GPU = ("mm", "matmul", "linear", "conv", "fill", "full", "pool", "norm", "einsum")


@dataclass(frozen=True)
class _Spec:
    """What a trial keeps of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def refused_call(module: GraphModule, example_key: str) -> Node | None:
    """Return the first call of a graph that eager seems to refuse, whatever its tensors hold.

    `example_key` is where `Node.meta` has the traced values.
    """
    tried: set[str] = set()
    with modes.no_dispatch_modes(), torch.no_grad():
        for node, function in graphs.torch_calls(module):
            args, kwargs = torch.fx.map_arg(
                (node.args, node.kwargs), lambda n: n.meta.get(example_key, n)
            )
            described = _described((args, kwargs), symints.size_hint)
            key = repr((node.target, described, graphs.autocast_state()))
            if described is not None and key not in tried:
                tried.add(key)
                if _is_safe(node, described) and error_of(function, *described):
                    return node
    return None


def _is_safe(node: Node, described: Any) -> bool:
    devices = [getattr(x, "device", x) for x in pytree.tree_leaves(described)]
    kinds = {x.type for x in devices if isinstance(x, torch.device)}
    if kinds <= {"cpu"}:
        return True
    name = nodes.op_name(node)
    return "cuda" in kinds and torch.cuda.is_available() and any(x in name for x in _SAFE_ON_A_GPU)


def _described(arguments: Any, concrete: Callable[[Any], Any]) -> Any:
    """Replace tensors by specs, and symbolic numbers by values. None if that loses too much."""
    unfit = []

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor) and modes.is_plain_tensor(value):
            return _Spec(tuple(map(concrete, value.shape)), value.dtype, value.device)
        if isinstance(value, Tensor | Node | torch.Generator):
            unfit.append(value)
        return concrete(value)

    described = torch.fx.node.map_aggregate(arguments, describe)
    return None if unfit else described


def error_of(function: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """Return what eager raises for a call whose tensors are given as specs, or None."""
    specs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, _Spec)]
    trials = [(args, kwargs)]
    if sum(math.prod(spec.shape) for spec in specs) > _SMALL:
        large = sorted({size for spec in specs for size in spec.shape if size > _KEPT_SIZE})
        smaller = {size: rank for rank, size in enumerate(large, _KEPT_SIZE + 1)}
        trials.insert(0, _shrunk((args, kwargs), smaller))
    error = None
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(_gpus(specs)):
        for trial in (each for each in trials if _is_affordable(function, each)):
            # An error that the data decides, such as a zero divisor, differs between the two.
            error = _raised(function, trial, 0)
            if error is None or error != _raised(function, trial, 1):
                return None
    return error


def _gpus(specs: list[_Spec]) -> list[int]:
    return [*{spec.device.index for spec in specs if spec.device.type == "cuda"}]


def _shrunk(value: Any, smaller: Mapping[int, int]) -> Any:
    """Replace large sizes by small ones, in tensors and in lists of sizes.

    Equal sizes stay equal, and unequal ones keep their order.
    """
    if isinstance(value, _Spec):
        return _Spec(_shrunk(value.shape, smaller), value.dtype, value.device)
    if isinstance(value, Mapping):
        return {key: _shrunk(item, smaller) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if all(type(item) is int for item in value):
        return tuple(smaller.get(size, size) for size in value)
    items = [_shrunk(item, smaller) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _called(function: Callable[..., Any], trial: Any, fill: int) -> Any:
    def made(spec: Any) -> Any:
        if not isinstance(spec, _Spec):
            return spec
        return torch.full(spec.shape, fill, dtype=spec.dtype, device=spec.device)

    args, kwargs = torch.fx.node.map_aggregate(trial, made)
    return (args, kwargs), function(*args, **kwargs)


def _is_affordable(function: Callable[..., Any], trial: Any) -> bool:
    """Whether the trial is small enough, and passes tracing's checks as the true call did."""
    try:
        with modes.quiet_fake_mode():
            tensors = nodes.tensors_in(pytree.tree_leaves(_called(function, trial, 0)))
    except Exception:  # shrinking has broken it
        return False
    return sum(tensor.numel() for tensor in tensors) <= _AFFORDABLE


def _raised(function: Callable[..., Any], trial: Any, fill: int) -> str | None:
    try:
        _called(function, trial, fill)
    except torch.linalg.LinAlgError:  # a matrix of equal elements is singular
        return None
    except Exception as error:
        if operators.is_missing_kernel(error) or operators.is_about_contents(error):
            return None  # no fault of the true arguments
        return f"{type(error).__name__}: {error}"
    return None


def op_error(node: Node, **changed: Any) -> str | None:
    """Return what eager raises for an ATen node, with some arguments replaced by name."""
    args, kwargs = nodes.example([node.args, node.kwargs])
    described = _described(
        operators.with_changes(node.target, args, kwargs, changed), symints.size_hint
    )
    if described is None or not _is_safe(node, described):
        return None
    with modes.plain_torch():
        return error_of(node.target, *described)  # type: ignore[arg-type]


def changing_scalars(node: Node) -> Iterator[tuple[str, float, float]]:
    """Yield each scalar argument that changes between calls and can overflow, with its range."""
    results = nodes.tensors_in(nodes.example(node))
    if not results or not isinstance(node.target, operators.OpOverload):
        return
    given = nodes.named_arguments(node)
    for name in operators.scalar_arguments(node.target):
        if isinstance(value := given.get(name), Node) and nodes.is_number(value):
            is_integer = isinstance(nodes.example(value), int | torch.SymInt)
            if limits := _range_of(node, name, results[0].dtype, is_integer):
                yield name, limits[0], limits[1]


def _range_of(node: Node, name: str, dtype: torch.dtype, is_integer: bool) -> Any:
    if dtype == torch.bool or dtype.is_complex or dtype.itemsize == 8:
        return None
    limits: Any = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    if is_integer and limits.max >= 2**63:
        return None

    def overflows(value: float) -> bool:
        error = op_error(node, **{name: int(value) if is_integer else float(value)})
        return "overflow" in (error or "")

    # An unsigned type may take a negative integer, which wraps.
    lows = [low for low in (limits.min, -limits.max) if overflows(low * 2 - 2)]
    low, high = max(lows, default=-math.inf), limits.max if overflows(limits.max * 2) else math.inf
    return None if (low, high) == (-math.inf, math.inf) else (low, high)
