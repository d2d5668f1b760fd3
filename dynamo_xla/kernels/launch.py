"""Calling a kernel from JAX.

A kernel's arguments may be nested in tuples. Inside the kernel, each has become this:

    an array                     a `Pointer`
    a `Result`                   a `Pointer` to memory that the call returns
    an int, float or 0-d array   a `Value`, so one compiled kernel serves every shape
    a bool, str or None          itself, as is any argument given by keyword

Those of the last kind, with the dtypes and the instruction set, select a `Variant`.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from llvmlite import ir

from dynamo_xla.kernels import ffi, isa
from dynamo_xla.kernels.language import Value
from dynamo_xla.kernels.language.emitter import INT32

#: What a field of an argument holds, first in JAX and then in the kernel.
Buffer: TypeAlias = Any
Size: TypeAlias = Any
Number: TypeAlias = Any
#: Starts the name of every kernel's custom call.
PREFIX = "dynamo_xla."
#: Waking another thread pays for about so many vector operations.
_WORK_PER_THREAD = 1 << 14

#: By name, every variant that this process has traced a call to.
variants: dict[str, "Variant"] = {}


@dataclasses.dataclass(frozen=True)
class Result:
    shape: Sequence[int]
    dtype: Any = np.float32
    #: An operand whose memory the result takes over. The kernel finds its values there.
    overwrites: Array | None = None


def require_equal(*pairs: tuple[Any, Any]) -> None:
    """Check sizes before a launch. A kernel would read past a buffer that is too small."""
    for actual, expected in pairs:
        if actual != expected:
            raise ValueError(f"an operand has size {actual} where the others call for {expected}")


def _kind(leaf: Any) -> tuple[str, Any]:
    if isinstance(leaf, bool | str):
        return "constant", leaf
    if isinstance(leaf, int | float):
        return "integer" if isinstance(leaf, int) else "float", None
    role = "result" if isinstance(leaf, Result) else "operand" if leaf.ndim else "scalar"
    return role, np.dtype(leaf.dtype).name


@dataclasses.dataclass(frozen=True)
class Variant:
    """What one piece of machine code is compiled from."""

    body: Callable[..., None]
    structure: Any
    kinds: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[str, Any], ...]
    isa: isa.InstructionSet

    @functools.cached_property
    def name(self) -> str:
        details = repr((self.structure, self.kinds, self.constants, self.isa))
        digest = hashlib.sha256(details.encode()).hexdigest()[:16]
        return f"{PREFIX}{self.body.__name__.strip('_')}.{digest}"

    def module(self) -> ir.Module:
        return ffi.handler_module(
            self._emit, lambda frame: frame.operand(0).view("int64")[0], self.isa
        )

    def _emit(self, frame: ffi.Frame) -> None:
        numbers, counts = frame.operand(0).view("int64"), {"number": 1, "operand": 1, "result": 0}

        def take(source: str) -> int:
            counts[source] += 1
            return counts[source] - 1

        def argument(role: str, detail: Any) -> Any:
            if role == "constant":
                return detail
            if role == "result":
                return frame.result(take("result")).view(detail)
            if role in ("operand", "scalar"):
                pointer = frame.operand(take("operand")).view(detail)
                return pointer if role == "operand" else pointer[0]
            number: Value = numbers[take("number")]
            return number if role == "integer" else number.to(INT32).as_float()

        leaves = [argument(*kind) for kind in self.kinds]
        self.body(*jax.tree.unflatten(self.structure, leaves), **dict(self.constants))


def launch(body: Callable[..., None], *arguments: Any, work: int, **constants: Any) -> list[Array]:
    """Run a kernel and return its results. `work` counts its multiply-adds, or the like."""
    leaves, structure = jax.tree.flatten(arguments)
    kinds, target = tuple(map(_kind, leaves)), isa.current()
    variant = Variant(body, structure, kinds, tuple(constants.items()), target)
    variants.setdefault(variant.name, variant)

    def having(*roles: str) -> list[Any]:
        return [leaf for leaf, (role, _) in zip(leaves, kinds, strict=True) if role in roles]

    max_threads = max(work // (target.lanes * _WORK_PER_THREAD), 1)
    numbers = np.array([max_threads, *map(_as_integer, having("integer", "float"))], np.int64)
    return custom_call(variant, [numbers, *having("operand", "scalar")], having("result"))


def _as_integer(number: float) -> int:
    if isinstance(number, int):
        return number
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))


def custom_call(
    variant: Variant, operands: Sequence[Any], results: Sequence[Result]
) -> list[Array]:
    reused = [at for at, result in enumerate(results) if result.overwrites is not None]
    call = jax.ffi.ffi_call(
        variant.name,
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        input_output_aliases={len(operands) + n: at for n, at in enumerate(reused)},
    )
    # XLA may order axes of length one otherwise, and would then copy the operand to reorder them.
    operands = [x.squeeze() if x.ndim > 1 else x for x in operands]
    return [*call(*operands, *(results[at].overwrites for at in reused))]
