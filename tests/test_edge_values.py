"""Overflow, NaN, signed zeros and bit patterns, where real-number algebra would be wrong."""

import functools

import pytest
import torch
import torch.nn.functional as F

from dynamo_xla.lowering.ops import complex_functions
from tests.helpers import assert_close, check, on_xla, xla

NAN, INF = float("nan"), float("inf")
EXACT = {"rtol": 0, "atol": 0}

#: What may lie between two ops, and vanish before the simplifier looks at them.
BETWEEN = {
    "nothing": lambda x: x,
    "a flip": lambda x: x.flip(0),
    "a sum of one term": lambda x: x[:, None].sum(1),
    "a join and a cut": lambda x: torch.cat([x, x])[: len(x)],
    "a product with one": lambda x: x * 1,
    "two negations": lambda x: x.neg().neg(),
    "a fixed choice": lambda x: torch.where(torch.ones_like(x, dtype=torch.bool), x, 0),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_no_two_ops_cancel(between):
    def function(x, mask):
        return [
            *(between(x.exp()).log(), between(x.exp2()).log(), between(x * x).sqrt()),
            *(between(x + 2.0**23) - 2.0**23, between(x * 1e30) * 1e-30, between(x / 1e-30) / 1e30),
            *(between(x.exp()) * (-x).exp(), x / between(x.exp()), between(x**2).log()),
            *(x.exp() * between(mask.float()), x.exp() * mask),
        ]

    check(function, torch.tensor([0.3, 130.0, -200.0, 1e20]), torch.tensor([1, 0, 0, 1]).bool())


def test_adding_zero_clears_the_sign_of_zero():
    def function(x):
        sums = x + 0.0, x + 0, x + torch.zeros_like(x), torch.zeros(2) + x, x - -0.0, 0.0 - x
        return [each.signbit() for each in sums]

    check(function, torch.tensor([-0.0, 0.0]))


def test_the_angle_of_two_zeros():
    def function(y, x):
        zero = ((x > 0) ^ (x > 0)).float()
        return torch.atan2(zero, zero), torch.atan2(y, x), torch.atan2(y, x).signbit()

    check(function, torch.tensor([0.0, -0.0, 0.0, -0.0]), torch.tensor([0.0, 0.0, -0.0, -0.0]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_that_wrap_are_negative_to_what_reads_them(dtype):
    def function(x):
        wrapped = x * x, x.abs(), x**2, x.square()
        return [
            (w < 0, w.abs(), w // 4, w.div(4, rounding_mode="trunc"), w.fmod(4)) for w in wrapped
        ]

    limits = torch.iinfo(dtype)
    check(
        function,
        torch.tensor([limits.min, limits.max, int(limits.max**0.5 * 1.2), -7], dtype=dtype),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_is_rounded_to_16_bits_where_eager_rounds_it(dtype):
    def function(x, scalar):
        with_number = x + 1.3, x - 1.3, 1.3 - x, x * 1.3, x / 1.3, x % 1.3, x.fmod(1.3)
        return *with_number, scalar * x, x * scalar, scalar / x, x - scalar

    check(function, (torch.randn(500) * 3).to(dtype), torch.tensor(1.3), **EXACT)


@pytest.mark.parametrize("width", [7, 768, 5000])
def test_equal_values_have_no_spread(width):
    def function(rows):
        return (
            F.layer_norm(rows, (width,), eps=1e-12),
            rows.var(1) == 0,
            rows.double().div(3).std(1) == 0,
        )

    check(function, torch.tensor([[0.7], [1000.1], [-3.3]]).repeat(1, width))


def test_running_results_and_variances_overflow_only_where_eagers_do():
    def function(large, factors, terms):
        return large.std(), (large * 100).std(), large.var(), factors.cumprod(0), terms.cumsum(0)

    factors = torch.tensor([2.0, 0.0, *[1e30] * 30])
    check(function, torch.randn(1000) * 1e18, factors, torch.tensor([3e38, 3e38, -3e38, -3e38]))
    check(lambda x: x.cumprod(0), torch.tensor([1e-300, 1.0, 1e200, 1e200], dtype=torch.float64))


@pytest.mark.parametrize(
    ("queries", "keys", "spoiled"), [(8, 1024, 600), (700, 1500, 1100), (700, 700, 650)]
)
def test_causal_attention_is_clean_wherever_eagers_is(queries, keys, spoiled):
    query, (key, value) = torch.randn(1, 2, queries, 8), torch.randn(2, 1, 2, keys, 8)
    value[:, :, spoiled:] = NAN
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    expected = attend(query, key, value)
    with on_xla(executions=2):
        results = [xla(attend, kernels=each)(query, key, value) for each in (False, True)]
    assert_close(results[0], expected)
    assert expected[:, :, :512].isfinite().all()
    # The kernel's tiles are smaller than eager's blocks, so it leaves more rows clean.
    clean, exact = results[1].isfinite(), attend(query, key, value.nan_to_num())
    assert clean[expected.isfinite()].all() and not clean[:, :, spoiled:].any()
    assert_close(results[1][clean], exact[clean])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("hole", [NAN, INF])
def test_an_antialiased_resize_keeps_a_hole_small(mode, hole):
    image = torch.rand(1, 1, 14, 12)
    image[0, 0, 6, 5] = image[0, 0, -1, -1] = hole
    check(lambda x: F.interpolate(x, size=(5, 6), mode=mode, antialias=True), image)


def test_floats_in_the_upper_half_of_uint64():
    check(lambda x: x.to(torch.uint64).view(torch.int64), torch.tensor([5, 1e19, 1.8e19]).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ldexp_is_finite_where_eagers_is(dtype):
    x = torch.tensor([1e-30, 0.0, 0.75, 1e30, INF, 3.0], dtype=dtype)
    check(torch.ldexp, x, torch.tensor([200, 300, 127, -180, -5, 2]))


def test_moving_bfloat16_keeps_every_bit():
    def function(packed, index):
        shifted, filled = packed.clone(), packed.clone()
        shifted[1:], filled[index] = packed[:-1], packed[:2]
        moved = torch.cat([packed, packed]), torch.stack([packed, packed]), F.pad(packed, (1, 1))
        chosen = torch.where(index[0] > 0, packed, packed.flip(0)), packed.expand(2, 4).clone()
        return [
            each.view(torch.int16) for each in (*moved, *chosen, shifted, filled, packed[index])
        ]

    bits = torch.tensor([-1, -100, 32700, 1234], dtype=torch.int16)
    check(function, bits.view(torch.bfloat16), torch.tensor([3, 1]))


SHIFTS = {
    "forwards": lambda y, i: y.__setitem__((..., slice(1, None)), y[..., :-1].clone()),
    "rows": lambda y, i: y.__setitem__(slice(1, None), y[:-1].clone()),
    "within a row": lambda y, i: y.__setitem__(1, y[1].roll(1)),
    "by index": lambda y, i: y.index_copy_(0, i, y[1:2].flip(1)),
    "added by index": lambda y, i: y.index_add_(0, i, y[1:2].roll(1, 1)),
}


@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_a_write_never_reads_its_own_output(shift):
    def function(x, index):
        y = x + 1
        made = torch.eye(4, 12)  # from no input at all
        shift(y, index), shift(x, index), shift(made, index)
        return y[..., None] * 1, made[:, None]

    check(function, torch.arange(48.0).view(4, 12), torch.tensor([1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_is_right_at_the_end_of_a_long_reduction(dtype):
    def function(turns, points, row, wide):
        return (turns @ points.mT).square().sum(1), (turns @ points.mT).amax(1), row @ wide

    shapes = (2, 3, 3), (2, 33_001, 3), (1, 16), (16, 33_001)
    check(function, *(torch.randn(shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("shape", [(2, 1, 3, 2, 8, 8, 8), (2, 2, 1, 2, 3, 4, 8, 8)])
def test_products_and_sums_of_high_rank(shape):
    check(lambda a, b: ((a * b).sum(3), a.amax(2), a @ b.mT), *torch.randn(2, *shape))


@pytest.mark.parametrize("dtype", [torch.int16, torch.bool, torch.float32])
def test_a_write_through_windows_reaches_a_base_of_any_type(dtype):
    def function(x):
        y = x.clone()
        y.unfold(1, 2, 2)[..., 0] = 1
        return y

    check(function, torch.arange(12).view(2, 6).remainder(3).to(dtype))


@pytest.mark.parametrize("function", [torch.add, torch.sub, torch.rsub])
def test_a_complex_sum_with_an_infinity(function):
    parts = torch.tensor([torch.inf, -torch.inf, torch.nan, 1.0])
    x = torch.view_as_complex(torch.cartesian_prod(parts, parts))
    check(
        lambda x, y: [torch.view_as_real(function(*pair)) for pair in ((x, y), (y, x))],
        x,
        torch.ones_like(x),
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
@pytest.mark.parametrize("bounds", [(-2, 2), (1, 300), (-300, None), (300, None), (None, -300)])
def test_clamping_to_a_number_that_the_type_cannot_hold(dtype, bounds):
    def outcome(function):
        try:
            return function(torch.tensor([0, 1, 5, 120], dtype=dtype)).tolist()
        except RuntimeError:
            return "an error"

    expected = outcome(lambda x: x.clamp(*bounds))
    with on_xla(executions=int(expected != "an error")):
        assert outcome(xla(lambda x: x.clamp(*bounds))) == expected


def test_a_polynomial_of_a_huge_degree_ends():
    x = torch.tensor([1.0, -1.0, 2.0, torch.inf])
    check(torch.special.chebyshev_polynomial_t, x, torch.tensor([2.0**40]))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_quotients_of_zeros_and_infinities(dtype):
    parts = torch.tensor([0.0, -0.0, 1, -2, torch.inf, -torch.inf, torch.nan])
    numbers = torch.complex(*torch.cartesian_prod(parts, parts).T).to(dtype)

    def quotients(x, y):
        return torch.view_as_real(x / y), torch.view_as_real(x / 0)

    with on_xla(executions=1):
        actual = xla(quotients)(numbers[:, None], numbers)
    for ours, eager in zip(actual, quotients(numbers[:, None], numbers), strict=True):
        torch.testing.assert_close(ours, eager, equal_nan=True)


def test_adding_zero_to_a_complex_number_ends_its_negative_zeros():
    x = torch.complex(torch.tensor([-0.0, 1.0]), torch.tensor([2.0, -0.0]))
    check(
        lambda x: [
            torch.view_as_real(x + zero).signbit() for zero in (0.0, 0j, torch.zeros_like(x))
        ],
        x,
    )


@pytest.mark.parametrize(
    "write",
    [lambda x: x.fill_(2), lambda x: x.index_fill_(0, torch.arange(2), 2), torch.Tensor.neg_],
)
@pytest.mark.parametrize(
    "loop", [lambda x: x.cumprod(0), lambda x: torch.searchsorted(x[0], x), lambda x: x.cumprod(1)]
)
def test_a_small_loop_reads_its_input_before_that_is_overwritten(loop, write):
    def function(x):
        result = loop(x)
        write(x)
        return result

    check(function, torch.arange(3, 9, dtype=torch.float64).reshape(2, 3).clone())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_functions_at_zeros_infinities_and_nan(dtype):
    parts = torch.tensor([0.0, -0.0, 1e-3, 1.5, -2, torch.inf, -torch.inf, torch.nan])
    x = torch.complex(*torch.cartesian_prod(parts, parts).T).to(dtype)
    functions = {name: getattr(torch, name) for name in complex_functions.BY_NAME}

    def each_part(x):
        results = {name: function(x).to(dtype) for name, function in functions.items()}
        return {name: torch.view_as_real(result) for name, result in results.items()}

    with on_xla(executions=1):
        actual = xla(each_part)(x)
    torch.testing.assert_close(actual, each_part(x), equal_nan=True)


def test_a_rectifier_keeps_the_sign_of_zero_and_a_lone_norm_does_not_overflow():
    def function(x):
        signs = [torch.ones_like(x).copysign(y) for y in (x.relu(), x.clamp(min=0))]
        return *signs, torch.linalg.vector_norm(x[:, None], 14, 1)

    check(function, torch.tensor([-0.0, 0.0, -9e3, 7e4]))


def test_results_that_are_only_bookkeeping_are_eagers_too():
    words, starts = torch.randint(9, (8,)), torch.tensor([0, 2, 2, 7])
    check(torch.embedding_bag, torch.randn(9, 3), words, starts)
    weights = [*map(torch.randn, [(24, 8), 24, (8, 8), 8])]

    def attend(x):
        return torch._native_multi_head_attention(x, x, x, 8, 4, *weights, need_weights=False)

    assert check(attend, torch.randn(2, 3, 8) / 4)[1] is None
