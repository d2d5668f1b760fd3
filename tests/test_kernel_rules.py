"""Ops reach their kernels through `torch.compile`, and give eager's results."""

import contextlib
import copy
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla.graph import events
from dynamo_xla.lowering.ops import int4
from tests import padding_helpers
from tests.helpers import ROOT, assert_close, copies, gradients, on_xla, run_python, xla


@contextlib.contextmanager
def on_kernels(*expected):
    """Assert that the block's executables called these kernels, and no others."""
    called = set()

    def note(segment, executable, call):
        called.update(name.split(".")[1] for name in executable.description.kernels)

    with on_xla(), events.executing.heard_by(note):
        yield
    assert called == {*expected}


def agrees(function, args, *kernels, compile=xla):
    """In its result and in all gradients, to 2e-5 of the largest value."""
    ours, theirs = copies(args), copies(args)
    expected = function(*theirs)
    with on_kernels(*kernels):
        actual = compile(function)(*ours)
        wanted = [[x for x in each if x.requires_grad] for each in (ours, theirs)]
        actual = [actual, *(gradients(actual, wanted[0]) if wanted[0] else ())]
    expected = [expected, *(gradients(expected, wanted[1]) if wanted[1] else ())]
    for a, e in zip(actual, expected, strict=True):
        error = max(2e-5, 2 * torch.finfo(e.dtype).eps)
        assert_close(a, e, rtol=0, atol=error * float(e.detach().nan_to_num(0, 0, 0).abs().max()))


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("seed", range(4))
def test_linear_layers_in_either_layout(seed):
    size = random.Random(seed).randrange
    rows, depth, columns = size(40, 200), size(64, 600), size(64, 300)
    args = leaves((2, rows, depth), (columns, depth), (columns,), (columns, 70))
    agrees(lambda x, w, b, v: F.linear(x, w, b) @ v, args, "matmul")


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("form", ["bfloat16", "widened", "packed"])
def test_narrow_weights_are_never_widened_in_memory(form, rows):
    x, scales = torch.randn(rows, 512), torch.rand(768)
    weight = torch.randint(-127, 128, (768, 512), dtype=torch.int8)
    function, args = {
        "bfloat16": (F.linear, (x[: min(rows, 20)].bfloat16(), weight.bfloat16())),
        "widened": (lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, (x, weight, scales)),
        "packed": (torch._weight_int8pack_mm, (x, weight, scales)),
    }[form]
    agrees(function, args, "matvec" if rows < 4 else "matmul")
    assert dynamo_xla.explain(function, *args).graphs[0].scratch_bytes < weight.numel()


@pytest.mark.parametrize(("rows", "outputs"), [(1, 128), (30, 192), (5, 80), (3, 16)])
def test_4_bit_weights_as_torch_packs_them(rows, outputs):
    nibbles = torch.randint(16, (outputs, 384), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    args = torch.randn(rows, 384), packed, torch.randn(6, outputs, 2)

    def linear(x, packed, factors):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 64, factors)

    has_whole_blocks = int4.vector_block_size() and outputs % 64 == 0
    agrees(linear, args, *["int4_matvec" if rows == 1 else "int4_matmul"] * bool(has_whole_blocks))
    agrees(linear, args, compile=lambda f: xla(f, kernels=False))


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def test_activation_gate_and_residual_run_inside_the_matmuls():
    args = [torch.randn(shape) / 8 for shape in [(2, 50, 96), (200, 96), (200, 96), (96, 200)]]
    agrees(gated, args, "matmul")
    (graph,) = dynamo_xla.explain(gated, *args).graphs
    assert graph.hlo.count("custom_call_target") == 3 and " fusion(" not in graph.hlo


