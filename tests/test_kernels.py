"""Each kernel against float64, on generated shapes, for every instruction set that can run here."""

import ctypes
import re
from pathlib import Path

import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dynamo_xla.dtypes import TO_NUMPY, numpy_copy, tensor_copy
from dynamo_xla.kernels import (
    adam,
    attention,
    codegen,
    convolution,
    depthwise,
    few_queries,
    ffi,
    grouped_matmul,
    im2col,
    indexing,
    int4_matmul,
    int8_matvec,
    isa,
    language,
    launch,
    layer_norm,
    matvec,
    moments,
    planar,
    resample,
    rotary,
    scans,
    selection,
    slots,
    softmax,
    winograd,
)
from dynamo_xla.kernels.epilogue import Output, Step
from dynamo_xla.kernels.extents import Extent
from dynamo_xla.kernels.filters import Weight
from dynamo_xla.kernels.heads import MAX_FEATURES, Heads, Operands
from dynamo_xla.kernels.matmul import Matrix, TrueSizes, matmul
from dynamo_xla.kernels.operands import Scaling
from dynamo_xla.kernels.sliding import Axis, Sliding
from tests.kernel_harness import SETS, guarded_launches

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
#: Without bfloat16's dot products, the sets of AVX-512 give the same code for floats.
SETTINGS = [
    (each, dtype)
    for each in SETS
    for dtype in (F32, BF16, F16)[: 3 if each == SETS[0] else 2]
    if each == SETS[0] or (each != isa.AVX512_VNNI and ("avx512" not in each.name or dtype != F32))
]
ROUNDS = 4


class Draws:
    def __init__(self, generator, dtype):
        self.generator, self.dtype, self.numpy = generator, dtype, TO_NUMPY[dtype]

    def size(self, most, least=1):
        """Small sizes as often as large ones."""
        return int(np.exp(self.generator.uniform(np.log(least), np.log(most + 1))))

    def among(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def tensor(self, *shape, spoiled=False):
        """In float64, with values that the dtype holds exactly."""
        x = torch.randn(shape).to(self.dtype).double()
        if spoiled:
            x.view(-1)[self.generator.integers(x.numel())] = self.among(np.nan, np.inf, -np.inf)
        return x

    def array(self, x):
        return None if x is None else jnp.asarray(numpy_copy(x.detach().to(self.dtype)))

    def check(self, actual, expected, roundings=1):
        """To the result's precision, of the largest value: sums in float32 can cancel."""
        actual, expected = tensor_copy(np.asarray(actual)), expected.detach()
        error = max(roundings * torch.finfo(self.dtype).eps, 2e-5)
        limit = error * max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=limit, equal_nan=True)


@pytest.fixture(params=range(len(SETTINGS)), ids=[f"{s.name}-{d}" for s, d in SETTINGS])
def draw(request):
    instruction_set, dtype = SETTINGS[request.param]
    generator = np.random.default_rng(request.param)
    with guarded_launches(instruction_set, generator):
        yield Draws(generator, dtype)


def stored(draw, x, is_transposed):
    return Matrix(draw.array(x.mT if is_transposed else x), is_transposed)


def test_matmul(draw):
    for turn in range(2 * ROUNDS):
        batch = draw.among((), (), (3,))
        rows, depth, columns = draw.size(300), draw.size(1300), draw.size(700)
        x = draw.tensor(*batch, rows, depth, spoiled=turn % 3 == 0)
        y = draw.tensor(*batch, depth, columns)
        operands = stored(draw, x, bool(turn & 1)), stored(draw, y, bool(turn & 2))
        draw.check(matmul(*operands, draw.numpy), x @ y)


def padded_extent(draw, size, *, is_scattered):
    """An extent, and the mask of its true elements."""
    count, mask = draw.size(size), torch.zeros(size, dtype=bool)
    order = draw.generator.permutation(size) if is_scattered else np.arange(size)
    mask[order[:count]] = True
    return Extent(jnp.int64(count), jnp.asarray(order) if is_scattered else None), mask


def test_matmul_skips_padding(draw):
    for turn in range(ROUNDS):
        batch, is_scattered, turned = (3,) * (turn == 0), turn > 1, turn % 2 == 1
        sizes = draw.size(300, 2), draw.size(300, 2), 2 * draw.size(600)
        scattered = is_scattered and not turned, False, is_scattered and turned
        pairs = [
            padded_extent(draw, n, is_scattered=s) for n, s in zip(sizes, scattered, strict=True)
        ]
        extents, (rows, columns, depth) = zip(*pairs, strict=True)
        x, y = (
            draw.tensor(*batch, *sizes[::2]) * depth,
            draw.tensor(*batch, *sizes[:0:-1]) * depth[:, None],
        )
        expected = torch.where(rows[:, None] & columns, x @ y, np.nan)  # unwritten memory is NaN
        true = TrueSizes(Extent(jnp.int64(2)) if batch else None, *extents)
        if batch:
            expected[2:] = np.nan
        draw.check(
            matmul(stored(draw, x, turned), stored(draw, y, False), draw.numpy, (), true), expected
        )


