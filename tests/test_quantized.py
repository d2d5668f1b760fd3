"""The ops of PT2E quantisation give eager's integers, and their weights are never widened."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the ops
import torch.nn.functional as F

import dynamo_xla
from tests import padding_helpers
from tests.helpers import assert_close, check, on_xla, xla
from tests.test_kernel_rules import agrees

q = torch.ops.quantized_decomposed
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def per_tensor(x):
    integers = q.quantize_per_tensor(x, 0.05, 3, *INT8)
    return integers, q.dequantize_per_tensor(integers, 0.05, 3, *INT8, out_dtype=x.dtype)


def chosen(choose, kind):
    def function(x):
        factors = choose.tensor(x, *kind[:2], 1e-6, kind[2])
        integers = q.quantize_per_tensor.tensor(x, *factors, *kind)
        return *factors, integers, q.dequantize_per_tensor.tensor(integers, *factors, *kind)

    return function


def per_channel(x):
    factors = torch.arange(1, 7) / 40, torch.arange(6) * 20, 1
    integers = q.quantize_per_channel(x, *factors, *UINT8)
    without_zeros = q.dequantize_per_channel(integers, factors[0].double(), None, 1, *UINT8)
    return integers, q.dequantize_per_channel(integers, *factors, *UINT8), without_zeros


def per_token(x):
    factors = q.choose_qparams_per_token_asymmetric(x.float(), torch.int8)
    integers = q.quantize_per_token(x, *factors, *INT8)
    return *factors, integers, q.dequantize_per_token(integers, *factors, *INT8, x.dtype)


def per_group(x):
    x = x.flatten(0, 1)
    factors = x[:, :4].abs() + 0.25, (x[:, 4:8] * 2).int(), -8, 7, torch.int8, 16
    integers = q.quantize_per_channel_group(x, *factors)
    return integers, q.dequantize_per_channel_group(integers, *factors, x.dtype)


FORMS = [per_tensor, per_channel, per_token, per_group]
FORMS += [
    chosen(f, kind)
    for f in (q.choose_qparams, q.choose_qparams_symmetric)
    for kind in (INT8, UINT8)
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_a_round_trip_is_exact(form, dtype):
    """Half of the values lie on a grid, so that rounding meets ties."""
    x = torch.cat([torch.randn(20, 6, 64) * 3, torch.randint(-400, 400, (21, 6, 64)) / 40])
    check(form, x.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("form", [per_token, per_tensor, FORMS[-1]])
def test_changing_sizes(form, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return form(x)

    x = torch.randn(11, 6, 64)
    dynamo_xla.export(Model(), x[:3].clone(), tmp_path / "bundle", ({0: torch.export.Dim("rows")},))
    for function in (padding_helpers.compile_padded(form), dynamo_xla.load(tmp_path / "bundle")):
        with on_xla(executions=1), padding_helpers.poisoned():
            assert_close(function(x), form(x), rtol=0, atol=0)


def test_nan_is_refused_as_in_eager():
    x = torch.full((2, 6, 64), torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        xla(FORMS[-1])(x)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("form", ["tensor", "channel", "group"])
def test_a_linear_layer_reads_the_integers(form, rows):
    def linear(x, weight, scales, zeros):
        if form == "tensor":
            return F.linear(x, q.dequantize_per_tensor(weight, 0.01, 120, *UINT8))
        if form == "channel":
            return F.linear(
                x, q.dequantize_per_channel(weight, scales[:, 0], zeros[:, 0], 0, *UINT8)
            )
        return F.linear(
            x, q.dequantize_per_channel_group(weight, scales, zeros, *UINT8, 32, x.dtype)
        )

    weight = torch.randint(256, (768, 512), dtype=torch.uint8)
    args = torch.randn(rows, 512), weight, torch.rand(768, 16), torch.randint(256, (768, 16))
    agrees(linear, args, "matvec" if rows < 4 else "matmul")
    assert dynamo_xla.explain(linear, *args).graphs[0].scratch_bytes < weight.numel()
