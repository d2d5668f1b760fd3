"""Making every size symbolic, padding it, and filling the padding with the worst that there is."""

import contextlib
import tempfile

import torch
from torch.utils._pytree import tree_leaves

import dynamo_xla
from dynamo_xla.compat import symints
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
def padding_must_work():
    """A padded lowering that fails raises, where users would get an exact executable."""

    def forbid(error):
        raise error

    events.padding_failed.append(forbid)
    try:
        yield
    finally:
        events.padding_failed.remove(forbid)


@contextlib.contextmanager
def poisoned():
    """Gives the list of the symbolic sizes that the executions in the block had."""
    sizes, blank, padding.blank = [], padding.blank, poison

    def note(segment, executable, call):
        sizes.extend(segment.padded_sizes(call))

    events.executing.append(note)
    try:
        with padding_must_work():
            yield sizes
    finally:
        padding.blank = blank
        events.executing.remove(note)


def static_reasons(sizes):
    return sorted({size.static_reason.reason for size in sizes if size.static_reason})


#: How sizes reach XLA: as constants, or symbolic and then padded, compiled for, or exported.
ROUTES = STATIC, PADDED, EXACT, EXPORTED = "static", "padded", "exact", "exported"
BUCKETS = {PADDED: ODD_BUCKETS, EXACT: False}


def compile_padded(function, backend="xla", route=PADDED, **settings):
    """Each size gets a symbol of its own, even where it equals another."""
    options = {"buckets": BUCKETS[route]} if backend == "xla" else None
    compiled = torch.compile(function, backend=backend, options=options, **settings)
    return lambda *args: compiled(*symbolic(args))


def through_a_bundle(function, backend="xla"):
    """Export a function of tensors with every size free. Without XLA, stop after torch.export."""

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return function(*tensors)

    def run(*tensors):
        shapes = ([dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in tensors],)
        # A bundle takes dense inputs, and tracing may write to its examples.
        examples = ([x.detach().clone(memory_format=torch.contiguous_format) for x in tensors],)
        if backend != "xla":
            with torch.no_grad(), symints.guarding_sizes_of_one():
                program = torch.export.export(Model(), examples, dynamic_shapes=shapes)
            return program.run_decompositions().module()([*tensors])
        with tempfile.TemporaryDirectory() as folder:
            dynamo_xla.export(Model(), examples, folder, shapes)
            return dynamo_xla.load(folder)([*tensors])

    return run
