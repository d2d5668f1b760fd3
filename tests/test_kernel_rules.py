"""Ops reach their kernels through `torch.compile`, and give eager's results."""

import contextlib
import copy
import random
import re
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
from dynamo_xla.kernels import matvec
from dynamo_xla.lowering.ops import int4
from dynamo_xla.lowering.targets.cpu.kernels import matmul as matmul_rules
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


def test_a_decoding_step_neither_copies_nor_transposes_its_cache():
    def step(keys, values, position, q, k, v):
        keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
        visible = (torch.arange(keys.shape[2]) <= position)[None]
        return F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)

    cache = [torch.randn(1, 2, 4096, 64) for _ in range(2)]
    args = *cache, torch.tensor([70]), *(torch.randn(1, heads, 1, 64) for heads in (6, 2, 2))
    agrees(step, args, "attend_few")
    (graph,) = dynamo_xla.explain(step, *args).graphs
    assert graph.scratch_bytes < cache[0].nbytes / 4


@pytest.mark.parametrize("rows", [1, 5, 32])
def test_a_matmul_of_bytes(rows):
    x, weight = (torch.randint(-128, 128, (n, 260), dtype=torch.int8) for n in (rows, 97))
    with on_kernels("int8_matvec"):
        actual = xla(lambda x, weight: torch._int_mm(x, weight.T))(x, weight)
    assert torch.equal(actual, (x.long() @ weight.long().T).int())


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
    agrees(model, [x], "matmul", "depthwise", "im2col", compile=lambda f: xla(f, freeze=freeze))
    hlo = dynamo_xla.explain(model, x).graphs[0].hlo
    padded = re.findall(r"\[([\d,]+)\]\S* pad\(", hlo)
    assert all(shape.endswith(",1,9") for shape in padded)  # the depthwise filters, and no image
    assert " exponential(" not in hlo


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
        (3, *[2500 if rank == 1 else 50] * rank, groups * inputs),
        (groups * outputs, inputs, *taps),
    )
    kernels = ["depthwise", "depthwise_weight_gradient"] if inputs == 1 else ["matmul"]

    def convolve(x, weight, bias):
        x = x.movedim(-1, 1)
        return torch.convolution(
            x, weight, bias, stride, padding, dilation, False, [0] * rank, groups
        )

    agrees(convolve, leaves(*shapes, (groups * outputs,)), *kernels)


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolutions_of_planar_images_need_no_transposes(seed):
    pick, rank, stride = random.Random(seed).choice, 1 + seed % 2, 1 + seed // 6
    taps, padding, dilation = (
        [pick(x) for _ in range(rank)] for x in ([2, 3, 7], [0, 1, 4], [1, 2])
    )
    shapes = (3, 20, *[pick([300, 411] if rank == 1 else [37, 40]) for _ in taps]), (20, 1, *taps)

    def convolve(x, weight, bias):
        settings = [stride] * rank, padding, dilation, False, [0] * rank, 20
        return torch.convolution(x, weight, bias, *settings)

    args = leaves(*shapes, (20,), dtype=pick([torch.float32, torch.bfloat16]))
    backward = (
        ["planar_weight_gradient"] if stride == 1 else ["depthwise", "depthwise_weight_gradient"]
    )
    agrees(convolve, args, "planar", *backward)
    hlo = dynamo_xla.explain(convolve, *(x.detach() for x in args)).graphs[0].hlo
    assert " transpose(" not in hlo


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_no_part_of_a_strided_convolution_is_left_to_xla(layer, stride):
    model, (x,) = layer(24, 20, 3, stride, 1), leaves((2, 24, 21, 30))

    def step(x):
        return torch.func.grad(lambda x: model(x).square().sum())(x)

    agrees(model, [x], "matmul")
    hlo = dynamo_xla.explain(step, x.detach()).graphs[0].hlo
    assert " convolution(" not in hlo and " dot(" not in hlo


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d])
@pytest.mark.parametrize(("taps", "stride", "padding"), [(1, 2, 0), (3, 1, 1), (4, 3, 2)])
def test_few_pixels_are_multiplied_as_an_im2col_matrix(layer, taps, stride, padding, dtype):
    model = layer(90, 110, taps, stride, padding, dtype=dtype)
    shape = (3, 90, 5, 7) if model.weight.ndim == 4 else (3, 90, 35)

    def convolve(x, weight, bias):
        return torch.func.functional_call(model, {"weight": weight, "bias": bias}, x)

    args = leaves(shape, model.weight.shape, (110,), dtype=dtype)
    agrees(convolve, args, "im2col", "col2im", "matmul")


