"""torch-xla2's op registry, which it does not publish."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

from dynamo_xla.compat import operators
from dynamo_xla.compat.patching import do_nothing, replaced

#: torch-xla2 names these ops at its import, and newer versions of torch lack them.
_REMOVED_OPS = ("cholesky", "qr")
#: It takes their rules meanwhile, and is left out afterwards.
_STAND_IN = torch.ops.aten._print


@contextlib.contextmanager
def _removed_ops_named() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _REMOVED_OPS:
            if not hasattr(torch.ops.aten, name):
                setattr(torch.ops.aten, name, _STAND_IN)
                stack.callback(delattr, torch.ops.aten, name)
        yield


def jax_rules() -> Iterator[tuple[Any, Callable[..., Any]]]:
    variables = set(os.environ)
    try:
        # Its import would register a `jax` device with torch, after which Dynamo cannot trace.
        with (
            replaced(torch.utils, "rename_privateuse1_backend", do_nothing),
            replaced(torch.utils, "generate_methods_for_privateuse1_backend", do_nothing),
            replaced(torch, "_register_device_module", do_nothing),
            replaced(jax.config, "update", do_nothing),
            _removed_ops_named(),
        ):
            from torch_xla2.ops import jaten, ops_registry  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install dynamo-xla with its `xla2` extra to use torch-xla2's op table."
        ) from error
    finally:
        for added in os.environ.keys() - variables:
            del os.environ[added]
    for target, entry in ops_registry.all_aten_ops.items():
        if entry.is_jax_function and not entry.needs_env and target is not _STAND_IN:
            for op in operators.overloads_of(target):
                if isinstance(op, operators.OpOverload):
                    yield op, entry.func
