"""Compiling with few buckets, for inputs of many sizes."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dynamo_xla import api
from dynamo_xla.compat import capturing
from dynamo_xla.frontend.options import Options
from dynamo_xla.integrations import wrapping

_DEFAULT_SIZES = (16, 32, 64, 128, 256, 512)


def bucketed(
    fn: Any,
    dims: Mapping[str, Mapping[int, str]] | None = None,
    *,
    sizes: Sequence[int] | Mapping[str, Sequence[int]] = _DEFAULT_SIZES,
    in_place: bool = False,
) -> Any:
    """Compile `fn` so that inputs of many sizes share a few executables.

    The padding is inside the graph, so results are eager's.

    Args:
        fn: a module or a function. It is compiled here unless it already is.
        dims: the dimensions that change, by argument name or dict key, each with a name, such as
            `{"x": {0: "rows"}}`. The default is a text's length, dimension 1.
        sizes: the buckets, as one list or as a list for each name in `dims`.
        in_place: replace the module's `forward`, and return the module itself.
    """
    plain, inner = api.uncompiled(fn), api.inside(fn)
    module = plain if isinstance(plain, nn.Module) else None
    by_input = {
        name: {dim: _buckets_of(label, sizes) for dim, label in labels.items()}
        for name, labels in (dims or {}).items()
    }
    buckets = bool(dims) or {1: _buckets_of("length", sizes)}
    options = dataclasses.replace(inner.options if inner else Options(), buckets=buckets)
    recipe = wrapping.Wrapping(options, buckets_by_input=by_input)
    if in_place:
        if module is None:
            raise TypeError("in_place=True needs a module, whose forward it replaces.")
        capturing.undo_module_compile(module)
        wrapping.compile_in_place(module if dims else wrapping.under_peft(module), recipe)
        return module
    run = recipe.applied_to(plain, module, None if inner or plain is fn else fn)

    @functools.wraps(getattr(plain, "forward", plain), updated=())
    @torch.compiler.disable(recursive=False)
    def padded(*args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs)

    return padded


def _buckets_of(label: str, sizes: Any) -> list[int]:
    own = sizes.get(label) if isinstance(sizes, Mapping) else sizes
    if not (own and all(type(size) is int and size > 0 for size in own)):
        raise ValueError(f"The sizes for {label!r} must be positive whole numbers, not {own!r}.")
    return sorted(own)