def test_a_result_with_two_readers_is_computed_once():
    def function(x, w):
        y = (x @ w).clone()
        return y.relu() + F.gelu(y) * y

    args = torch.randn(64, 96), torch.randn(96, 80)
    agrees(function, args, "matmul")
    assert dynamo_xla.explain(function, *args).graphs[0].hlo.count("custom_call_target") == 1


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_borders_norms_and_activations_run_inside_the_convolutions(freeze):
    def layers(*convolution, **settings):
        norm = nn.BatchNorm2d(convolution[1])
        for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            each.uniform_(0.5, 2)
        return (
            nn.ZeroPad2d((0, 2, 1, 0)),
            nn.Conv2d(*convolution, **settings),
            norm,
            nn.ReLU6(),
            nn.SiLU(),
        )

    parts = *layers(3, 24, 3, 2), *layers(24, 24, 3, groups=24), *layers(24, 40, 1)
    model, x = nn.Sequential(*parts).eval(), torch.randn(2, 3, 45, 38)
    agrees(model, [x], "matmul", "depthwise", compile=lambda f: xla(f, freeze=freeze))
    hlo = dynamo_xla.explain(model, x).graphs[0].hlo
    assert " pad(" not in hlo and " exponential(" not in hlo


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_with_gradients(seed):
    pick = random.Random(seed).choice
    rank, (groups, inputs, outputs) = (
        pick([1, 2, 2]),
        [(1, 20, 40), (3, 8, 12), (48, 1, 1)][seed % 3],
    )
    taps, stride, padding, dilation = (
        [pick(each) for _ in range(rank)] for each in ([2, 3, 5], [1, 1, 2], [0, 1, 2], [1, 2])
    )
    shapes = (
        (3, groups * inputs, *[2500 if rank == 1 else 50] * rank),
        (groups * outputs, inputs, *taps),
    )
    kernels = ["depthwise", "depthwise_weight_gradient"] if inputs == 1 else ["matmul"]

    def convolve(x, weight, bias):
        return torch.convolution(
            x, weight, bias, stride, padding, dilation, False, [0] * rank, groups
        )

    agrees(convolve, leaves(*shapes, (groups * outputs,)), *kernels)


@pytest.mark.parametrize("compile", [xla, padding_helpers.compile_padded], ids=["static", "padded"])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked"])
def test_attention_with_grouped_heads(kind, compile):
    def attend(query, key, value, mask):
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        mask = mask > -1 if kind == "masked" else None
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=kind == "causal", enable_gqa=True
        )

    args = *leaves((2, 70, 6, 40), (2, 110, 3, 40), (2, 110, 3, 40)), torch.randn(2, 1, 70, 110)
    with padding_helpers.poisoned():
        agrees(attend, args, "attention", "attention_backward", compile=compile)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layer_norm_and_softmax(dtype):
    args = leaves((5, 30, 77), dtype=dtype)
    agrees(lambda x: F.layer_norm(x, (30, 77)), args, "layer_norm", "layer_norm_backward")
    # Moved first, the axis gets gradients that differ. Nearly equal ones would cancel to rounding.
    agrees(lambda x: x.softmax(-1).movedim(-1, 0), args, "softmax", "softmax_backward")


def test_cross_entropy():
    args = *leaves((50, 333)), torch.randint(333, (50,))
    agrees(F.cross_entropy, args, "softmax", "softmax_backward")


def test_group_norm_in_either_layout():
    """Beside float64: with so large a mean, eager's channels-last kernel loses digits."""
    x = torch.randn(2, 24, 19, 21) + 30
    for order, kernel in (((0, 1, 2, 3), "row_moments"), ((0, 3, 1, 2), "column_moments")):
        with on_kernels(kernel):
            actual = xla(lambda x, order: F.group_norm(x.permute(order), 3), buckets=False)(
                x, order
            )
        assert_close(actual, F.group_norm(x.double().permute(order), 3).float())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_adam_updates_in_place_and_not_at_all_after_bad_data(kind):
    def step_for(model):
        optimizer = kind(model.parameters(), 0.01, weight_decay=0.1)

        def step(tokens):
            optimizer.zero_grad()
            model(tokens).sin().sum().backward()
            optimizer.step()

        return step

    ours, tokens = nn.Embedding(500, 64), torch.randint(500, (4, 30))
    theirs = copy.deepcopy(ours)
    compiled, eager = dynamo_xla.compile(step_for(ours)), step_for(theirs)
    for each in tokens:
        with on_kernels("adam"):
            compiled(each)
        eager(each)
        with pytest.raises(IndexError):
            compiled(each + 499)
        assert_close(ours.weight, theirs.weight)
    assert (
        dynamo_xla.explain(compiled, tokens[0]).graphs[0].hlo.count("f32[500,64]{1,0} copy(") == 0
    )


