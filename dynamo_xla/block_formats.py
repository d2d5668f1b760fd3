"""GGUF's quantised blocks, rearranged so that 16 outputs lie side by side.

A packed weight is int32 [tile, block, word], and as large as it is in a file. For the 16 outputs
of a tile, a block holds each float16 field in turn, and then each 32-bit word of its other bytes.

A weight is `scale * (integer - zero) + offset`, with a scale and an offset for each *group* of a
block. A *quad* is four neighbouring integers, one in each byte of a word. Each format is decoded
by operators alone, so that one definition serves NumPy, JAX and the kernel language.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

TILE = 16
#: Activations are rounded to integers up to this size, as llama.cpp rounds them.
ACTIVATION_LIMIT = 127.0
#: A group of activations with no larger value counts as zeros.
NEGLIGIBLE = 1e-30
_ONES = 0x01010101


class Fields(NamedTuple):
    """Reads one block."""

    word: Callable[[Any], Any]
    half: Callable[[int], Any]
    to_float: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class BlockFormat:
    #: The weights in a block and in a group, and the bytes of a block.
    size: int
    group: int
    nbytes: int
    #: Where the float16 fields are among those bytes.
    halves: tuple[int, ...]
    bits: int
    zero: int
    #: Given the fields, a group's number and a quad's number in the group.
    quad: Callable[[Fields, Any, Any], Any]
    #: Given the fields and a group's number: its scale, and its offset or None.
    factors: Callable[[Fields, Any], tuple[Any, Any]]
    #: Rewrites the bytes that are no float16 field into the form that `quad` reads.
    prepare: Callable[[np.ndarray], np.ndarray] = lambda rest: rest

    @property
    def words(self) -> int:
        """Of one tile's block."""
        return self.nbytes * TILE // 4

    @property
    def first_word(self) -> int:
        return len(self.halves) * TILE // 2


def _bits(word: Any, shift: Any, count: int) -> Any:
    """`count` bits of each byte."""
    return word >> shift & _ONES * (2**count - 1)


