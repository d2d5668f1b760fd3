"""Making every size symbolic, padding it, and filling the padding with the worst that there is."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from dynamo_xla.graph import events
from dynamo_xla.runtime.memory import padding

#: Test inputs hardly ever have these sizes, so nearly all get padded.
ODD_BUCKETS = [7, 13, 19, 29, 43, 61, 97, 139, 211, 307, 461]


def poison(tensor):
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


def symbolic(tree, dims=None):
    for tensor in tree_leaves(tree):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            for dim in range(tensor.dim()) if dims is None else dims:
                if dim < tensor.dim():
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tree


@contextlib.contextmanager
def poisoned():
    """Gives the list of the symbolic sizes that the executions in the block had."""
    sizes, blank, padding.blank = [], padding.blank, poison

    def note(segment, executable, call):
        sizes.extend(segment.padded_sizes(call))

    events.executing.append(note)
    try:
        yield sizes
    finally:
        padding.blank = blank
        events.executing.remove(note)


def pins(sizes):
    return sorted({size.pin.reason for size in sizes if size.pin})


def compile_padded(function, backend="xla", **settings):
    options = {"buckets": ODD_BUCKETS} if backend == "xla" else None
    compiled = torch.compile(function, backend=backend, options=options, **settings)
    return lambda *args: compiled(*symbolic(args))
