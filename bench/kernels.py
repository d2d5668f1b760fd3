"""Each kernel alone, beside eager, beside XLA's own form, and beside the processor's limits."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
import torch.nn.functional as F
from torch import Tensor

import dynamo_xla
from bench import timing
from bench.processes import processor
from dynamo_xla.compat import pjrt
from dynamo_xla.compiling import machine_code
from dynamo_xla.kernels import isa
from dynamo_xla.kernels.language import Pointer, Value, Variable, fma, lanes, loop, splat, tasks
from dynamo_xla.kernels.launch import Result, launch

_CHAINS, _TASKS, _STEPS = 12, 64, 200_000
#: A name, a function, its arguments, and its FLOPs. Without those, memory bounds it.
Case = tuple[str, Callable[..., Any], list[Any], int]


def _fma_chains(steps: Value, out: Pointer) -> None:
    for (task,) in tasks(_TASKS):
        sums = [Variable(splat((task + chain).to_float())) for chain in range(_CHAINS)]
        for _ in loop(steps):
            for total in sums:
                total.set(fma(total, 0.5, 1.0))
        (out + task * lanes()).store(sum(sums))


def peak_gflops() -> float:
    """Of independent float32 multiply-adds in registers, on all cores."""
    width = isa.current().lanes
    count = _TASKS * _STEPS * _CHAINS * width
    with pjrt.own_jax_settings():
        lowered = jax.jit(
            lambda: launch(_fma_chains, _STEPS, Result([_TASKS * width]), work=count)
        ).lower()
        machine_code.provide(machine_code.called_in(lowered.as_text()))
        call = lowered.compile()
        return (
            2e-9
            * count
            / min(timing.seconds(lambda: jax.block_until_ready(call())) for _ in range(20))
        )


def _chain(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = F.linear(x, weight)
    return x


def _int8_chain(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = F.linear(x, weight.to(x.dtype)) / (73 * weight.shape[1] ** 0.5)
    return x


def _int4_chain(x: Tensor, weights: list[tuple[Tensor, Tensor]]) -> Tensor:
    for packed, scales_and_zeros in weights:
        x = torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 128, scales_and_zeros)
    return x


def _int4_weight(outputs: int, depth: int) -> tuple[Tensor, Tensor]:
    nibbles = torch.randint(16, (outputs, depth), dtype=torch.int32)
    factors = torch.tensor([1, 0.5]).repeat(depth // 128, outputs, 1) / (4.6 * depth**0.5)
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1), factors


def _convolutions(x: Tensor, weight: Tensor) -> Tensor:
    for _ in range(4):
        x = F.conv2d(x, weight, padding=weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1])
    return x


def _gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Any:
    result = function(*inputs)
    return torch.autograd.grad(result, inputs, result.detach())


def _cases() -> Iterator[Case]:
    shapes = [(2816, 1024), (1024, 2816)] * 6
    weights = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes]
    for dtype in (torch.float32, torch.bfloat16):
        for rows in (1, 16, 512):
            own = [w.to(dtype) for w in weights[: 4 if rows > 16 else None]]
            name = f"linear, {rows} x 1,024 x 2,816, {str(dtype).removeprefix('torch.')}"
            flops = 2 * rows * sum(w.numel() for w in own) * (rows > 1)
            yield name, _chain, [torch.randn(rows, 1024).to(dtype), own], flops
    integers = [torch.randint(-127, 128, shape, dtype=torch.int8) for shape in shapes]
    yield "linear, 1 x 1,024 x 2,816, int8", _int8_chain, [torch.randn(1, 1024), integers], 0
    nibbles = [_int4_weight(*shape) for shape in shapes]
    yield "linear, 1 x 1,024 x 2,816, 4 bits", _int4_chain, [torch.randn(1, 1024), nibbles], 0
    for name, channels, inputs, side, taps in (
        ("convolution 3x3, 64 channels", 64, 64, 56, 3),
        ("convolution 3x3, 256 channels", 256, 256, 28, 3),
        ("convolution 3x3, 8 groups of 16", 128, 16, 56, 3),
        ("depthwise 7x7", 96, 1, 56, 7),
    ):
        x = torch.randn(4, channels, side, side).contiguous(memory_format=torch.channels_last)
        weight = torch.randn(channels, inputs, taps, taps) / (taps * inputs**0.5)
        yield name, _convolutions, [x, weight], 8 * x.numel() * weight[0].numel()
    heads, attend = [torch.randn(1, 8, 1024, 64) for _ in range(3)], F.scaled_dot_product_attention
    flops = 4 * 8 * 1024 * 1024 * 64
    yield "attention, 1,024 tokens", attend, heads, flops
    yield "attention, causal", functools.partial(attend, is_causal=True), heads, flops // 2
    trained = [x.clone().requires_grad_() for x in heads]
    yield "attention, with backward", functools.partial(_gradients, attend), trained, flops * 7 // 2
    rows = torch.randn(2048, 768)
    yield "layer norm", lambda x: F.layer_norm(x, (768,)), [rows], 0
    yield "softmax", lambda x: x.softmax(-1), [rows], 0


def run() -> dict[str, Any]:
    torch.manual_seed(0)
    cases = {}
    for name, function, args, flops in _cases():
        calls: dict[str, timing.Call] = {"eager": functools.partial(function, *args)}
        for contender, kernels in (("xla's own", False), ("kernel", True)):
            calls[contender] = functools.partial(
                dynamo_xla.compile(function, kernels=kernels), *args
            )
            tolerance = 0.1 if "bfloat16" in name else 1e-3
            timing.require_same(name, calls[contender](), calls["eager"](), tolerance)
        cases[name] = {"flops": flops, "times": timing.interleaved(calls, 3)}
        torch._dynamo.reset()
    return {"processor": processor(), "peak": peak_gflops(), "cases": cases}
