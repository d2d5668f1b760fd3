"""Whether requests may share a batch: only if the model's graph keeps its rows apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from dynamo_xla.compat import symints
from dynamo_xla.frontend import recording
from dynamo_xla.frontend.recording import Recording
from dynamo_xla.lowering.expansion import TensorSpec
from dynamo_xla.lowering.padding import batch_independence
from dynamo_xla.model import Model
from dynamo_xla.serving.batch.specs import Spec

_MAX_TRACES = 6
_BY_BATCH_SIZE = "its forward depends on the batch size"


class _Unproven(Exception):
    pass


def why_not_batchable(
    model: Model, inputs: Mapping[str, Spec], shapes: Sequence[tuple[int, int]]
) -> str | None:
    """Why one row might change another's result, at any of these row counts and lengths."""
    unproven = [shape for shape in shapes if shape[0] > 1]
    if unproven and model.manifest is not None:
        is_proven = model.manifest.get("independent_rows")
        return None if is_proven else "the bundle holds no proof that its rows are independent"
    by_length: dict[int, Recording] = {}
    for _ in range(_MAX_TRACES):  # Python, or torch, may take another branch at another size
        if not unproven:
            return None
        try:
            recorded, holds = _proven_at(model, inputs, *unproven[0])
        except _Unproven as reason:
            return str(reason)
        covered = {shape for shape in unproven if holds(*shape)}
        if not all(_is_same(by_length.setdefault(n, recorded), recorded) for _, n in covered):
            return _BY_BATCH_SIZE
        unproven = [shape for shape in unproven if shape not in covered]
    return "its forward differs too much from one size to the next" if unproven else None


def _is_same(first: Recording, second: Recording) -> bool:
    pairs = zip(first.weights, second.weights, strict=True)
    return first is second or (
        str(first.graph) == str(second.graph) and all(a is b or a.equal(b) for a, b in pairs)
    )


def _proven_at(
    model: Model, inputs: Mapping[str, Spec], rows: int, length: int
) -> tuple[Recording, Callable[[int, int], bool]]:
    """Try the proof at one size.

    Also returns a test for the other sizes that have the same graph.
    """

    def forward(*tensors: Tensor) -> Any:
        return model.function(**{**model.inputs, **dict(zip(inputs, tensors, strict=True))})

    sandbox = symints.Sandbox()
    sizes = sandbox.new_size("batch", rows), sandbox.new_size("length", max(length, 2))
    symbols = [*map(symints.symbolic_expr, sizes)]
    shape = sizes if length > 1 else (sizes[0], length)
    specs = [TensorSpec(tuple(spec.sized(*shape)), spec.dtype) for spec in inputs.values()]
    try:
        with recording.attributes_restored(model.function):
            recorded = recording.record(forward, specs, sandbox.tracing())
    except Exception as error:  # the model's own code, which may raise anything
        raise _Unproven(f"its forward is not one graph ({type(error).__name__})") from error
    if symints.symbolic_expr(sizes[0]) != symbols[0]:
        raise _Unproven(_BY_BATCH_SIZE)
    if op := batch_independence.mixing_op(recorded.graph, symbols[0]):
        raise _Unproven(f"rows may mix in {op}")
    guards = symints.evaluator(symbols, sandbox.guards())
    return recorded, lambda r, n: (n > 1) == (length > 1) and all(guards(r, n))
