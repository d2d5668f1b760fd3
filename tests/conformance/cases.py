"""The entries of torch's `op_db`, `module_db` and `optim_db`, as calls to compare."""

import copy
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tests import hardware

DTYPES = "float32 float64 bfloat16 float16 int64 int32 uint8 bool complex64".split()  # noqa: SIM905

#: Kinds made from the ordinary samples: with bad types and numbers, and with numbers from sizes.
GENERATED = "spoiled", "sized"
_RULER = 11


@dataclass
class Call:
    function: Callable
    args: tuple
    kwargs: dict
    #: Reduces an output to the part whose gradient is well defined.
    differentiable_part: Callable = lambda output: output

    def fresh(self, convert=lambda tensor: tensor):
        """A copy that shares no memory, since ops may write to their inputs."""
        is_module = isinstance(self.function, torch.nn.Module)
        function = copy.deepcopy(self.function) if is_module else self.function
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: convert(_same_layout(t)), (self.args, self.kwargs)
        )
        return Call(function, args, kwargs, self.differentiable_part)


def _same_layout(tensor):
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    storage = tensor.untyped_storage().clone()
    twin = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.requires_grad_(tensor.requires_grad)


@functools.cache
def entries():
    from torch.testing._internal import common_methods_invocations as ops
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    # It reseeds around each random op, which is a graph break and hides the randomness.
    ops.wrapper_set_seed = _call_directly
    found = {op.full_name: op for op in ops.op_db}
    assert len(found) == len(ops.op_db)
    return (
        found
        | {f"module:{module.name}": module for module in module_db}
        | {f"reference:{name}": op for name, op in found.items() if op.reference_inputs_func}
        | {f"errors:{name}": op for name, op in found.items() if op.error_inputs_func}
        | {f"{kind}:{name}": op for kind in GENERATED for name, op in found.items()}
        | {f"optimizer:{each.optim_cls.__name__}": each for each in optim_db}
    )


def kind_of(name):
    return name.partition(":")[0] if ":" in name else "op"


def _call_directly(op, *args, **kwargs):
    return op(*args, **kwargs)


def all_cases():
    return [
        (name, dtype)
        for dtype in DTYPES
        for name, entry in entries().items()
        if _runs_in(name, entry, dtype)
    ]


def _runs_in(name, entry, dtype):
    if kind_of(name) in ("errors", "optimizer", *GENERATED):  # these choose their own types
        return dtype == "float32"
    return getattr(torch, dtype) in entry.supported_dtypes(hardware.device)


def calls(name, dtype_name, limit):
    """Up to `limit` samples, chosen by a fixed seed; then one of them with strided inputs."""
    from torch.testing._internal.common_utils import noncontiguous_like

    torch.manual_seed(0)
    entry, dtype = entries()[name], getattr(torch, dtype_name)
    found = list(_CALLS[kind_of(name)](entry, dtype))
    chosen = random.Random(f"{name} {dtype}").sample(found, min(limit, len(found)))

    def strided(tensor):
        return noncontiguous_like(tensor) if tensor.layout == torch.strided else tensor

    if chosen and "as_strided" not in name:  # its arguments describe one particular layout
        chosen.append(max(chosen, key=_rank).fresh(strided))
    return chosen


def _rank(call):
    tensors = [arg for arg in call.args if isinstance(arg, torch.Tensor)]
    return tensors[0].dim() if tensors and tensors[0].numel() else -1


def _op_calls(op, dtype):
    grad = dtype == torch.float32 and op.supports_autograd
    grad = grad and dtype in op.supported_backward_dtypes(hardware.device)
    for sample in op.sample_inputs(hardware.device, dtype, requires_grad=grad):
        yield Call(
            op.op, (sample.input, *sample.args), sample.kwargs, sample.output_process_fn_grad
        )


def _module_calls(info, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        grad = dtype == torch.float32 and training
        for sample in info.module_inputs_func(info, hardware.device, dtype, grad, training):
            if sample.forward_input is not None:
                setup, call = sample.constructor_input, sample.forward_input
                module = (
                    info.module_cls(*setup.args, **setup.kwargs)
                    .to(hardware.device, dtype)
                    .train(training)
                )
                if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
                    module(*call.args, **call.kwargs)  # so that its copies get the same weights
                yield Call(module.requires_grad_(grad), call.args, call.kwargs)


def _reference_calls(op, dtype):
    """Those that the ordinary samples lack: extreme values, odd strides, mixed types."""
    ordinary = sum(1 for _ in op.sample_inputs(hardware.device, dtype))
    samples = list(op.reference_inputs(hardware.device, dtype))
    for sample in samples[ordinary:] or samples:
        yield Call(op.op, (sample.input, *sample.args), sample.kwargs)


def erring_calls(name):
    torch.manual_seed(0)
    op = entries()[name]
    samples = (each.sample_input for each in op.error_inputs(hardware.device))
    return [Call(op.op, (sample.input, *sample.args), sample.kwargs) for sample in samples]


def _sized_calls(op, dtype):
    """Each number of a sample is computed from the length of a tensor of its own."""
    if dtype not in op.supported_dtypes(hardware.device):
        dtype = torch.int64
    for call in _op_calls(op, dtype):
        leaves, structure = tree_flatten((call.args, call.kwargs), lambda x: type(x) is slice)
        if any(map(_is_number, leaves)):
            rulers = [torch.empty(_RULER).zero_() for leaf in leaves if _is_number(leaf)]
            function = functools.partial(_with_sizes, op.op, structure)
            yield Call(function, (leaves, rulers), {}, call.differentiable_part)


def _is_number(value):
    return type(value) in (int, float) and abs(value) < 2**31


def _with_sizes(op, structure, leaves, rulers):
    offsets = [ruler.shape[0] - _RULER for ruler in rulers]
    leaves = [leaf + offsets.pop() if _is_number(leaf) else leaf for leaf in leaves]
    args, kwargs = tree_unflatten(leaves, structure)
    return op(*args, **kwargs)


def spoiled_calls(name, limit):
    """Up to `limit` samples, each many times: with one dtype, all dtypes or one number spoiled."""
    torch.manual_seed(0)
    op = entries()[name]
    dtype = torch.float32 if torch.float32 in op.supported_dtypes(hardware.device) else torch.int64
    samples = [x for x in op.sample_inputs(hardware.device, dtype) if _has_elements(x.input)]
    for sample in random.Random(name).sample(samples, min(limit, len(samples))):
        leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        for spoiled in _spoiled(leaves):
            yield Call(op.op, *tree_unflatten(spoiled, structure))


def _has_elements(first):
    return not isinstance(first, torch.Tensor) or first.numel()


def _spoiled(leaves):
    def all_as(dtype):
        is_data = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in leaves]
        return [x.to(dtype) if yes else x for x, yes in zip(leaves, is_data, strict=True)]

    def replaced(whole, at, value):
        return [*whole[:at], value, *whole[at + 1 :]]

    yield from map(all_as, (torch.int64, torch.bool, torch.float16, torch.complex64))
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            others = torch.float64, torch.int32, torch.bool
            yield from (replaced(leaves, at, leaf.to(dtype)) for dtype in others)
        elif type(leaf) in (int, float):
            yield from (replaced(leaves, at, type(leaf)(value)) for value in (-1, 0, 7))
            yield replaced(all_as(torch.int8), at, 300)
            yield replaced(leaves, at, 1e39)


_CALLS = {
    "sized": _sized_calls,
    "op": _op_calls,
    "module": _module_calls,
    "reference": _reference_calls,
}
