"""Arithmetic beyond the operators, and shuffles across lanes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from dynamo_xla.kernels.language.emitter import INT32, emitter, lanes, mangled, vector_of
from dynamo_xla.kernels.language.values import Value, as_value, promoted, splat

#: ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
#: Adding this rounds a float32 to an integer, and leaves that in its low bits.
_ROUNDER = 1.5 * 2**23
#: Abramowitz and Stegun's formula 7.1.26, which torch's own vectorised erf uses too.
_ERFC_SCALE = 0.3275911
_ERFC_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
#: Of e ** r for r within ln 2 / 2 of zero, where it is exactly 1.
_SHORT_EXP_COEFFICIENTS = 0.00829031974, 0.0418979505, 0.166676363, 0.499991494, 0.999999707, 1.0


def _intrinsic(name: str, *operands: Any) -> Value:
    values = promoted(*operands)
    kind = values[0].type
    return Value(emitter().external(f"llvm.{name}.{mangled(kind)}", kind, *values))


def where(condition: Value, chosen: Any, other: Any) -> Value:
    values = [*map(Value, promoted(chosen, other))]
    values = [*map(splat, values)] if condition.is_vector else values
    return Value(emitter().select(condition.llvm, *(value.llvm for value in values)))


def minimum(x: Any, y: Any) -> Value:
    """`y` if it is less than `x`, and otherwise `x`. So only a NaN in `x` comes through."""
    return where(as_value(y) < x, y, x)


def maximum(x: Any, y: Any) -> Value:
    """`y` if it is greater than `x`, and otherwise `x`. So only a NaN in `x` comes through."""
    return where(as_value(y) > x, y, x)


def ceil_div(x: Any, y: Any) -> Any:
    return (x + (y - 1)) // y


def fma(x: Any, y: Any, addend: Any) -> Value:
    return _intrinsic("fma", x, y, addend)


def nearest_integer(x: Value) -> Value:
    """The int32 nearest to an `x` under 2 ** 22 in size. Ties go to the even one."""
    return (x + _ROUNDER).bits() - as_value(_ROUNDER).bits()


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def log(x: Value) -> Value:
    """The C library's logarithm, called once for each lane."""
    return _intrinsic("log", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _reduced(x: Value, bias: int) -> tuple[Value, Value]:
    """`x` as `n * ln 2 + rest`. Returns bits that end in `n + bias`, and the rest."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    return shifted.bits(), fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def exp(x: Value) -> Value:
    """e to the `x`, within two units in the last place."""
    x = minimum(maximum(x, -104.0), 89.0)  # far enough out to give 0 and infinity
    bits, rest = _reduced(x, 2 * 127)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(7, -1, -1)])
    # The power of two comes in two halves, as the whole may be no normal number.
    biased = bits & 0x1FF
    half = biased >> 1
    return result * (half << 23).as_float() * ((biased - half) << 23).as_float()


def short_exp(x: Value) -> Value:
    """A quicker `exp` for an `x` under 88, within 3e-7 of the result. Under -87.7 it gives zero."""
    bits, rest = _reduced(maximum(x, -88.0), 127)
    return _polynomial(rest, _SHORT_EXP_COEFFICIENTS) * (bits << 23).as_float()


def erfc(x: Value) -> Value:
    """The complementary error function of an `x` of at least zero, to about 2e-7."""
    t = 1.0 / fma(x, _ERFC_SCALE, 1.0)
    return _polynomial(t, _ERFC_COEFFICIENTS) * t * short_exp(-x * x)


class _BFloat(ir.Type):
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def dot_pairs(x: Value, y: Value, addend: Value) -> Value:
    """`fma` for lanes that each hold two bfloat16 values: both products are added."""
    emit, total = emitter(), addend.llvm
    pairs = (emit.bitcast(splat(v).llvm, ir.VectorType(_BFLOAT, 2 * lanes())) for v in (x, y))
    return Value(emit.external("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs))


def _shuffled(x: Value, y: Value, source: Callable[[int], int]) -> Value:
    """Lane `i` is lane `source(i)` of `x` followed by `y`."""
    indices = vector_of(INT32)([source(lane) for lane in range(lanes())])
    return Value(emitter().shuffle_vector(x.llvm, y.llvm, indices))


def permuted(x: Value, sources: Value) -> Value:
    """Lane `i` is lane `sources[i]` of `x`."""
    emit, vector, indices = emitter(), x.llvm, sources.llvm
    result = vector
    for lane in map(INT32, range(lanes())):
        element = emit.extract_element(vector, emit.extract_element(indices, lane))
        result = emit.insert_element(result, element, lane)
    return Value(result)


def unzip(x: Value, y: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of `x` followed by `y`."""
    return _shuffled(x, y, lambda i: 2 * i), _shuffled(x, y, lambda i: 2 * i + 1)


def _distances() -> list[int]:
    return [1 << bit for bit in reversed(range(lanes().bit_length() - 1))]


def _across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    for distance in _distances():
        x = combine(x, _shuffled(x, x, distance.__xor__))
    return Value(emitter().extract_element(x.llvm, INT32(0)))


def any_lane(condition: Value) -> Value:
    return Value(emitter().bitcast(condition.llvm, ir.IntType(lanes()))) != 0


def lane_sum(x: Value) -> Value:
    return _across_lanes(lambda a, b: a + b, x)


def lane_max(x: Value) -> Value:
    return _across_lanes(maximum, x)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping ever smaller blocks across the diagonal."""

    def swapped(upper: Value, lower: Value, size: int) -> tuple[Value, Value]:
        return (
            _shuffled(upper, lower, lambda i: lanes() + i - size if i & size else i),
            _shuffled(upper, lower, lambda i: lanes() + i if i & size else i + size),
        )

    rows = [*rows]
    for size in _distances():
        for i in (i for i in range(lanes()) if not i & size):
            rows[i], rows[i + size] = swapped(rows[i], rows[i + size], size)
    return rows
