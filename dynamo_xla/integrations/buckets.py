"""`dynamo_xla.bucketed`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dynamo_xla.compat import capturing
from dynamo_xla.frontend.options import Options
from dynamo_xla.integrations import wrapping
from dynamo_xla.integrations.input_padding import Dims, InputPadding, checked_sizes
from dynamo_xla.training import compiled

_DEFAULT_SIZES = (16, 32, 64, 128, 256, 512)


def bucketed(
    fn: Any,
    dims: Dims | None = None,
    *,
    sizes: Sequence[int] | Mapping[str, Sequence[int]] = _DEFAULT_SIZES,
    pad_values: Mapping[str, float] | None = None,
    output_dims: Dims | None = None,
    in_place: bool = False,
) -> Any:
    """Compile `fn` so that inputs of many sizes share a few executables.

    Without `dims` and `pad_values` the padding is inside the graph, and results are eager's.

    Args:
        fn: a module or a function. It is compiled here unless it already is.
        dims: such as `{"x": {0: "batch"}}`, by argument name or dict key. These dimensions of the
            inputs are padded before the call, which `fn` can see, and the outputs are cut back.
        sizes: the buckets of a text's length; with `dims`, one list for all or a list per name.
        pad_values: by input name. The default is 0, and -100 for `labels`.
        output_dims: the same form as `dims`, by key or position. Without it, the first padded
            call also runs once in eager, unpadded, to learn which dimensions to cut.
        in_place: replace the module's `forward` and return the module itself.
    """
    plain, inner = compiled.uncompiled(fn), compiled.inside(fn)
    options = inner.options if inner else Options()
    module = plain if isinstance(plain, nn.Module) else None
    pads_inputs = dims is not None or bool(pad_values)
    buckets = not pads_inputs and {1: checked_sizes("length", sizes)}
    recipe = wrapping.Wrapping(dataclasses.replace(options, buckets=buckets))
    if pads_inputs:
        around = functools.partial(InputPadding, dims, sizes, pad_values or {}, output_dims)
        recipe = dataclasses.replace(recipe, around=around)
    if in_place:
        if module is None:
            raise TypeError("in_place=True needs a module, whose forward it replaces.")
        capturing.undo_module_compile(module)
        wrapping.compile_in_place(module if pads_inputs else wrapping.under_peft(module), recipe)
        return module
    run = recipe.applied_to(plain, module, None if inner or plain is fn else fn)

    @functools.wraps(getattr(plain, "forward", plain), updated=())
    @torch.compiler.disable(recursive=False)
    def padded(*args: Any, **kwargs: Any) -> Any:
        return run(args, kwargs)

    return padded