def test_the_option_and_an_unknown_processor_take_xlas_own(request):
    args = torch.randn(64, 96), torch.randn(96, 80)
    agrees(torch.mm, args, compile=lambda f: xla(f, kernels=False))
    agrees(torch.mm, args, "matmul")
    request.getfixturevalue("no_kernels")
    torch._dynamo.reset()
    agrees(torch.mm, args)


def test_a_bundle_holds_no_kernel(tmp_path):
    dynamo_xla.export(nn.Linear(96, 80), (torch.randn(64, 96),), tmp_path / "bundle")
    assert all(
        b"dynamo_xla.matmul" not in path.read_bytes() for path in (tmp_path / "bundle").iterdir()
    )


def test_concurrent_callers_get_the_same_bits():
    inputs = [
        [torch.randn(shape) for shape in [(300, 256), (600, 256), (600, 256), (256, 600)]]
        for _ in range(4)
    ]
    compiled = xla(gated)
    with on_kernels("matmul"):
        expected = [compiled(*args) for args in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda turn: compiled(*inputs[turn % 4]), range(80))
    assert all(torch.equal(result, expected[turn % 4]) for turn, result in enumerate(results))


def test_the_profile_names_op_line_and_kernel():
    def function(x, w):
        y = F.gelu(x @ w)
        return y.cumsum(0)

    report = dynamo_xla.explain(function, torch.randn(300, 400), torch.randn(400, 200))
    profile = report.graphs[0].profile
    (fused,) = [time for time in profile if time.kernel == "matmul kernel"]
    assert (fused.op, fused.where.text) == (
        "aten.mm.default + aten.gelu.default",
        "y = F.gelu(x @ w)",
    )
    assert any(
        x.op == "aten.cumsum.default" and x.where.text == "return y.cumsum(0)" for x in profile
    )
    assert fused.seconds > 0 and [*profile] == sorted(profile, key=lambda time: -time.seconds)
    assert all(
        fused.op in text and "matmul kernel" in text for text in (str(report), report.to_html())
    )


_FRESH = """
import torch, dynamo_xla
from dynamo_xla.kernels import codegen
built, object_file = [], codegen.object_file
codegen.object_file = lambda *args: built.append(1) or object_file(*args)
x, w = torch.randn({rows}, 96), torch.randn(96, 80)
torch.testing.assert_close(torch.compile(torch.mm, backend="xla")(x, w), x @ w, atol=1e-4, rtol=0)
print(len(built), dynamo_xla.metrics.snapshot().compiles)
"""


@pytest.mark.slow
def test_machine_code_is_kept_on_disk_and_damage_is_a_miss(disk_cache):
    def builds_and_compiles(rows):
        return run_python(_FRESH.format(rows=rows)).split()

    assert builds_and_compiles(640) == ["1", "1"]
    assert builds_and_compiles(640) == ["0", "0"]
    assert builds_and_compiles(641) == ["0", "1"]
    (path,) = Path(disk_cache).glob("*.kernel")
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    assert builds_and_compiles(640) == ["1", "1"]


@pytest.mark.slow
def test_conformance_holds_on_the_kernels():
    functions = "linear", "conv1d", "conv2d", "layer_norm", "group_norm", "cross_entropy"
    entries = (
        "mm",
        "addmm",
        "bmm",
        "softmax",
        "log_softmax",
        "nn.functional.scaled_dot_product_attention",
    )
    ops = [f"--op={name}" for name in (*entries, *(f"nn.functional.{f}" for f in functions))]
    line = [sys.executable, "-m", "tests.conformance", "--kernels", "--dtype=float32", *ops]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert "12 passed, 0 failed" in done.stdout, done.stdout + done.stderr
