"""Option `buckets`: the sizes that a symbolic size is rounded up to."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Ladders:
    #: By the index of the input's dimension that the size comes from; under None, for all.
    given: Mapping[int | None, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def parse(cls, option: Any) -> "Ladders | None":
        if isinstance(option, bool):
            return cls() if option else None
        given = dict(option) if isinstance(option, Mapping) else {None: option}
        has_dims = not isinstance(option, Mapping) or all(_is_whole(dim, 0) for dim in given)
        if not (has_dims and all(map(_are_sizes, given.values()))):
            raise TypeError(
                "Option buckets must be True, False, a list of sizes such as [64, 128], or such "
                f"lists by dimension, such as {{1: [64, 128]}}; not {option!r}."
            )
        return cls({dim: sorted(sizes) for dim, sizes in given.items()})

    def rounded_up(self, size: int, dim: int | None, fineness: int = 0) -> int:
        """Each step of `fineness` halves the distance between the default buckets."""
        sizes = self.given.get(dim) or self.given.get(None, ())
        if sizes and size <= sizes[-1]:
            return sizes[bisect.bisect_left(sizes, size)]
        if size <= 2:
            return size
        # 4, 6, 8, 12, 16, 24, 32, 48, ...: less than a third of a bucket is junk.
        step = max(max(1 << ((size - 1).bit_length() - 2), 2) >> fineness, 1)
        return -(-size // step) * step


def _is_whole(number: Any, least: int) -> bool:
    return type(number) is int and number >= least


def _are_sizes(sizes: Any) -> bool:
    is_list = isinstance(sizes, list | tuple | range)
    return is_list and len(sizes) > 0 and all(_is_whole(size, 1) for size in sizes)