def test_rows_skip_padding(draw):
    x = draw.tensor(draw.size(900, 2), draw.size(200, 8))
    (extent, rows), length = padded_extent(draw, len(x), is_scattered=True), x.shape[1]
    x[~rows] = np.nan
    actual = softmax.softmax(draw.array(x.nan_to_num()), softmax.PLAIN, draw.numpy, extent)
    draw.check(actual, x.softmax(1))
    _, *statistics = layer_norm.layer_norm(draw.array(x), length, None, None, 0.1, extent)
    given = draw.array(x), draw.array(x), length, *statistics, None, extent
    draw.check(layer_norm.layer_norm_backward(*given)[2], x[rows].sum(0))


def test_scaled_integer_weights(draw):
    for groups, size, rows in (
        (1, draw.size(900), 3),
        (draw.size(9), 32, 1),
        (5, 16, 70),
        (1, 600, 9),
    ):
        x, count = draw.tensor(rows, groups * size), draw.size(200)
        weight = torch.randint(-128, 128, (count, groups, size), dtype=torch.int8)
        scales, zeros = (
            torch.rand(count, groups) / 64,
            torch.randint(-9, 9, (count, groups)).float(),
        )
        expected = x @ ((weight - zeros[..., None]) * scales[..., None]).flatten(1).double().T
        scaling = Scaling(jnp.asarray(scales.numpy()), jnp.asarray(zeros.numpy()), groups, size)
        x, weight = draw.array(x), jnp.asarray(weight.flatten(1).numpy())
        if rows <= matvec.MAX_ROWS:
            draw.check(matvec.matvec(x, weight, draw.numpy, (), scaling), expected)
        draw.check(matmul(Matrix(x), Matrix(weight, True, scaling), draw.numpy), expected)


@pytest.mark.parametrize("instruction_set", SETS, ids=lambda each: each.name)
def test_matmuls_of_bytes_are_exact(instruction_set):
    draw = Draws(np.random.default_rng(0), F32)
    with guarded_launches(instruction_set, draw.generator):
        for rows in (1, 4, 7, 29):
            depth, values = 4 * draw.size(500), [-128, -128, 127, *range(-128, 128, 51)]
            x, weight = (draw.generator.choice(values, (n, depth)) for n in (rows, draw.size(200)))
            actual = int8_matvec.int8_matvec(*(jnp.asarray(each, np.int8) for each in (x, weight)))
            np.testing.assert_array_equal(actual, x @ weight.T)


def test_matvec(draw):
    for rows in range(1, matvec.MAX_ROWS + 1):
        x = draw.tensor(rows, draw.size(700))
        weight = draw.tensor(draw.size(300), x.shape[1], spoiled=rows % 3 == 0)
        draw.check(matvec.matvec(draw.array(x), draw.array(weight), draw.numpy), x @ weight.T)


def test_integer_weights(draw):
    for dtype, low in ((np.int8, -128), (np.uint8, 0)):
        x, count = draw.tensor(40, draw.size(600)) / 64, draw.size(200)
        weight = draw.generator.integers(low, low + 256, (count, x.shape[1])).astype(dtype)
        expected, weight = x @ torch.tensor(weight).double().T, jnp.asarray(weight)
        draw.check(matmul(Matrix(draw.array(x)), Matrix(weight, True), draw.numpy), expected)
        draw.check(matvec.matvec(draw.array(x[:2]), weight, draw.numpy), expected[:2])


