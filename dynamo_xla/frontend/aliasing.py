"""Guarding on which of a graph's inputs share memory, which Dynamo does not.

A functional graph reads each input once and writes it at the end. If two inputs come to overlap
after the trace, as weights do when they are tied later, one's update would erase the other's.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from dynamo_xla.compat import dynamo, frames, modes
from dynamo_xla.layout import span_of

#: Two inputs' positions, the distance between their addresses, and whether their storage is one.
Overlap = tuple[int, int, int, bool]


def guarded(
    run: Callable[..., Any],
    examples: Sequence[Any],
    written: Collection[int],
    in_eager: Callable[..., Any],
) -> Callable[..., Any]:
    """Wrap a graph: a call with other overlaps runs in eager, and the next is traced anew."""
    positions = [
        i for i, x in enumerate(examples) if isinstance(x, Tensor) and modes.is_plain_tensor(x)
    ]
    traced = _overlaps(examples, positions, written)
    # AOTAutograd sees only the overlaps within one storage, so no new trace would mend another.
    expected = {overlap for overlap in traced if overlap[3]}
    invalidate = frames.invalidator(dynamo.traced_code())

    def run_unless_aliased(*args: Any) -> Any:
        found = _overlaps(args, positions, written)
        if found == expected:
            return run(*args)
        if all(overlap[3] for overlap in found):
            invalidate()
        return in_eager(*args)

    return dynamo.untraced(run_unless_aliased)


def _overlaps(
    args: Sequence[Any], positions: Sequence[int], written: Collection[int]
) -> set[Overlap]:
    storages = [args[position].untyped_storage() for position in positions]
    # Two storages can cover the same memory only if torch owns neither alone, as with NumPy.
    foreign = len(storages) - sum(map(UntypedStorage.resizable, storages))
    if foreign < 2 and len(set(map(id, storages))) == len(storages):
        return set()
    found = set()
    reaching: list[tuple[int, int, int]] = []
    for start, end, position in sorted(
        (*span_of(args[p]), p) for p in positions if args[p].numel()
    ):
        reaching = [span for span in reaching if span[1] > start]
        for other_start, _, other in reaching:
            if position in written or other in written:
                is_one = args[other].untyped_storage() is args[position].untyped_storage()
                found.add((other, position, start - other_start, is_one))
        reaching.append((start, end, position))
    return found
