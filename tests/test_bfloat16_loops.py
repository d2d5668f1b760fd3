"""Fused loops over bfloat16 take a form that vectorises, and give eager's bits."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from tests.helpers import check, hlo, on_xla, xla
from tests.padding_helpers import through_a_bundle


def test_every_bfloat16_and_its_neighbours_in_float32_round_as_in_eager():
    highs = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = (highs[:, None] | lows).view(torch.float32)
    with on_xla():
        actual = xla(lambda x: x.bfloat16())(x)
    is_nan = x.isnan()
    assert torch.equal(actual.isnan(), is_nan) and torch.equal(actual.signbit(), x.signbit())
    assert torch.equal(actual.view(torch.int16)[~is_nan], x.bfloat16().view(torch.int16)[~is_nan])


def test_a_chain_rounds_after_every_op_without_xlas_own_roundings():
    def chain(x, y):
        return ((x * y + 3.0) * x - 3.0).flip(0) * y * 7.0

    args = torch.randn(2, 300, 67, dtype=torch.bfloat16)
    check(chain, *args, rtol=0, atol=0)
    assert "mantissa_bits=7" not in hlo(chain, *args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "join",
    [lambda x: torch.cat([-x[:, 32:], x[:, :32]], 1), lambda x: F.pad(x[:, :40], (20, 4))],
    ids=["concatenate", "pad"],
)
def test_a_join_along_rows_is_not_fused_into_its_readers(join, dtype):
    def function(x, y):
        return join(x) * y + x

    args = torch.randn(2, 200, 64, dtype=dtype)
    check(function, *args, rtol=0, atol=0)
    fusions = hlo(function, *args).partition("ENTRY")[0].split("\n\n")
    (reader,) = (body for body in fusions if " multiply(" in body)
    assert not re.search(r" (concatenate|pad)\(", reader)


def test_the_profile_names_a_fusion_that_ends_in_a_conversion_of_xlas_own():
    x, rows = torch.randn(300, 256, dtype=torch.bfloat16), torch.randint(300, (50000,))
    (graph,) = dynamo_xla.explain(lambda x, rows: x[rows], x, rows).graphs
    slowest = graph.profile[0]
    assert slowest.op == "aten.index.Tensor" and "x[rows]" in slowest.where.text


@torch.no_grad()
def test_an_image_stays_channels_last_through_ops_that_widen_it():
    first, last = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(64, 16, 3)

    def function(x):
        y = first(x)
        return last(torch.cat([y, F.interpolate(F.avg_pool2d(y, 2), (40, 40), mode="bilinear")], 1))

    def shapes_in_memory(dtype):
        first.to(dtype), last.to(dtype)
        text = hlo(function, torch.randn(2, 16, 40, 40, dtype=dtype)).partition("ENTRY")[2]
        return set(re.findall(r"= \w+\[([\d,]+)\]", text))

    planar = {"2,32,40,40", "2,32,20,20", "2,64,40,40"}
    for dtype in (torch.float32, torch.bfloat16):
        shapes = shapes_in_memory(dtype)
        assert "2,40,40,64" in shapes and not shapes & planar


def test_a_bundle_with_free_sizes_rounds_as_eager_does():
    def function(x, y):
        return (x * y + 3.0) * x

    args = torch.randn(2, 30, 67, dtype=torch.bfloat16)
    with on_xla():
        assert torch.equal(through_a_bundle(function)(*args), function(*args))
