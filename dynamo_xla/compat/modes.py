"""Dispatch modes, fake tensors, and getting out from under both."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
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


@contextlib.contextmanager
def quiet_fake_mode() -> Iterator[None]:
    """A fake mode for calls that may fail. torch would log each failure with its traceback."""
    log = logging.getLogger("torch._subclasses.fake_tensor")

    def from_other_threads(record: logging.LogRecord, own: int = threading.get_ident()) -> bool:
        return record.thread != own

    log.addFilter(from_other_threads)
    try:
        with fake_mode():
            yield
    finally:
        log.removeFilter(from_other_threads)


def dispatches_itself(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass with a `__torch_dispatch__`, as a DTensor is."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether a real or fake tensor is dense, and neither a subclass nor under `torch.func`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
        and is_dense
        and not is_wrapped
    )


def fake_mode_of(example: torch.Tensor) -> FakeTensorMode:
    return example.fake_mode  # type: ignore[attr-defined]


def is_being_traced() -> bool:
    """Whether Dynamo or `torch.export` is tracing on this thread."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_exporting()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )
