"""Scalars and vectors, with Python's operators.

A scalar is broadcast to meet a vector, and a Python number takes the other operand's type.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from dynamo_xla.kernels.language.emitter import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    INT32,
    INT64,
    emitter,
    lanes,
    vector_of,
)

_Operator = Callable[["Value", Any], "Value"]


def _arithmetic(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> _Operator:
    def operator(self: "Value", other: Any) -> "Value":
        operands = promoted(other, self) if reflected else promoted(self, other)
        return Value(getattr(emitter(), on_floats if self.is_float else on_integers)(*operands))

    return operator


def _comparison(symbol: str) -> _Operator:
    def operator(self: "Value", other: Any) -> "Value":
        on_floats = emitter().fcmp_unordered if symbol == "!=" else emitter().fcmp_ordered
        compare = on_floats if self.is_float else emitter().icmp_signed
        return Value(compare(symbol, *promoted(self, other)))

    return operator


class Value:
    """A run-time number, or a vector of them. `//` and `%` are for operands of at least zero."""

    def __init__(self, llvm: ir.Value) -> None:
        self._llvm = llvm

    @property
    def llvm(self) -> ir.Value:
        return self._llvm

    @property
    def type(self) -> ir.Type:
        return self._llvm.type

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def element(self) -> ir.Type:
        return self.type.element if self.is_vector else self.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", reflected=True)
    __mod__, __and__, __or__ = _arithmetic("urem"), _arithmetic("and_"), _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value((emitter().fneg if self.is_float else emitter().neg)(self.llvm))

    def __invert__(self) -> "Value":
        return Value(emitter().not_(self.llvm))

    def __abs__(self) -> "Value":
        return (self.bits() & 0x7FFFFFFF).as_float()

    def __bool__(self) -> bool:
        raise TypeError("This value is known only at run time. Use `when` or `where`.")

    def _like(self, element: ir.Type) -> ir.Type:
        return vector_of(element) if self.is_vector else element

    def to(self, element: ir.Type, *, signed: bool = True) -> "Value":
        """The same number in another type."""
        emit = emitter()
        if element == self.element:
            return self
        if not isinstance(element, ir.IntType):
            widens = self.element == HALF or element == DOUBLE
            between_floats = emit.fpext if widens else emit.fptrunc
            convert = between_floats if self.is_float else emit.sitofp
        elif element.width < self.element.width:
            convert = emit.trunc
        else:
            convert = emit.sext if signed and self.element != BOOL else emit.zext
        return Value(convert(self.llvm, self._like(element)))

    def to_float(self) -> "Value":
        return self.to(FLOAT)

    def to_double(self) -> "Value":
        return self.to(DOUBLE)

    def bits(self) -> "Value":
        """A float32's bits, as an int32."""
        return Value(emitter().bitcast(self.llvm, self._like(INT32)))

    def as_float(self) -> "Value":
        """The float32 with an int32's bits."""
        return Value(emitter().bitcast(self.llvm, self._like(FLOAT)))


class Variable(Value):
    """A value that loops and branches can change. Each use reads what it holds at that point."""

    def __init__(self, initial: Any) -> None:
        super().__init__(as_value(initial).llvm)
        self._slot = emitter().stack_slot(self.type)
        emitter().store(self._llvm, self._slot)

    @property
    def llvm(self) -> ir.Value:
        return emitter().load(self._slot, typ=self.type)

    def get(self) -> Value:
        """What it holds now, whatever it is set to later."""
        return Value(self.llvm)

    def set(self, value: Any) -> None:
        emitter().store(_converted(value, self.type), self._slot)


def as_value(x: Any) -> Value:
    if isinstance(x, Value):
        return x
    return Value((BOOL if isinstance(x, bool) else INT64 if isinstance(x, int) else FLOAT)(x))


def _converted(x: Any, kind: ir.Type) -> ir.Value:
    element = kind.element if isinstance(kind, ir.VectorType) else kind
    value = x.to(element) if isinstance(x, Value) else Value(element(x))
    return (value if kind is element else splat(value)).llvm


def promoted(*operands: Any) -> list[ir.Value]:
    """The operands in one type: that of the first vector, or else that of the first `Value`."""
    known = [x for x in operands if isinstance(x, Value)] or [as_value(operands[0])]
    kind = max(known, key=lambda x: x.is_vector).type
    return [_converted(x, kind) for x in operands]


def splat(scalar: Any) -> Value:
    """A vector with `scalar` in every lane."""
    value = as_value(scalar)
    if value.is_vector:
        return value
    kind, llvm = vector_of(value.type), value.llvm
    if isinstance(llvm, ir.Constant):
        return Value(kind([llvm] * lanes()))
    first = emitter().insert_element(kind(ir.Undefined), llvm, INT32(0))
    return Value(emitter().shuffle_vector(first, first, vector_of(INT32)(None)))


def iota() -> Value:
    """Each lane's number, as an int32."""
    return Value(vector_of(INT32)([*range(lanes())]))
