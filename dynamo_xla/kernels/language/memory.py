"""Typed pointers. Vector loads widen to float32, and vector stores round from it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from llvmlite import ir

from dynamo_xla.kernels.language.emitter import (
    FLOAT,
    HALF,
    INT8,
    INT16,
    INT32,
    INT64,
    VOID,
    emitter,
    lanes,
    mangled,
    vector_of,
)
from dynamo_xla.kernels.language.functions import where
from dynamo_xla.kernels.language.values import Value, as_value, splat

#: Which lanes of a vector exist. None means all.
Tail = Value | None

_STORED_AS = {
    **{"float32": FLOAT, "float16": HALF, "bfloat16": INT16},
    **{"int8": INT8, "uint8": INT8, "int16": INT16, "int32": INT32, "int64": INT64},
}
_BFLOAT16_NAN = 0x7FC0


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of elements of one dtype. Offsets count elements, and need no alignment."""

    llvm: ir.Value
    dtype: str

    def __add__(self, offset: Any) -> "Pointer":
        index = as_value(offset).to(INT64).llvm
        moved = emitter().gep(self.llvm, [index], source_etype=_STORED_AS[self.dtype])
        return Pointer(moved, self.dtype)

    @property
    def element_bytes(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    def unless(self, condition: Value, other: "Pointer") -> "Pointer":
        return Pointer(emitter().select(condition.llvm, other.llvm, self.llvm), self.dtype)

    def view(self, dtype: str) -> "Pointer":
        return Pointer(self.llvm, dtype)

    def __getitem__(self, offset: Any) -> Value:
        """One element, as a float32 or an int64."""
        stored = Value(emitter().load((self + offset).llvm, align=1, typ=_STORED_AS[self.dtype]))
        return _widened(stored, self.dtype) if "float" in self.dtype else stored.to(INT64)

    def __setitem__(self, offset: Any, scalar: Any) -> None:
        emitter().store(_narrowed(as_value(scalar), self.dtype).llvm, (self + offset).llvm, 1)

    def load(self, tail: Tail = None) -> Value:
        """A vector of float32. Lanes outside `tail` are not read, and hold zero."""
        return _widened(self._load_stored(tail), self.dtype)

    def load_bits(self, tail: Tail = None) -> Value:
        """A vector of int32, with each element's bits at the low end."""
        return self._load_stored(tail).to(INT32, signed=False)

    def gather(self, offsets: Value) -> Value:
        """A vector of float32, with each lane from its own offset. All of them are read."""
        emit, kind = emitter(), _STORED_AS[self.dtype]
        stored = vector_of(kind)(ir.Undefined)
        for lane in map(INT32, range(lanes())):
            place = self + Value(emit.extract_element(offsets.llvm, lane))
            stored = emit.insert_element(stored, emit.load(place.llvm, align=1, typ=kind), lane)
        return _widened(Value(stored), self.dtype)

    def _load_stored(self, tail: Tail) -> Value:
        emit, kind = emitter(), vector_of(_STORED_AS[self.dtype])
        if tail is None:
            return Value(emit.load(self.llvm, align=1, typ=kind))
        name = f"llvm.masked.load.{mangled(kind)}.p0"
        return Value(emit.external(name, kind, self.llvm, INT32(1), tail.llvm, kind(None)))

    def store(self, vector: Any, tail: Tail = None) -> None:
        stored = _narrowed(splat(vector), self.dtype).llvm
        if tail is None:
            emitter().store(stored, self.llvm, 1)
        else:
            name = f"llvm.masked.store.{mangled(stored.type)}.p0"
            emitter().external(name, VOID, stored, self.llvm, INT32(1), tail.llvm)

    def prefetch(self, level: int = 2) -> None:
        """Start to bring this line into the L1 or the L2 cache. Any address will do."""
        locality = INT32(4 - level)
        emitter().external("llvm.prefetch.p0", VOID, self.llvm, INT32(0), locality, INT32(1))


def local(count: int, dtype: str = "float32") -> Pointer:
    """Memory on this thread's stack, not initialised."""
    return Pointer(emitter().stack_slot(_STORED_AS[dtype], count), dtype)


def rounded(x: Value, dtype: str) -> Value:
    """What storing `x` as `dtype` and loading it again would give."""
    return _widened(_narrowed(x, dtype), dtype)


def _widened(stored: Value, dtype: str) -> Value:
    if dtype == "bfloat16":
        return (stored.to(INT32, signed=False) << 16).as_float()
    return (stored.to(INT32, signed=False) if dtype == "uint8" else stored).to_float()


def _narrowed(x: Value, dtype: str) -> Value:
    if dtype != "bfloat16":
        return x.to(_STORED_AS[dtype])
    bits = x.bits()
    to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(x != x, _BFLOAT16_NAN, to_nearest_even).to(INT16)
