"""Eager's answers where XLA's or JAX's conventions differ."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_close, check, gradients, on_xla, xla

NAN, INF = float("nan"), float("inf")
EXACT = {"rtol": 0, "atol": 0}


def test_mixed_types_promote_as_in_torch():
    def function(ids, half, flags, scale):
        return [
            *(ids * 0.25, ids / (ids + 1), ids + half, half * scale, half + half.bfloat16()),
            *(flags.sum(), ids.int().cumsum(0), ids.sqrt(), torch.cat([flags, ids, half])),
            *(torch.where(flags, 1, 0.5), ids.to(torch.uint8) - 50, half == 0.1, flags + flags),
        ]

    ids = torch.randint(0, 40, (6,))
    check(function, ids, torch.full((6,), 0.1).half(), ids > 15, torch.tensor(1.5).double())


def test_64_bit_values_keep_every_bit():
    nanos = 1_650_000_000_000_000_000 + torch.arange(8) * 377
    check(lambda n: (n.diff(), n // 1_000_000, n >> 33, n > 1_650_000_000_000_001_000, n**2), nanos)
    check(lambda x: ((x - 1.0) * 1e12, (x * 1e200).log()), 1 + torch.rand(8).double() * 1e-11)


def test_empty_and_0d_tensors():
    def function(none, weight, scalar):
        reduced = none.sum(0), none.mean(0), none.prod(0), (none > 0).all(), none.T @ none
        return (
            *reduced,
            F.linear(none, weight),
            scalar.softmax(-1),
            scalar.cumsum(0),
            scalar.argmax(),
        )

    check(function, torch.randn(0, 5), torch.randn(3, 5), torch.randn(()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [70, 8192])
def test_reductions_keep_nan_at_every_size(dtype, width):
    def function(x):
        pooled = F.max_pool2d(x[None], 2), F.adaptive_max_pool2d(x[None], 1)
        ranked = x.topk(2).values, x.argmax(1), x.cummax(1).values, x.median(1).values
        extremes = x.amax(1), x.amin(0), x.min(), x.relu(), x.clamp(-1, 1), x.norm(INF, 1)
        kept = x.relu(), x.clamp(-1, 1), F.hardtanh(x), torch.minimum(x, x * 0.5), *pooled
        summed = [each.abs().sum(-1).isnan() for each in kept]
        return *extremes, *pooled, *ranked, x.softmax(1), x.logsumexp(1), x * 0, x - x, *summed

    x = torch.randn(8, width).to(dtype)
    x[0, 37], x[1, 2], x[2], x[3, 5] = NAN, INF, -INF, -NAN
    check(function, x)


def test_algebra_does_not_hide_overflow_or_rounding():
    def function(x):
        overflow = x.exp().log(), x.exp() / (x - 1).exp(), x.exp() * (-x).exp(), (x * 1e30) * 1e-30
        return *overflow, (x + 1e9) - 1e9, (x * x).sqrt(), (x**2).log(), x.exp() ** 0.01

    check(function, torch.tensor([3.0, 120.0, -150.0, 1e20]))


def test_division_rounds_as_in_eager():
    def function(x):
        by_tensor = x / torch.full_like(x, 41), x / x.new_tensor([41.0]), x / (x[41:42])
        return x / 41, (x / 41).floor(), x // 41, x % -2.5, (x / 2).round(), *by_tensor

    check(function, torch.arange(5000.0), **EXACT)
    check(lambda x: x.log2().floor(), 2.0 ** torch.arange(-20.0, 40), **EXACT)
    signed = torch.tensor([-13, 13, -13, 13, 2**40 + 1]), torch.tensor([4, -4, -4, 4, -3])
    check(lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)), *signed)


def test_16_bit_floats_accumulate_wide_and_round_after_each_op():
    x = torch.rand(2, 3000) + 0.5
    check(
        lambda b, h: (b.sum(1), b @ b.T, h.mean(1), h.norm(dim=1)), x.bfloat16(), (x * 300).half()
    )
    check(lambda b: (b * 3.3 + b) * b - b, x.bfloat16(), **EXACT)
    check(lambda x: (x * 1.01).bfloat16().float().sum(1), torch.full((8, 4096), 89.0), **EXACT)


def test_sorting_is_stable_and_ties_go_to_the_first():
    def function(x):
        return (
            *x.sort(dim=1, stable=True),
            *x.sort(dim=1, stable=True, descending=True),
            x.argmax(1),
            *x.min(1),
        )

    check(function, torch.randint(0, 3, (3, 40)) * torch.randn(3, 40).sign())


def test_complex_numbers_with_a_pending_conjugation():
    z, w = torch.randn(2, 3, 4, dtype=torch.complex64)

    def function(z, w):
        return z * w + 0.5j, z.abs(), z.mH @ w, torch.fft.ifft(z * w).real * 2, z.conj()

    with on_xla(executions=2):
        assert_close(
            [xla(function)(v, w) for v in (z, z.conj())], [function(v, w) for v in (z, z.conj())]
        )


def check_with_gradients(function, *inputs, extra=(), **tolerance):
    inputs = [x.requires_grad_() for x in inputs]
    expected = function(*inputs)
    with on_xla(executions=2):
        actual = xla(function)(*inputs)
        ours = gradients(actual, [*inputs, *extra])
    assert_close(actual, expected, **tolerance)
    for a, e in zip(ours, gradients(expected, [*inputs, *extra]), strict=True):
        assert_close(a / e.abs().max(), e / e.abs().max(), **tolerance)  # sums of many terms


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, stride=3, padding=1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        lambda x: F.interpolate(x, size=(11, 7)),
        lambda x: F.interpolate(x, scale_factor=1.35, mode="bilinear"),
        lambda x: F.interpolate(x, size=(3, 4), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, size=(9, 13), mode="bicubic", align_corners=True),
    ],
)
def test_pooling_and_interpolation_at_their_edges(function):
    convolution = nn.Conv2d(3, 3, 1)  # makes the image channels-last inside the graph
    check_with_gradients(
        lambda x: function(convolution(x)) + function(x), torch.randn(2, 3, 7, 10) - 2
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, dilation=(2, 1)),
            (2, 4, 4, 3),
        ),
        (lambda: nn.Conv2d(6, 12, 3, stride=2, groups=6), (2, 6, 9, 8)),
        (lambda: nn.Conv2d(32, 32, 5, padding=2, groups=32), (2, 32, 9, 8)),
        (lambda: nn.Conv2d(8, 4, 1, stride=2), (2, 8, 7, 7)),
        (lambda: nn.Conv2d(64, 96, 3, padding=1), (2, 64, 15, 14)),
        (lambda: nn.Conv2d(256, 256, 3, padding=1), (1, 256, 7, 7)),
        (lambda: nn.Conv2d(64, 64, 3, 2, 2, dilation=2), (1, 64, 12, 11)),
        (lambda: nn.Conv2d(3, 8, 4, stride=4), (2, 3, 9, 8)),
        (lambda: nn.Conv1d(16, 8, 3, stride=2, padding=1), (2, 16, 11)),
        (lambda: nn.Conv3d(2, 3, 2, padding=1), (1, 2, 3, 4, 5)),
    ],
)
def test_convolutions_and_their_gradients(make, shape):
    module = make()
    check_with_gradients(module, torch.randn(shape), extra=list(module.parameters()))


@pytest.mark.parametrize("length", [5, 130, 1100])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_whole_and_in_tiles(length, causal):
    """Grouped heads, and a left-padded sequence whose first queries may attend to nothing."""
    is_token = torch.arange(length) >= torch.tensor([[0], [2]])
    mask = (
        None
        if causal
        else torch.ones(length, length, dtype=torch.bool).tril() & is_token[:, None, None]
    )
    query, (key, value) = torch.randn(2, 12, length, 8), torch.randn(2, 2, 6, length, 8)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    check_with_gradients(attend, query, key.clone(), value.clone())


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, norm_first=norm_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        check(lambda x, m: encoder(x, src_key_padding_mask=m), torch.randn(2, 5, 16), padding)


def test_foreach_ops():
    def function(a, b):
        torch._foreach_addcdiv_([a, b], [b, a * 2], [a, b], [0.5, 2.0])
        return torch._foreach_norm([a, b]), torch._foreach_maximum([a, b], 0.5)

    check(function, torch.randn(3), torch.randn(3))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_wrap_around_beside_a_large_reduction(dtype):
    x = torch.randint(256, (3, 16385, 2)).to(dtype)
    for function in (lambda x: x.amax(0) + 77, lambda x: (x * x - x.flip(0)).amin(0)):
        check(function, x)
