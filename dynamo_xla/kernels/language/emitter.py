"""The LLVM function that is being written."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from dynamo_xla.kernels.isa import InstructionSet

BOOL, INT8, INT16, INT32, INT64 = map(ir.IntType, (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()


class Emitter(ir.IRBuilder):
    def __init__(self, function: ir.Function, isa: InstructionSet) -> None:
        self._allocas = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._allocas.position_before(self._allocas.branch(self.block))
        self.isa = isa
        #: The `control.TaskQueue` of a kernel's body.
        self.queue: Any = None

    def stack_slot(self, kind: ir.Type, count: int = 1, alignment: int = 64) -> ir.Value:
        """Memory in the entry block, where LLVM can turn it into registers."""
        slot = self._allocas.alloca(kind, count)
        slot.type, slot.align = POINTER, alignment
        return slot

    def external(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic, or a function of the C library."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.call(self.module.globals[name], arguments)


_current: ContextVar[Emitter] = ContextVar("dynamo_xla_emitter")
emitter = _current.get


@contextlib.contextmanager
def emitting(function: ir.Function, isa: InstructionSet) -> Iterator[Emitter]:
    token = _current.set(Emitter(function, isa))
    try:
        yield emitter()
    finally:
        _current.reset(token)


@contextlib.contextmanager
def interleaved(count: int) -> Iterator[None]:
    """In this block a vector is `count` registers wide, for lane-wise work only.

    A long chain of dependent ops, as in `exp`, then has others to overlap with.
    """
    emit, single = emitter(), target()
    emit.isa = dataclasses.replace(single, lanes=count * single.lanes)
    yield
    emit.isa = single


def target() -> InstructionSet:
    return emitter().isa


def lanes() -> int:
    return target().lanes


def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, lanes())


def mangled(kind: ir.Type) -> str:
    """A type as it is spelt in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return kind.intrinsic_name
