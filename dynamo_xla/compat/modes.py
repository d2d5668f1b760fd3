"""Dispatch modes, fake tensors, and getting out from under both."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

has_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
innermost_mode = _python_dispatch._get_current_dispatch_mode
no_dispatch_modes = _python_dispatch._disable_current_modes


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Leave every mode that the caller is in: dispatch, function, autocast, grad, functorch."""
    with (
        no_dispatch_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def fake_mode() -> FakeTensorMode:
    # Without a meta kernel an op would run for real, on zeros.
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def fake_mode_of(example: torch.Tensor) -> FakeTensorMode:
    return example.fake_mode  # type: ignore[attr-defined]


def is_being_traced() -> bool:
    """By Dynamo or by `torch.export`, on this thread."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_exporting()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )
