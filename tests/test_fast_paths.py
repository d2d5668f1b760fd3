"""The forms that matmuls, convolutions and attention take in XLA, where no kernel runs."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import dynamo_xla
from tests.helpers import assert_close, check, hlo, on_xla, xla

pytestmark = pytest.mark.usefixtures("no_kernels")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [320, 322, 257])
def test_one_row_times_a_large_weight_in_either_order(dtype, outputs):
    def products(x, weight, turned):
        return F.linear(x, weight), x @ turned, x @ weight.T.contiguous()

    # Small whole numbers add up to the same in any order.
    x, weight = torch.randint(-3, 4, (1, 264)), torch.randint(-3, 4, (outputs, 264))
    check(products, x.to(dtype), weight.to(dtype), weight.to(dtype).T, rtol=0, atol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    ("function", "opcode"), [(torch.sin, "sine"), (torch.cos, "cosine"), (torch.tan, "tan")]
)
def test_a_table_of_angles_is_computed_once_for_all_heads(function, opcode):
    def scaled(heads, angles):
        return heads * function(angles)

    args = torch.randn(12, 50, 64), torch.rand(50, 64)
    check(scaled, *args)
    (fusion,) = (part for part in hlo(scaled, *args).split("\n\n") if f" {opcode}(" in part)
    assert "[12,50,64]" not in fusion


@pytest.mark.slow
def test_scratch_memory_does_not_grow_along_a_residual_path():
    def scratch(blocks):
        def network(x, weights):
            x = F.conv2d(x, weights[0])
            for weight in weights[1:]:
                x = (x + F.conv2d(x, weight)).relu()
            return x

        args = torch.randn(1, 16, 64, 64), [torch.randn(16, 16, 1, 1) / 8 for _ in range(blocks)]
        check(network, *args)
        return dynamo_xla.explain(network, *args).graphs[0].scratch_bytes

    assert scratch(10) <= scratch(4)


@pytest.mark.parametrize(
    ("rows", "inner", "outputs"), [(2, 32, 2051), (33, 1031, 67), (300, 257, 259)]
)
def test_bfloat16_products_in_each_order_that_a_backward_pass_has(rows, inner, outputs):
    x, y = (torch.randint(-3, 4, shape).bfloat16() for shape in [(rows, inner), (inner, outputs)])
    args = x, y, x.T.contiguous(), y.T.contiguous()
    check(lambda x, y, xt, yt: (x @ y, xt.T @ y, x @ yt.T), *args, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "inner", "outputs"), [(1, 512, 600), (33, 96, 64), (2, 3, 1)])
def test_products_of_bytes_are_exact(rows, inner, outputs):
    extremes = torch.tensor([-128, -128, 127, 5], dtype=torch.int8)
    x, weight = (extremes[torch.randint(4, (n, inner))] for n in (rows, outputs))
    check(lambda x, w: (torch._int_mm(x, w.T), torch._int_mm(x, w.T.contiguous())), x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_int8_weight(dtype):
    x, weight = torch.randint(-3, 4, (3, 64)), torch.randint(-9, 9, (32, 64), dtype=torch.int8)
    check(torch._weight_int8pack_mm, x.to(dtype), weight, torch.rand(32).to(dtype))


def test_a_softmax_of_a_product_keeps_the_librarys_reductions():
    text = hlo(lambda x, w: (x @ w).softmax(-1), torch.randn(256, 64), torch.randn(64, 128))
    assert " reduce(" in text and "reduce-window" not in text


def attention_gradient(q, k, v):
    return torch.func.grad(lambda q: F.scaled_dot_product_attention(q, k, v).square().sum())(q)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x, w: F.layer_norm(x, [32]) @ w, [(1, 2048, 32), (32, 128)]),
        (lambda x, w: x.softmax(-1) @ w, [(4, 128, 128), (4, 128, 64)]),
        (attention_gradient, [(1, 1, 2048, 32), (1, 1, 144, 32), (1, 1, 144, 32)]),
    ],
)
def test_a_product_after_a_reduction_keeps_the_librarys_reductions(function, shapes):
    args = [torch.randn(shape) for shape in shapes]
    text = hlo(function, *args)
    assert " reduce(" in text and not re.search(r"= f32\S* reduce-window", text)
    check(function, *args)


@pytest.mark.parametrize("shape", [(1, 80, 96), (80, 1, 96), (80, 96, 1), (1, 5, 1, 16, 96)])
@pytest.mark.parametrize("axis", [0, 1, -1, (0, -1), (1, -2)])
def test_a_large_sum_keeps_no_axis_of_length_one(shape, axis):
    axes = sorted({each % len(shape) for each in (axis if isinstance(axis, tuple) else [axis])})
    x, y = torch.randint(-9, 9, (2, *shape)).float()
    check(lambda x, y: (x * y).sum(axes), x, y)
    sums = re.findall(r"f32\[([\d,]*)\]\S* reduce\(", hlo(lambda x, y: (x * y).sum(axes), x, y))
    assert not any("1" in sizes.split(",") for sizes in sums)


@pytest.mark.parametrize("seed", range(6))
def test_a_volume_is_convolved_as_images(seed):
    draw = random.Random(seed)
    sizes, strides, paddings, dilations = (
        [draw.randint(low, high) for _ in range(3)]
        for low, high in ((2, 3), (1, 1 + seed % 2), (0, 2), (1, 2))
    )
    x, weight = torch.randint(-3, 4, (2, 32, 9, 10, 11)), torch.randint(-3, 4, (33, 32, *sizes))

    def function(x, weight):
        y, backward = torch.func.vjp(
            lambda x, w: F.conv3d(x, w, None, strides, paddings, dilations), x, weight
        )
        return y, backward(y.sign())

    check(function, x.float(), weight.float())
    windows = re.findall(r"convolution\(.*?size=([\dx]+)", hlo(function, x.float(), weight.float()))
    assert windows and all(window.count("x") == 1 for window in windows)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: torch.layer_norm(x, x.shape[2:]),
        lambda x: torch.group_norm(x, 4),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_a_large_bfloat16_norm_works_in_float32(norm, order):
    """Far from zero, a mean or a gap that was rounded to bfloat16 would spoil every element."""
    x = (torch.randn(4, 8, 24, 24) * 2 + 100).bfloat16().contiguous(memory_format=order)
    x, wide = x.requires_grad_(), x.detach().double().requires_grad_()
    grad, exact = torch.randn_like(x), norm(wide)
    with on_xla(executions=2):
        actual = xla(norm)(x)
        (ours,) = torch.autograd.grad(actual, x, grad)
    assert_close(actual, exact.bfloat16())
    # As in eager, the backward pass gets a mean that is rounded to bfloat16.
    eager, true = (
        torch.autograd.grad(norm(x), x, grad)[0],
        torch.autograd.grad(exact, wide, grad)[0],
    )
    assert (ours - true).norm() <= 1.1 * (eager - true).norm()