def test_4_bit_weights(draw):
    for turn, (rows, block) in enumerate(
        (*[(1, 64), (1, 32)] * 2, (2, 32), (draw.size(250, 9), 64), (draw.size(250, 9), 32))
    ):
        size, groups, blocks = draw.among(32, 128), draw.size(12), draw.size(4)
        nibbles = torch.randint(16, (blocks, groups * size, 2, block // 2), dtype=torch.uint8)
        x = draw.tensor(rows, groups * size)
        x[0, -1] = np.inf if turn in (2, 3) else x[0, -1]
        factors = draw.tensor(groups, blocks * block, 2)
        weight = (nibbles.transpose(0, 1).reshape(groups, size, -1) - 8.0) * factors[:, None, :, 0]
        weight = (weight + factors[:, None, :, 1]).flatten(0, 1)
        packed = jnp.asarray((nibbles[:, :, 0] | nibbles[:, :, 1] << 4).numpy())
        actual = int4_matmul.int4_matmul(
            draw.array(x), packed, draw.array(factors), block, draw.numpy
        )
        draw.check(actual, x @ weight)


def test_epilogues(draw):
    x = torch.cat([draw.tensor(300) * 4, torch.tensor([0, 100, -100, np.nan, np.inf, -np.inf])])
    x, ones = x[:, None].expand(-1, 19), torch.ones(1, 19)
    row, matrix = draw.tensor(19), draw.tensor(*x.shape)
    cases = {
        "gelu": x * torch.special.ndtr(x),
        "gelu_tanh": x * torch.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        "silu": F.silu(x),
    }
    cases = [((Step(name),), expected) for name, expected in cases.items()]
    by_row, by_element = (draw.array(row),), (draw.array(matrix),)
    chain = Step("sub", by_row), Step("clamp", (0.0, 6.0)), Step("mul", by_element, is_matrix=True)
    for steps, expected in [*cases, (chain, (x - row).clamp(0, 6) * matrix)]:
        actual = matmul(Matrix(draw.array(x[:, :1])), Matrix(draw.array(ones)), draw.numpy, steps)
        draw.check(actual[:300], expected[:300], 2)
        draw.check(actual[300:], expected[300:], 2)


@pytest.mark.parametrize("instruction_set", SETS, ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("function", "low", "high", "error"),
    [(language.exp, -87, 88.7, 2**-22), (language.short_exp, -87, 88, 3e-7)],
)
def test_exponentials_are_as_exact_as_they_say(instruction_set, function, low, high, error):
    def _exponentials(x, count, out):
        for _ in language.tasks(1):
            with language.interleaved(2):
                for at, tail in language.vectors(count):
                    (out + at).store(function((x + at).load(tail)), tail)

    _exponentials.__name__ += function.__name__
    generator = np.random.default_rng(0)
    x = np.float32([0, -np.inf, -200, np.nan, *generator.uniform(low, high, 100_001)])
    with guarded_launches(instruction_set, generator):
        (actual,) = launch.launch(_exponentials, x, len(x), launch.Result(x.shape), work=1)
    np.testing.assert_array_equal(actual[:4], [1, 0, 0, np.nan])
    np.testing.assert_allclose(actual[4:], np.exp(np.float64(x[4:])), rtol=error)


def test_grouped_matmuls(draw):
    for turn in range(ROUNDS):
        groups, rows, depth, columns = draw.size(6), draw.size(700), draw.size(600), draw.size(200)
        given = draw.generator.integers(-rows // 4, rows * 5 // 4 + 1, groups)
        given = given if turn == 0 else np.sort(given)  # ends are data, and may be anything
        bounds = [0, *np.maximum.accumulate(given.clip(0, rows))]
        x, grad = draw.tensor(rows, depth), draw.tensor(rows, columns)
        weights, expected = draw.tensor(groups, depth, columns), torch.zeros_like(grad)
        parts = [*map(slice, bounds, bounds[1:])]
        for part, weight in zip(parts, weights, strict=True):
            expected[part] = x[part] @ weight
        rest = jnp.asarray(given), draw.numpy
        actual = grouped_matmul.grouped_matmul(
            draw.array(x), stored(draw, weights, turn % 2 == 0), *rest
        )
        draw.check(actual, expected)
        actual = grouped_matmul.grouped_outer_matmul(draw.array(x), draw.array(grad), *rest)
        draw.check(actual, torch.stack([x[part].T @ grad[part] for part in parts]))


def check_convolution(draw, kernel, groups, inputs, outputs, window=None):
    """With a weight that is stored in either order, and with padding after the true images."""
    taps, stride, dilation = window or ([draw.size(most) for _ in range(2)] for most in (5, 3, 2))
    padding, images = [draw.size(4) - 1 for _ in range(2)], draw.size(3)
    sizes = [d * (k - 1) + draw.size(24, 2) for d, k in zip(dilation, taps, strict=True)]
    x = draw.tensor(images + 1, groups * inputs, *sizes, spoiled=draw.among(True, False))
    weight = draw.tensor(groups * outputs, inputs, *taps).requires_grad_()
    y = F.conv2d(x[:images], weight, None, stride, padding, dilation, groups)
    grad = draw.tensor(images + 1, *y.shape[1:])
    (by_weight,) = torch.autograd.grad(y, weight, grad[:images])
    axes = map(Axis, sizes, taps, stride, padding, dilation, y.shape[2:])
    sliding = Sliding(*axes, groups, Extent(jnp.int64(images)))
    x, grad = (draw.array(each.movedim(1, -1)) for each in (x, grad))
    expected = F.pad(y.movedim(1, -1), [0] * 7 + [1], value=np.nan)
    turned = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    reverse = range(taps[0] * taps[1])[::-1]
    for given in (Weight(draw.array(weight)), Weight(draw.array(turned), True, reverse)):
        draw.check(kernel.convolve(x, given, sliding, Output.of(grad.shape, draw.numpy)), expected)
    draw.check(kernel.weight_gradient(grad, x, sliding), by_weight)


def test_convolution(draw):
    for turn in range(ROUNDS):
        check_convolution(draw, convolution, 3 if turn % 2 else 1, draw.size(150), draw.size(90))


@pytest.mark.parametrize("size", [(2, 9, 7), (3, 30, 41)], ids=["odd images", "several blocks"])
def test_a_weight_gradient_over_an_even_number_of_pixels(draw, size):
    """bfloat16's dot products take two pixels at once, even from different rows or images."""
    (images, *sides), groups = size, draw.among(1, 2)
    x = draw.tensor(images, groups * draw.size(60), *sides)
    weight = draw.tensor(groups * draw.size(40), x.shape[1] // groups, 3, 3).requires_grad_()
    y = F.conv2d(x, weight, padding=1, groups=groups)
    grad, sliding = draw.tensor(*y.shape), Sliding(*(Axis(n, 3, 1, 1, 1, n) for n in sides), groups)
    images = (draw.array(each.movedim(1, -1)) for each in (grad, x))
    draw.check(convolution.weight_gradient(*images, sliding), *torch.autograd.grad(y, weight, grad))


def test_im2col_and_col2im(draw):
    for turn in range(ROUNDS):
        taps, stride, dilation = ([draw.size(n) for _ in range(2)] for n in (turn + 1, 3, 2))
        padding, images = [draw.size(3) - 1 for _ in range(2)], draw.size(3)
        sizes = [d * (k - 1) + draw.size(9, 2) for d, k in zip(dilation, taps, strict=True)]
        x = draw.tensor(images + 1, draw.size(700, 1 + 520 * (turn == 1)), *sizes, spoiled=turn > 1)
        x[images:], weight = 0, draw.tensor(draw.size(40), x.shape[1], *taps).requires_grad_()
        y = F.conv2d(x.requires_grad_()[:images], weight, None, stride, padding, dilation)
        grad = F.pad(draw.tensor(*y.shape), [0] * 7 + [1])
        by_image, by_weight = torch.autograd.grad(y, (x, weight), grad[:images])
        plain, transposed = (
            Sliding(
                *map(Axis, of, taps, stride, padding, dilation, to), 1, Extent(jnp.int64(images))
            )
            for of, to in ((sizes, y.shape[2:]), (y.shape[2:], sizes))
        )
        x, grad = (draw.array(each.movedim(1, -1)) for each in (x, grad))
        for actual, expected in (
            (im2col.convolve(x, draw.array(weight), plain, draw.numpy), y),
            (
                im2col.convolve_transposed(grad, draw.array(weight), transposed, draw.numpy),
                by_image,
            ),
        ):
            expected = F.pad(expected[:images].movedim(1, -1), [0] * 7 + [1], value=np.nan)
            draw.check(actual, expected.flatten(0, 2))
        draw.check(im2col.weight_gradient(grad, x, plain), by_weight.flatten(1))


def test_winograd(draw):
    for _ in range(ROUNDS):
        window = [3, 3], [1, 1], [1, 1]
        check_convolution(draw, winograd, 1, draw.size(600), draw.size(200), window)


def test_depthwise_convolution(draw):
    lanes = isa.current().lanes
    widest = depthwise._MAX_GROUP // lanes * lanes
    for group in (1, draw.among(2, 4), draw.among(lanes, 16), widest):
        check_convolution(draw, depthwise, draw.size(70 // group, 2), group, group)


def test_planar_convolution(draw):
    for turn in range(2 * ROUNDS):
        taps, stride, dilation = ([draw.size(most) for _ in range(2)] for most in (7, 3, 2))
        padding, channels = [draw.size(6) - 2 for _ in range(2)], draw.size(9, 2)
        counts = draw.among(
            (1, draw.size(400, 100)), (draw.size(60, 34), 3), (11, draw.size(40, 10))
        )
        columns = zip(counts, taps, stride, dilation, padding, strict=True)
        sizes = [
            max((n - 1) * s + (k - 1) * d + draw.size(s) - 2 * p, 1) for n, k, s, d, p in columns
        ]
        x = draw.tensor(draw.size(3), channels, *sizes, spoiled=turn % 2)
        weight, bias = (
            draw.tensor(channels, 1, *taps).requires_grad_(),
            draw.among(None, draw.tensor(channels)),
        )
        bordered = F.pad(x, [p for p in padding[::-1] for _ in range(2)])
        y = F.conv2d(bordered, weight, bias, stride, 0, dilation, channels)
        grad = draw.tensor(*y.shape)
        sliding = Sliding(*map(Axis, sizes, taps, stride, padding, dilation, y.shape[2:]), channels)
        draw.check(planar.convolve(*map(draw.array, (x, weight, bias)), sliding, draw.numpy), y)
        actual = planar.weight_gradient(draw.array(grad), draw.array(x), sliding)
        draw.check(actual, torch.autograd.grad(y, weight, grad)[0].flatten(1))


def reference_attention(query, key, value, mask, is_causal, scale):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=bool).triu(1), -np.inf)
    return torch._safe_softmax(scores, -1) @ value


def test_attention(draw):
    for turn in (*range(ROUNDS), 4, 6):
        batch, heads, group = draw.size(2), draw.size(2), draw.size(3)
        queries = draw.size(150 if turn < ROUNDS else few_queries.MAX_QUERIES // group)
        keys = draw.size(300)
        features, outputs = (draw.size(MAX_FEATURES if turn % 4 == 0 else 64) for _ in range(2))
        features += features % 2 * (turn > 1)  # bfloat16's dot products take pairs
        shapes = [
            (heads * group, queries, features),
            (heads, keys, features),
            (heads, keys, outputs),
        ]
        inputs = [draw.tensor(batch, *shape).requires_grad_() for shape in shapes]
        mask, is_causal, inside = None, bool(turn & 1), draw.among(True, False)
        if turn & 2:  # with rows that may attend to nothing
            mask = draw.tensor(*(draw.among(1, n) for n in (batch, heads * group, queries)), keys)
            mask[(mask > 0.5) | (mask[..., :1] > 1)] = -np.inf
        expected = reference_attention(*inputs, mask, is_causal, features**-0.5)
        grad = draw.tensor(*expected.shape)
        given = Operands(
            *(Heads.of(draw.array(x), heads_inside=inside) for x in inputs),
            None if mask is None else Heads.of(draw.array(mask)),
            *(is_causal, features**-0.5, batch, heads, group, queries, keys),
        )
        out, logsumexp = attention.attention(given, heads_inside=inside)
        draw.check(out, expected)
        saved = Heads.of(draw.array(grad)), Heads.of(out), logsumexp
        grads = attention.attention_backward(given, *saved, heads_inside=inside)
        for pair in zip(grads, torch.autograd.grad(expected, inputs, grad), strict=True):
            draw.check(*pair, 2)


def test_attention_skips_padding(draw):
    shape = 3, 2, draw.size(200, 2), 24
    query, key, value = (draw.tensor(*shape) for _ in range(3))
    (queries, _), (keys, _) = (padded_extent(draw, shape[2], is_scattered=False) for _ in range(2))
    expected, (rows, used) = torch.full(shape, np.nan).double(), (int(queries.size), int(keys.size))
    key[:, :, used:] = value[:, :, used:] = np.nan
    parts = query[:2, :, :rows], key[:2, :, :used], value[:2, :, :used]
    expected[:2, :, :rows] = reference_attention(*parts, None, False, 0.2)
    arrays, true = (
        (Heads.of(draw.array(x)) for x in (query, key, value)),
        (Extent(2), queries, keys),
    )
    given = Operands(*arrays, None, False, 0.2, 3, 2, 1, shape[2], shape[2], true=true)
    draw.check(attention.attention(given, heads_inside=False)[0], expected)


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_reads_only_the_used_part_of_a_cache(draw, queries):
    length, slots = draw.size(300, 20), [2, 0]
    ends = [draw.size(length) for _ in slots]
    query, cache = (
        draw.tensor(2, 4, queries, 24),
        torch.full((2, 3, 2, length, 24), np.nan).double(),
    )
    expected = []
    for row, (slot, end) in enumerate(zip(slots, ends, strict=True)):
        used = cache[:, slot, :, :end] = draw.tensor(2, 2, end, 24, spoiled=row == 1).nan_to_num(
            np.nan, np.nan, np.nan
        )
        expected.append(reference_attention(query[row, None], *used[:, None], None, False, 0.2))
    arrays = (Heads.of(draw.array(x)) for x in (query, *cache))
    given = Operands(
        *arrays, None, False, 0.2, 2, 2, 2, queries, length, jnp.array(slots), jnp.array(ends)
    )
    draw.check(attention.attention(given, heads_inside=False)[0], torch.cat(expected))


def test_layer_norm(draw):
    for turn in range(ROUNDS):
        length = draw.size(3000, 8)
        x = draw.tensor(draw.size(60), length, spoiled=turn == 3)
        inputs = [each.requires_grad_() for each in (x, draw.tensor(length), draw.tensor(length))]
        grad, expected = draw.tensor(*x.shape), F.layer_norm(x, [length], *inputs[1:], 1e-3)
        x, weight, bias = map(draw.array, inputs)
        y, *statistics = layer_norm.layer_norm(x, length, weight, bias, 1e-3)
        draw.check(y, expected)
        grads = layer_norm.layer_norm_backward(draw.array(grad), x, length, *statistics, weight)
        for pair in zip(grads, torch.autograd.grad(expected, inputs, grad), strict=True):
            draw.check(*pair)


def test_moments(draw):
    for turn in range(ROUNDS):
        x = draw.tensor(draw.size(3), draw.size(900), draw.size(600), spoiled=turn == 0)
        x = (x + 100 * (turn % 2)).to(draw.dtype).double()
        by_row = moments.row_moments(draw.array(x), x.shape[2])
        for axis, (mean, variance) in ((2, by_row), (1, moments.column_moments(draw.array(x)))):
            draw.check(mean.ravel(), x.mean(axis).ravel())
            draw.check(variance.ravel(), x.var(axis, correction=0).ravel())


def test_gradient_sums(draw):
    for turn in range(ROUNDS):
        shape = draw.size(3), draw.size(900), draw.size(600) if turn % 2 else 1
        grad, x = draw.tensor(*shape), draw.tensor(*shape, spoiled=turn > 1)
        means = draw.tensor(*shape[::2])
        sums = moments.gradient_sums(*map(draw.array, (grad, x, means)))
        for actual, terms in zip(sums, (grad, grad * (x - means[:, None])), strict=True):
            draw.check(actual, terms.sum(1))


def test_index_add(draw):
    for turn in range(ROUNDS):
        size, count, width = (
            draw.size(50),
            draw.size(90),
            draw.size(99) + indexing.MAX_SUMS * (turn == 3),
        )
        x, source = draw.tensor(size, width), draw.tensor(count, width, spoiled=True)
        index = torch.randint(-1, size + 1, (count,))
        is_inside = (index >= 0) & (index < size)
        expected = (x * (turn % 2)).index_add(0, index[is_inside], source[is_inside])
        given = draw.array(x) if turn % 2 else None, size, jnp.asarray(index), draw.array(source)
        draw.check(indexing.index_add(*given, draw.numpy), expected)


def test_take_rows(draw):
    for _ in range(ROUNDS):
        x = draw.tensor(draw.size(50), 2 * draw.size(300), spoiled=True)
        index = torch.randint(-2, len(x) + 2, (draw.size(9), draw.size(90)))
        actual = indexing.take_rows(draw.array(x), jnp.asarray(index))
        draw.check(actual, x[index.clamp(0, len(x) - 1)], 0)


def test_gather_and_scatter_add(draw):
    for _ in range(ROUNDS):
        x = draw.tensor(draw.size(40, 2), draw.size(900), spoiled=True)
        source = draw.tensor(len(x), draw.size(900))
        index, culprits = torch.randint(x.shape[1], source.shape), torch.zeros(len(x)).long()
        expected = x.gather(1, index), x.scatter_add(1, index, source)
        index[0, -1] = culprits[0] = draw.among(-1, x.shape[1], 1 << 40)
        given = draw.array(x), jnp.asarray(index)
        found = indexing.gather(*given), indexing.scatter_add(*given, draw.array(source))
        for (actual, reported), wanted in zip(found, expected, strict=True):
            draw.check(actual[1:], wanted[1:])
            same(reported, culprits)


def test_softmax(draw):
    kinds = {
        softmax.PLAIN: torch.softmax,
        softmax.SAFE: torch._safe_softmax,
        softmax.LOG: torch.log_softmax,
    }
    for kind, function in [*kinds.items()] * 2:
        x = draw.tensor(draw.size(60, 4), draw.size(3000), spoiled=True) * 8
        x[0] = -np.inf
        expected, grad = function(x.requires_grad_(), -1), draw.tensor(*x.shape)
        draw.check(y := softmax.softmax(draw.array(x), kind, draw.numpy), expected)
        backward = (
            torch._log_softmax_backward_data
            if kind == softmax.LOG
            else torch._softmax_backward_data
        )
        expected = backward(grad, tensor_copy(np.asarray(y)).double(), -1, x.dtype)
        draw.check(softmax.softmax_backward(draw.array(grad), y, kind, draw.numpy), expected)


def with_ties(draw, *shape):
    """Few distinct values, with both zeros, NaNs of both signs and infinities in some rows."""
    x = (draw.tensor(*shape) * draw.among(1, 30)).round()
    special = torch.tensor([-0.0, np.nan, -np.nan, np.inf, -np.inf]).double()
    is_special = torch.rand(shape) < 0.1 * torch.randint(2, (*shape[:-1], 1))
    return torch.where(is_special, special[torch.randint(5, shape)], x).to(draw.dtype).double()


def same(actual, expected):
    actual = tensor_copy(np.asarray(actual))
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def test_scans(draw):
    for _ in range(ROUNDS):
        shape = draw.size(60), draw.size(3000)
        x = draw.tensor(*shape, spoiled=True)
        same(scans.cumsum(draw.array(x)), x.to(draw.dtype).cumsum(-1))
        x = with_ties(draw, *shape)
        for largest, scan in ((True, torch.cummax), (False, torch.cummin)):
            found = scans.cumulative_extreme(draw.array(x), largest=largest)
            for pair in zip(found, scan(x, -1), strict=True):
                same(*pair)


def test_selection(draw):
    for _ in range(2 * ROUNDS):
        x = with_ties(draw, draw.size(60), draw.size(3000))
        k, ranks = draw.size(min(selection.MAX_K, x.shape[1])), torch.randint_like(x, x.shape[1])
        rising, falling = (x.argsort(stable=True, descending=each) for each in (False, True))
        same(selection.top_k(draw.array(x), k, selection.LARGEST), falling[:, :k])
        same(selection.top_k(draw.array(x), k, selection.SMALLEST), rising[:, :k])
        same(selection.top_k(draw.array(x), 1, selection.ARGMIN), x.argmin(-1, keepdim=True))
        ranks = ranks[:, :1].long()
        same(selection.select(draw.array(x), jnp.asarray(ranks)), rising.gather(1, ranks)[:, 0])


def test_resample(draw):
    def table_and_result(x, axis):
        size, count, taps = x.shape[axis], draw.size(200), draw.among(1, 1, 2, 5)
        positions = np.arange(count)[:, None] * draw.among(1, 1, 2) + np.arange(taps)
        positions = draw.among(positions % size, np.where(positions < size, positions, -1))
        weights = draw.among(None, draw.generator.normal(size=positions.shape).astype(np.float32))
        terms = x.movedim(axis, -1)[..., positions]
        terms = terms if weights is None else terms * torch.tensor(weights)
        y = torch.where(torch.tensor(positions >= 0), terms, 0).sum(-1).movedim(-1, axis)
        return resample.Table.of(positions, weights, size), y

    for turn in range(3 * ROUNDS):
        x = draw.tensor(draw.size(5), draw.size(100), draw.size(300), spoiled=turn % 2)
        down, y = table_and_result(x, 1) if turn % 3 else (None, x)
        across, y = table_and_result(y, 2)
        draw.check(resample.resample(draw.array(x), down, across, draw.numpy), y)


def test_edge_padding(draw):
    for mode in ("reflect", "edge", "wrap") * 2:
        x = draw.tensor(draw.size(5), draw.size(30, 2), draw.size(200, 33), spoiled=True)
        down, across = (
            np.pad(np.arange(size), (draw.size(9) - 1, draw.size(9)), mode) for size in x.shape[1:]
        )
        tables = [
            resample.Table.of(at[:, None], None, n)
            for at, n in zip((down, across), x.shape[1:], strict=True)
        ]
        draw.check(resample.resample(draw.array(x), *tables, draw.numpy), x[:, down][..., across])
        draw.check(resample.resample(draw.array(x), None, tables[1], draw.numpy), x[..., across])


def test_adam(draw):
    for is_wanted in (1, 0):
        size = draw.size(100_000, 10_000)
        old = p, mean, square = draw.tensor(size), draw.tensor(size), draw.tensor(size).abs()
        grad = draw.tensor(size, spoiled=True)
        numbers = adam.Coefficients(is_wanted, 0.9, 0.2, 0.1, 0.8, 0.2, 1.5, 0.01, 0.3)
        g = grad + 0.2 * p
        mean, square = mean.lerp(g, 0.1), 0.8 * square + 0.2 * g * g
        new = 0.9 * p - 0.3 * mean / (square.sqrt() * 1.5 + 0.01), mean, square
        actual = adam.adam(draw.array(grad), [*map(draw.array, old)], numbers)
        for pair in zip(actual, new if is_wanted else old, strict=True):
            draw.check(*pair)


def test_an_operand_that_is_too_small_is_refused():
    x, small = jnp.ones((4, 8), np.float32), jnp.ones(7, np.float32)
    heads, axis = Heads.of(x[None, None]), Axis(4, 1, 1, 0, 1, 4)
    image, out = jnp.ones((1, 4, 4, 8)), Output.of((1, 4, 4, 8), np.float32)
    for call in (
        lambda: matmul(Matrix(x), Matrix(x), np.float32),
        lambda: matvec.matvec(x, x, np.float32, (Step("add", (small[:3],)),)),
        lambda: layer_norm.layer_norm(x, 8, small, None, 0.1),
        lambda: selection.top_k(x, 9, selection.LARGEST),
        lambda: selection.select(x, small),
        lambda: indexing.index_add(x, 5, jnp.arange(4), x, x.dtype),
        lambda: indexing.gather(x, jnp.zeros((5, 1), int)),
        lambda: indexing.scatter_add(x, jnp.zeros((4, 9), int), x),
        lambda: moments.gradient_sums(x[None], x[None], small[None]),
        lambda: resample.resample(x, None, resample.Table.of(np.ones((3, 1)), None, 9), x.dtype),
        lambda: resample.Table.of(np.full((3, 1), 8), None, 8),
        lambda: depthwise.convolve(image, Weight(x[:, :1, None]), Sliding(axis, axis, 8), out),
        lambda: convolution.convolve(image, Weight(x[..., None]), Sliding(axis, axis, 1), out),
        lambda: im2col.convolve(image, x[:, :7], Sliding(axis, axis, 1), np.float32),
        lambda: im2col.convolve_transposed(
            image, x.T[..., None].repeat(2, 2), Sliding(axis, axis, 1), np.float32
        ),
        lambda: planar.weight_gradient(small, image, Sliding(axis, axis, 4)),
        lambda: indexing.take_rows(x[:, :7].astype(np.float16), jnp.arange(3)),
        lambda: matvec.matvec(x, x, np.float32, (), Scaling(small, small, 1, 8)),
        lambda: matmul(
            Matrix(x), Matrix(x, True), np.float32, (), TrueSizes(rows=Extent(1, small))
        ),
        lambda: attention.attention(
            Operands(heads, heads, heads, None, False, 1.0, 1, 1, 1, 4, 5), heads_inside=False
        ),
    ):
        with pytest.raises(ValueError, match="the others call for"):
            call()


def test_a_kernel_compiles_for_neon(monkeypatch):
    variants = []
    monkeypatch.setattr(isa, "current", lambda: isa.NEON)
    monkeypatch.setattr(
        launch, "custom_call", lambda variant, *_: variants.append(variant) or [None]
    )
    x = Matrix(np.ones((40, 40), jnp.bfloat16), is_transposed=True)
    matmul(x, x, np.float32, (Step("gelu"),))
    code = codegen.object_file(variants[0].module(), isa.NEON)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # AArch64's number


STRUCTURES = {
    "Extension_Base": ffi.Extension,
    "Metadata_Extension": ffi.MetadataExtension,
    "Api_Version": ffi.ApiVersion,
    "Error_Destroy_Args": ffi.ErrorDestroy,
    "ThreadPool_Schedule_Args": ffi.Schedule,
    "ThreadPool_NumThreads_Args": ffi.NumThreads,
    **{
        name: getattr(ffi, name)
        for name in ("Metadata", "Buffer", "Args", "Rets", "CallFrame", "Api")
    },
}


#: Later headers have other names for the same things.
RENAMED = {
    "XLA_FFI_InternalExtension": "XLA_FFI_Extension_Base",
    "Error_GetDetails": "Error_GetMessage",
    "InvokeContext_Get": "ExecutionContext_Get",
}


def test_the_structures_are_those_of_jaxlibs_header():
    header = (Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h").read_text()
    header = re.sub(r"//.*", "", header)
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", r"void* \1;", header)
    for new, old in RENAMED.items():
        header = header.replace(new, old)
    major, minor = (
        int(re.search(rf"#define XLA_FFI_API_{n} (\d+)", header)[1]) for n in ("MAJOR", "MINOR")
    )
    assert major == ffi.VERSION[0] and minor >= ffi.VERSION[1]
    assert f"XLA_FFI_Extension_Metadata = {ffi.METADATA_EXTENSION}," in header
    sizes = {"size_t": 8, "int64_t": 8, "int": 4, "XLA_FFI_Handler_Traits": 4}
    sizes |= dict.fromkeys(re.findall(r"typedef enum \{[^}]*\} (\w+);", header), 4)
    sizes |= {f"XLA_FFI_{name}": ctypes.sizeof(own) for name, own in STRUCTURES.items()}
    for name, own in STRUCTURES.items():
        body = re.search(rf"struct XLA_FFI_{name} \{{(.*?)\}}", header, re.S)[1]
        declared = re.findall(r"(\w+)(\**) (\w+);", body)
        is_embedded = name in ("Extension_Base", "Api_Version", "Args")
        declared = declared if is_embedded else declared[: len(own._fields_)]
        theirs = [(field, 8 if stars else sizes[kind]) for kind, stars, field in declared]
        assert [(field, ctypes.sizeof(kind)) for field, kind in own._fields_] == theirs


def test_writes_to_slots_stay_inside_the_cache(draw):
    for _ in range(ROUNDS):
        rows, heads, tokens, length = draw.size(4), draw.size(3), draw.size(9), draw.size(20)
        widths, generator = (draw.size(70), draw.size(70)), draw.generator
        caches = [draw.tensor(3, heads, length, width) for width in widths]
        news = [draw.tensor(rows, heads, tokens, width, spoiled=True) for width in widths]
        own, ends = generator.integers(-1, 4, rows), generator.integers(0, length + 3, rows)
        positions = generator.integers(-1, length + 2, (rows, tokens))
        given = [Heads.of(draw.array(x), heads_inside=draw.among(True, False)) for x in news]
        places = map(jnp.asarray, (own, positions, ends))
        results = slots.write_to_slots([*map(draw.array, caches)], given, *places)
        for result, cache, new in zip(results, caches, news, strict=True):
            for (row, token), at in np.ndenumerate(positions):
                if 0 <= own[row] < 3 and 0 <= at < min(length, ends[row]):
                    cache[own[row], :, at] = new[row, :, token]
            draw.check(result, cache)


def test_rotary(draw):
    for turn in range(ROUNDS):
        rows, tokens, half = draw.size(3), draw.size(9), draw.size(70)
        x = draw.tensor(rows, draw.size(4), tokens, 2 * half, spoiled=turn == 0)
        cos, sin = (draw.tensor(draw.among(1, rows), 1, tokens, 2 * half) for _ in range(2))
        actual = rotary.rotary(*map(draw.array, (x, cos, sin)), heads_inside=bool(turn % 2))
        draw.check(actual, x * cos + torch.cat([-x[..., half:], x[..., :half]], 3) * sin, 2)