@pytest.mark.parametrize("special", [1.0, torch.inf, torch.nan, 3e38])
def test_winograd_leaves_infinities_and_nan_where_eager_has_them(special):
    x, weight = torch.rand(2, 40, 15, 16), torch.rand(48, 40, 3, 3) / 360
    x[1, 1, 3, 3:5] = special
    with on_kernels("winograd_matmul", "matmul"):
        actual = xla(lambda x, weight: F.conv2d(x, weight, padding=1).relu())(x, weight)
    assert_close(actual, F.conv2d(x, weight, padding=1).relu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padded_rows_and_images_with_gradients(dtype):
    def layers(tokens, image, weight, filters):
        rows = F.layer_norm(F.gelu(F.linear(tokens, weight)), (80,))
        rows = rows.tanh()  # or the norm would cancel nearly all of a smooth gradient
        return torch.cat([rows.flatten(), F.conv2d(image, filters, stride=2).flatten()])

    shapes = (3, 37, 96), (5, 16, 20, 21), (80, 96), (24, 16, 3, 3)
    args = leaves(*shapes, dtype=dtype)
    kernels = "matmul", "layer_norm", "layer_norm_backward"
    with padding_helpers.poisoned():
        agrees(layers, args, *kernels, compile=padding_helpers.compile_padded)


def test_a_padded_matmul_is_given_its_true_rows(monkeypatch):
    given, plain = [], matmul_rules.matmul
    monkeypatch.setattr(
        matmul_rules, "matmul", lambda *a, true: given.append(true) or plain(*a, true)
    )
    x, weight = torch.randn(3, 37, 96), torch.randn(80, 96)
    torch._dynamo.mark_dynamic(x, 1)
    with on_kernels("matmul"):
        assert_close(xla(F.linear)(x, weight), F.linear(x, weight), rtol=0, atol=1e-4)
    assert given and all(len(true.rows.places) > 3 * 37 for true in given)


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


@pytest.mark.parametrize("compile", [xla, padding_helpers.compile_padded], ids=["static", "padded"])
@pytest.mark.parametrize("kernels", [("attention", "attention_backward"), ()], ids=["ours", "xla"])
@pytest.mark.parametrize("fill", [torch.finfo().min, -1e12, -torch.inf, 1e12])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_mask_that_swamps_every_score(rows, fill, kernels, compile, request):
    """As left padding does. The logsumexp then loses the sum, and eager's gradients follow it."""
    if not kernels:
        request.getfixturevalue("no_kernels")
    mask = torch.zeros(3, 1, rows, 110).masked_fill(torch.rand(3, 1, rows, 110) < 0.3, fill)
    mask[0, :, :9] = fill
    args = *leaves((3, 4, 70, 40), (3, 4, 110, 40), (3, 4, 110, 40)), mask
    with padding_helpers.poisoned():
        agrees(F.scaled_dot_product_attention, args, *kernels, compile=compile)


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


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: x.cumsum(-1), "cumsum"),
        (lambda x: x.cummin(-1).values, "cumulative_extreme scatter_add"),
        (lambda x: x.max(-1).values + x.argmin(-1), "top_k"),
        (lambda x: x.topk(5, 1).values + x.topk(5, 1, largest=False).indices, "top_k"),
        (lambda x: x.median(2).values + x.kthvalue(3, 2).indices + x.nanmedian(), "select"),
        (lambda x: F.pad(x, (3, 2, 0, 4), "reflect"), "pad_edges resample"),
        (lambda x: F.pad(x.flatten(0, 1), (4, -1), "replicate"), "pad_edges resample"),
        (lambda x: F.interpolate(x, (50, 17), mode="bicubic", antialias=True), "resample"),
        (lambda x: F.adaptive_avg_pool2d(x, (20, 30)), "resample"),
    ],
)
def test_scans_selections_and_resampling(function, kernels):
    agrees(function, leaves((2, 9, 21, 43)), *kernels.split())


@pytest.mark.parametrize("sign", [1, -1])
def test_padding_is_never_selected(sign):
    def function(x):
        found = x.topk(3, largest=sign < 0), x.min(-1), x.max(-1), x.median(-1), x.cummax(-1)
        return [each.values for each in found], found[3].indices

    compiled, x = padding_helpers.compile_padded(function), sign * (torch.rand(70, 99) + 1)
    with on_kernels("top_k", "select", "cumulative_extreme"), padding_helpers.poisoned():
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("compile", [xla, padding_helpers.compile_padded], ids=["static", "padded"])
def test_rows_that_are_added_by_index(compile):
    def function(table, rows, index):
        looked_up = F.embedding(index, table, padding_idx=3)
        return table.index_add(0, index, rows * looked_up).index_put([index - 50], rows, True)

    args = *leaves((101, 70), (333, 70)), torch.randint(101, (333,))
    with padding_helpers.poisoned():
        agrees(function, args, "index_add", compile=compile)


@pytest.mark.parametrize("compile", [xla, padding_helpers.compile_padded], ids=["static", "padded"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_embedding_of_narrow_floats(dtype, compile):
    index, table = torch.randint(99, (5, 111)), torch.randn(99, 250, dtype=dtype)
    with padding_helpers.poisoned():
        agrees(lambda index: F.embedding(index, table), [index], "take_rows", compile=compile)
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        compile(F.embedding)(index.index_fill(1, torch.tensor(7), 99), table)


@pytest.mark.parametrize("bad", [-1, 99])
def test_a_gather_and_a_scatter_check_their_indices(bad):
    x, index = *leaves((70, 99)), torch.randint(99, (70, 50))
    for function in (lambda x, i: x.gather(1, i), lambda x, i: x.scatter_add(1, i, x[:, :50])):
        agrees(function, (x, index), "gather", "scatter_add")
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            xla(function)(x, index.index_fill(0, torch.tensor(7), bad))


def test_a_recurrent_layer_multiplies_in_a_kernel():
    layer, (x,) = nn.LSTM(8, 96), leaves((3, 8, 8))
    few = ["matvec"] if matvec.suits(x.shape[1]) else []
    agrees(lambda x: layer(x)[0], [x], "matmul", *few, compile=dynamo_xla.compile)


def test_an_axis_of_length_one_costs_no_copy():
    def gradients_of_a_norm(grad, x, w):
        backward = torch.ops.aten.native_batch_norm_backward
        return backward(grad, x, *[w] * 5, True, 0.1, [True] * 3)[0]

    args = *torch.randn(2, 8, 16, 32, 32), torch.rand(16)
    agrees(gradients_of_a_norm, args, "row_gradient_sums")
    assert (
        dynamo_xla.explain(gradients_of_a_norm, *args).graphs[0].scratch_bytes < args[0].nbytes / 4
    )
