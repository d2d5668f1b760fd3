"""Dot products of bytes."""

from collections.abc import Sequence

from llvmlite import ir

from dynamo_xla.kernels.language.emitter import (
    INT8,
    INT16,
    INT32,
    emitter,
    lanes,
    target,
    vector_of,
)
from dynamo_xla.kernels.language.values import Value

#: By the lanes of a vector: x86's multiply-adds of neighbouring bytes, and of 16-bit integers.
_MULTIPLY_ADDS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
_NIBBLES = 0x0F0F0F0F
_Pairs = Sequence[tuple[Value, Value]]


def dot_quads(pairs: _Pairs, addend: Value, bits: int) -> Value:
    """Add up the products of bytes, four in each int32 lane.

    In a pair, the first has unsigned bytes of `bits` bits, and the second signed bytes.
    """
    if target().has_vnni:
        name = "llvm.x86.avx512.vpdpbusd.512"
        for x, y in pairs:
            addend = Value(emitter().external(name, addend.type, addend.llvm, x.llvm, y.llvm))
        return addend
    if target().machine != "x86_64" or lanes() not in _MULTIPLY_ADDS:
        for x, y in pairs:
            for shift in range(0, 32, 8):
                addend += (x >> shift & 255) * (y >> shift).to(INT8).to(INT32)
        return addend
    if bits < 8:
        return _through_int16(pairs, addend, bits, 1)
    # Two products of whole bytes could saturate 16 bits.
    addend = _through_int16([(x & _NIBBLES, y) for x, y in pairs], addend, 4, 1)
    return _through_int16([(x >> 4 & _NIBBLES, y) for x, y in pairs], addend, 4, 16)


def _through_int16(pairs: _Pairs, addend: Value, bits: int, factor: int) -> Value:
    emit, (of_bytes, of_shorts) = emitter(), _MULTIPLY_ADDS[lanes()]
    bytes_, shorts = ir.VectorType(INT8, 4 * lanes()), ir.VectorType(INT16, 2 * lanes())
    fitting = 32767 // (2 * 128 * (2**bits - 1))
    for first in range(0, len(pairs), fitting):
        total = None
        for pair in pairs[first : first + fitting]:
            term = emit.external(of_bytes, shorts, *(emit.bitcast(v.llvm, bytes_) for v in pair))
            total = term if total is None else emit.add(total, term)
        factors = shorts([factor] * shorts.count)
        addend += Value(emit.external(of_shorts, vector_of(INT32), total, factors))
    return addend
