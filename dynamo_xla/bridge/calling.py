"""`call_jax`: a JAX function on trees of tensors."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from dynamo_xla import devices
from dynamo_xla.bridge.fingerprints import fingerprint
from dynamo_xla.bridge.jax_op import Function, call_jax_op
from dynamo_xla.compat import guarding, modes, pytree

#: The functions that graphs refer to. Dynamo keeps its graphs for good.
_in_graphs: list[Function] = []
#: On each thread: the function being called, and the structure of its results.
_call = threading.local()


class _Kinds:
    """The types of containers, by name. Dynamo can guard on them here, but not in a constant."""


def call_jax(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Call a JAX function on tensors, with gradients. In compiled code it joins the executable.

    Args:
        fn: a pure function of JAX arrays, which returns arrays in tuples, lists and dicts.
        args: its arguments. Tensors at any depth become arrays; all else is passed as it is.
        kwargs: likewise.
    """
    if not callable(fn) or not isinstance(args, (tuple, list)):  # for Dynamo
        raise TypeError(
            "call_jax takes a function, and its arguments as a tuple: call_jax(fn, (x,))."
        )
    if type(fn) is functools.partial:  # Dynamo cannot make a constant of every one
        return call_jax(fn.func, (*fn.args, *args), {**fn.keywords, **(kwargs or {})})
    given = tuple(args), dict(kwargs or {})
    tensors = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]
    template = pytree.tree_map(_without_tensors, given)
    guarding.guard_on((fn, template), _described)
    results = call_jax_op(tensors, _registered())
    return _filled(_structure(), results)


def _filled(structure: Any, results: Sequence[Tensor]) -> Any:
    """Not `tree_map`, for which Dynamo would try to guard on a constant."""
    if structure is None or isinstance(structure, int):
        return None if structure is None else results[structure]
    kind_name, names, members = structure
    kind, values = getattr(_Kinds, kind_name), [_filled(member, results) for member in members]
    if names is not None:
        return kind(zip(names, values, strict=True))
    return kind(values) if kind in (tuple, list) else kind(*values)


def _without_tensors(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return ...
    return (
        guard_scalar(leaf) if isinstance(leaf, (int, float, torch.SymInt, torch.SymFloat)) else leaf
    )


def _described(call: Any) -> Any:
    return jax.config.jax_enable_x64, fingerprint(call)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result
def _registered() -> str:
    fn, template = vars(guarding.last).pop("value")

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        rest = iter(arrays)
        args, kwargs = pytree.tree_map(lambda leaf: next(rest) if leaf is ... else leaf, template)
        results, _call.structure = jax.tree.flatten(fn(*args, **kwargs))
        return [*map(jnp.asarray, results)]

    devices.start_jax()
    _call.function = Function(flat, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    if guarding.last.is_traced or modes.has_dispatch_modes():
        _in_graphs.append(_call.function)
    return _call.function.key


@torch.compiler.assume_constant_result
def _structure() -> Any:
    """The results of the last call, with each array's position in its place."""
    del _call.function
    return _as_tuples(jax.tree.unflatten(_call.structure, range(_call.structure.num_leaves)))


def _as_tuples(tree: Any) -> Any:
    if tree is None or isinstance(tree, int):
        return tree
    setattr(_Kinds, kind_name := f"kind{id(type(tree))}", type(tree))
    if isinstance(tree, dict):
        return kind_name, tuple(tree), tuple(map(_as_tuples, tree.values()))
    if isinstance(tree, tuple | list):
        return kind_name, None, tuple(map(_as_tuples, tree))
    raise TypeError(f"Return arrays in tuples, lists and dicts, not in a {type(tree).__name__}.")
