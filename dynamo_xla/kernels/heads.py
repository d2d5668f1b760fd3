"""The operands of attention, as its kernels see them."""

from typing import Any, NamedTuple

from dynamo_xla.kernels.extents import Extent
from dynamo_xla.kernels.language import Pointer, Value, where
from dynamo_xla.kernels.launch import Buffer, Number, Result, Size, require_equal

MAX_FEATURES = 256


class Heads(NamedTuple):
    """[batch, head, position, feature], with any strides for the first three."""

    data: Buffer
    strides: tuple[Size, Size, Size]
    features: Size

    @classmethod
    def of(cls, x: Any, *, heads_inside: bool = False) -> "Heads":
        """With `heads_inside` it is stored as [batch, position, head, feature]."""
        batch, heads, length, features = x.shape
        strides = (features, heads * features) if heads_inside else (length * features, features)
        own = (
            n * (size > 1)
            for n, size in zip((heads * length * features, *strides), x.shape, strict=False)
        )
        if heads_inside:
            shape = batch, length, heads, features
            x = Result(shape, x.dtype) if isinstance(x, Result) else x.swapaxes(1, 2)
        return cls(x, tuple(own), features)

    def require(self, *shape: int) -> None:
        """Check that every place in `shape` lies inside the array."""
        last = sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=False))
        require_equal((self.features, shape[3]), (last + self.features, self.data.size))

    def at(self, *place: Any) -> Pointer:
        return self.data + sum(n * stride for n, stride in zip(place, self.strides, strict=True))


class Operands(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    #: Added to the scores. Its features are the keys.
    mask: Heads | None
    is_causal: bool
    scale: Number
    batch: Size
    key_heads: Size
    group: Size
    queries: Size
    keys: Size
    #: For a KV cache: each row's place in it, and how many keys it has there. Both must be valid.
    slots: Buffer = None
    ends: Buffer = None
    #: Under padding: the true part of the batch, of the queries and of the keys.
    true: tuple[Extent | None, ...] = (None,) * 3


def finite_peak(peak: Value) -> Value:
    """What to subtract from scores whose maximum is `peak`, even if all are masked."""
    return where(peak == float("-inf"), 0.0, peak)
