"""Intel's AMX: eight tile registers, each of 16 rows of 16 words, and their matmul."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from dynamo_xla.kernels.language.emitter import INT8, INT64, VOID, emitter
from dynamo_xla.kernels.language.memory import Pointer, local

SIDE, _COUNT = 16, 8
#: Byte offsets in the configuration that `ldtilecfg` reads.
_ROW_BYTES_AT, _ROWS_AT = 16, 48


@dataclass(frozen=True)
class Tile:
    number: int

    def clear(self) -> None:
        emitter().external("llvm.x86.tilezero", VOID, INT8(self.number))

    def load(self, corner: Pointer, stride: int) -> None:
        self._move("tileloadd64", corner, stride)

    def store(self, corner: Pointer, stride: int) -> None:
        self._move("tilestored64", corner, stride)

    def _move(self, name: str, corner: Pointer, stride: int) -> None:
        operands = INT8(self.number), corner.llvm, INT64(4 * stride)
        emitter().external(f"llvm.x86.{name}", VOID, *operands)

    def add_matmul(self, x: "Tile", y: "Tile") -> None:
        """`self += x @ y` in float32. A word of `x` or `y` is a pair of bfloat16 values."""
        emitter().external("llvm.x86.tdpbf16ps", VOID, *(INT8(t.number) for t in (self, x, y)))


@contextlib.contextmanager
def tiles() -> Iterator[list[Tile]]:
    """Configure this thread's tiles. Other libraries do too, so nothing lasts past the block."""
    settings = local(64, "int8")
    settings.view("float32").store(0.0)
    settings[0] = 1  # the palette
    for number in range(_COUNT):
        (settings + _ROW_BYTES_AT).view("int16")[number] = 4 * SIDE
        settings[_ROWS_AT + number] = SIDE
    emitter().external("llvm.x86.ldtilecfg", VOID, settings.llvm)
    yield [*map(Tile, range(_COUNT))]
    emitter().external("llvm.x86.tilerelease", VOID)
