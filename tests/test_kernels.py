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
    ffi,
    grouped_matmul,
    int4_matmul,
    isa,
    launch,
    layer_norm,
    matvec,
    moments,
    rotary,
    slots,
    softmax,
)
from dynamo_xla.kernels.attention import Heads, Operands
from dynamo_xla.kernels.convolution import Axis
from dynamo_xla.kernels.epilogue import Step
from dynamo_xla.kernels.matmul import Matrix, matmul
from tests.kernel_harness import SETS, guarded_launches

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
#: Without bfloat16's dot products, the sets of AVX-512 give the same code for floats.
SETTINGS = [
    (each, dtype)
    for each in SETS
    for dtype in (F32, BF16, F16)[: 3 if each == SETS[0] else 2]
    if each == SETS[0] or (each != isa.AVX512_VNNI and (each, dtype) != (isa.AVX512, F32))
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
    for rows, block in ((1, 64), (2, 32), (draw.size(250, 9), 64), (draw.size(250, 9), 32)):
        size, groups, blocks = draw.among(32, 128), draw.size(12), draw.size(4)
        nibbles = torch.randint(16, (blocks, groups * size, 2, block // 2), dtype=torch.uint8)
        x, factors = draw.tensor(rows, groups * size), draw.tensor(groups, blocks * block, 2)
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


def convolution_case(draw, groups, inputs, outputs):
    taps, stride, dilation = ([draw.size(most) for _ in range(2)] for most in (5, 3, 2))
    padding = [draw.size(4) - 1 for _ in range(2)]
    sizes = [d * (k - 1) + draw.size(24) for d, k in zip(dilation, taps, strict=True)]
    x = draw.tensor(draw.size(3), groups * inputs, *sizes, spoiled=draw.among(True, False))
    weight = draw.tensor(groups * outputs, inputs, *taps).requires_grad_()
    y = F.conv2d(x, weight, None, stride, padding, dilation, groups)
    grad = draw.tensor(*y.shape)
    axes = [*map(Axis, sizes, taps, stride, padding, dilation, y.shape[2:])]
    arrays = [draw.array(each.movedim(1, -1)) for each in (x, grad)]
    return (
        *arrays,
        draw.array(weight),
        axes,
        y.movedim(1, -1),
        torch.autograd.grad(y, weight, grad)[0],
    )


def test_convolution(draw):
    for turn in range(ROUNDS):
        groups = 3 if turn % 2 else 1
        x, grad, weight, axes, y, by_weight = convolution_case(
            draw, groups, draw.size(150), draw.size(90)
        )
        draw.check(convolution.convolve(x, weight, *axes, groups, draw.numpy), y)
        draw.check(convolution.weight_gradient(grad, x, *axes, groups), by_weight)


def test_depthwise_convolution(draw):
    for _ in range(2):
        x, grad, weight, axes, y, by_weight = convolution_case(draw, draw.size(70), 1, 1)
        draw.check(depthwise.convolve(x, weight, *axes, draw.numpy), y)
        draw.check(depthwise.weight_gradient(grad, x, *axes), by_weight)


def reference_attention(query, key, value, mask, is_causal, scale):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=bool).triu(1), -np.inf)
    return torch._safe_softmax(scores, -1) @ value


def test_attention(draw):
    for turn in range(ROUNDS):
        batch, heads, group = draw.size(2), draw.size(2), draw.size(3)
        queries, keys = draw.size(150), draw.size(300)
        features, outputs = (
            draw.size(attention.MAX_FEATURES if turn == 0 else 64) for _ in range(2)
        )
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


def test_attention_reads_only_the_used_part_of_a_cache(draw):
    length, slots = draw.size(300, 20), [2, 0]
    ends = [draw.size(length) for _ in slots]
    query, cache = draw.tensor(2, 4, 1, 24), torch.full((2, 3, 2, length, 24), np.nan).double()
    expected = []
    for row, (slot, end) in enumerate(zip(slots, ends, strict=True)):
        used = cache[:, slot, :, :end] = draw.tensor(2, 2, end, 24, spoiled=row == 1).nan_to_num(
            np.nan, np.nan, np.nan
        )
        expected.append(reference_attention(query[row, None], *used[:, None], None, False, 0.2))
    arrays = (Heads.of(draw.array(x)) for x in (query, *cache))
    given = Operands(
        *arrays, None, False, 0.2, 2, 2, 2, 1, length, jnp.array(slots), jnp.array(ends)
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
    for call in (
        lambda: matmul(Matrix(x), Matrix(x), np.float32),
        lambda: matvec.matvec(x, x, np.float32, (Step("add", (small[:3],)),)),
        lambda: layer_norm.layer_norm(x, 8, small, None, 0.1),
        lambda: depthwise.convolve(jnp.ones((1, 4, 4, 8)), small, axis, axis, np.float32),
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