def _q4(fields: Fields, group: Any, quad: Any, first: int = 0) -> Any:
    return _bits(fields.word(first + quad % 4), quad // 4 * 4, 4)


def _q5(fields: Fields, group: Any, quad: Any) -> Any:
    return _q4(fields, group, quad, 1) | _bits(fields.word(0), quad, 1) << 4


def _fifth_bits_by_byte(rest: np.ndarray) -> np.ndarray:
    """Move each weight's fifth bit into the byte that its quad has it in."""
    bits = np.unpackbits(rest[..., :4], -1, bitorder="little").reshape(*rest.shape[:-1], 8, 4)
    moved = np.packbits(bits, -2, bitorder="little")[..., 0, :]
    return np.concatenate([moved, rest[..., 4:]], -1)


def _q8(fields: Fields, group: Any, quad: Any) -> Any:
    return fields.word(quad)


def _q4_k(fields: Fields, group: Any, quad: Any, first: int = 3) -> Any:
    return _bits(fields.word(first + group // 2 * 8 + quad), group % 2 * 4, 4)


def _q5_k(fields: Fields, group: Any, quad: Any) -> Any:
    return _q4_k(fields, group, quad, 11) | _bits(fields.word(3 + quad), group, 1) << 4


def _q6_k(fields: Fields, group: Any, quad: Any) -> Any:
    half, quarter, at = group // 8, group % 8 // 2, group % 2 * 4 + quad
    low = _bits(fields.word(half * 16 + quarter % 2 * 8 + at), quarter // 2 * 4, 4)
    return low | _bits(fields.word(32 + half * 8 + at), quarter * 2, 2) << 4


def _scale(fields: Fields, group: Any) -> tuple[Any, None]:
    return fields.half(0), None


def _scale_and_offset(fields: Fields, group: Any) -> tuple[Any, Any]:
    return fields.half(0), fields.half(1)


def _six_bit_factors(fields: Fields, group: Any) -> tuple[Any, Any]:
    shift, is_late = group % 4 * 8, group // 4

    def factor(which: int) -> Any:
        own = fields.word(which) >> shift
        late = fields.word(2) >> shift + 4 * which & 15 | (own >> 6 & 3) << 4
        return fields.half(which) * fields.to_float((own & 63) * (1 - is_late) + late * is_late)

    return factor(0), -factor(1)


def _eight_bit_scale(fields: Fields, group: Any) -> tuple[Any, None]:
    signed = ((fields.word(48 + group // 4) >> group % 4 * 8 & 255) + 128 & 255) - 128
    return fields.half(0) * fields.to_float(signed), None


FORMATS = {
    "Q4_0": BlockFormat(32, 32, 18, (0,), 4, 8, _q4, _scale),
    "Q4_1": BlockFormat(32, 32, 20, (0, 2), 4, 0, _q4, _scale_and_offset),
    "Q5_0": BlockFormat(32, 32, 22, (0,), 5, 16, _q5, _scale, _fifth_bits_by_byte),
    "Q5_1": BlockFormat(32, 32, 24, (0, 2), 5, 0, _q5, _scale_and_offset, _fifth_bits_by_byte),
    "Q8_0": BlockFormat(32, 32, 34, (0,), 8, 128, _q8, _scale, lambda rest: rest ^ 0x80),
    "Q4_K": BlockFormat(256, 32, 144, (0, 2), 4, 0, _q4_k, _six_bit_factors),
    "Q5_K": BlockFormat(256, 32, 176, (0, 2), 5, 0, _q5_k, _six_bit_factors),
    "Q6_K": BlockFormat(256, 16, 210, (208,), 6, 32, _q6_k, _eight_bit_scale),
}


def packed(rows: np.ndarray, form: BlockFormat) -> np.ndarray:
    """Pack uint8 [output, byte], as GGUF stores a weight. Zeros fill the last tile."""
    blocks = np.pad(rows, [(0, -len(rows) % TILE), (0, 0)]) if len(rows) % TILE else rows
    blocks = blocks.reshape(len(blocks) // TILE, TILE, -1, form.nbytes)
    start, stop = form.halves[0], form.halves[-1] + 2
    rest = form.prepare(blocks[..., stop:] if start == 0 else blocks[..., :start])
    parts = blocks[..., start:stop].copy().view(np.int16), rest.copy().view(np.int32)
    by_field = (np.moveaxis(x, 1, -1).copy().reshape(len(x), x.shape[2], -1) for x in parts)
    return np.concatenate([x.view(np.int32) for x in by_field], -1)


def split(tiles: Any, form: BlockFormat) -> tuple[Any, Any]:
    """A packed weight's float16 fields and its words, each as [tile, block, field, output]."""
    halves, words = tiles[..., : form.first_word], tiles[..., form.first_word :]
    shape = *tiles.shape[:2], -1, TILE
    return halves.view(np.float16).reshape(shape), words.reshape(shape)


def decoded(halves: Any, words: Any, form: BlockFormat) -> Any:
    """From fields as [..., block, field] to float32 [..., weight]."""
    grid = form.size // form.group, form.group // 4
    groups, quads = np.indices(grid, np.int32, sparse=True)

    def fields(*shape: int) -> Fields:
        return Fields(
            lambda at: words[..., np.broadcast_to(at, shape)],
            lambda at: halves[..., at, None, None].astype(np.float32),
            lambda x: x.astype(np.float32),
        )

    # Flattened first, since NumPy can view only a contiguous axis as bytes.
    integers = form.quad(fields(*grid), groups, quads).ravel().view(np.uint8)
    integers = integers.reshape(*words.shape[:-1], grid[0], form.group).astype(np.float32)
    scale, offset = form.factors(fields(grid[0], 1), groups)
    weights = (integers - form.zero) * scale
    return (weights if offset is None else weights + offset).reshape(*words.shape[:-2], -1)


def dequantized(tiles: Any, form: BlockFormat) -> Any:
    """A packed weight as float32 [output, depth], with the outputs that fill its last tile."""
    words, halves = (x.transpose(0, 3, 1, 2) for x in split(tiles, form))
    return decoded(words, halves, form).reshape(len(tiles) * TILE, -1)


def rows_at(tiles: Any, indices: Any, form: BlockFormat) -> Any:
    """The float32 rows with these indices, which are a vector."""
    own = split(tiles[indices // TILE], form)
    words, halves = (x[np.arange(len(indices)), :, :, indices % TILE] for x in own)
    return decoded(words, halves, form)


def rounded_activations(x: Any, form: BlockFormat) -> Any:
    """float32 `x` as a matmul with this format takes it. A NaN or infinity spoils its group."""
    xp, groups = x.__array_namespace__(), x.reshape(*x.shape[:-1], -1, form.group)
    peak = abs(groups).max(-1, keepdims=True)
    inverse = (peak > NEGLIGIBLE) * (ACTIVATION_LIMIT / xp.maximum(peak, NEGLIGIBLE))
    return (xp.round(groups * inverse) * (peak * (1 / ACTIVATION_LIMIT))).reshape(x.shape)
