"""The ops that only CUDA graphs hold, run on the CPU against their mathematics."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dynamo_xla.lowering.ops import attention
from tests import padding_helpers
from tests.helpers import assert_close, check, gradients, on_xla, xla

aten = torch.ops.aten
ATTENTION = {
    "flash": lambda q, k, v, bias, *options: aten._scaled_dot_product_flash_attention(
        q, k, v, *options
    ),
    "efficient": lambda q, k, v, bias, *options: aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, True, *options
    ),
    "cudnn": lambda q, k, v, bias, *options: aten._scaled_dot_product_cudnn_attention(
        q, k, v, bias, True, *options
    ),
}


def mathematics(q, k, v, bias, visible):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)
    scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def tied(function):
    """As in a model, where one length is one symbol."""

    def run(q, k, v, *bias):
        for x in (k, v, *bias):
            torch._check(x.shape[0] == q.shape[0])
        torch._check(k.shape[2] == v.shape[2])
        for x in bias:
            torch._check(x.shape[2] == q.shape[2]), torch._check(x.shape[3] == k.shape[2])
        return function(q, k, v, *bias)

    return run


@pytest.fixture(params=["whole", "in bands", "padded"])
def compile(request, monkeypatch):
    if request.param == "in bands":
        monkeypatch.setattr(attention, "BAND_SCORES", 1)
    if request.param != "padded":
        yield xla
        return
    with padding_helpers.poisoned() as sizes:

        def run(function, q, k, v, bias=None):
            if bias is None:
                return function(*padding_helpers.symbolic([q, k, v], [0, 2]))
            return function(
                *padding_helpers.symbolic([q, k, v], [0, 2]),
                *padding_helpers.symbolic([bias], [0, 2, 3]),
            )

        yield lambda f: functools.partial(run, xla(tied(f), buckets=[41]))
    assert padding_helpers.static_reasons(sizes) == [] and any(size.waste for size in sizes)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_and_its_gradients(kind, is_causal, compile):
    key_heads = 4 if kind == "efficient" else 2
    inputs = [torch.randn(2, 4, 35, 8), *torch.randn(2, 2, key_heads, 37, 8)]
    inputs = [x.clone().requires_grad_() for x in inputs]
    bias = None if kind == "flash" else torch.randn(2, 4, 35, 37, requires_grad=kind != "cudnn")
    reach = (2 if kind == "flash" else 0) if is_causal else 37
    expected, logsumexp = mathematics(*inputs, bias, torch.ones(35, 37).tril(reach).bool())
    wanted = inputs + [bias] * (kind == "efficient")

    def attend(q, k, v, bias=None):
        return ATTENTION[kind](q, k, v, bias, 0.0, is_causal)[:2]

    with on_xla(executions=2):
        out, logs = compile(attend)(*inputs, bias)
        assert_close((out, gradients(out, wanted)), (expected, gradients(expected, wanted)))
    assert_close(logs.flatten(2)[..., :35], logsumexp)


def test_a_bias_of_a_fixed_length_beside_keys_of_a_symbolic_one():
    q, k, v, bias = *torch.randn(3, 2, 4, 35, 8), torch.randn(2, 4, 35, 35)
    expected, _ = mathematics(q, k, v, bias, torch.ones(35, 35).bool())
    compiled = xla(lambda *xs: ATTENTION["efficient"](*xs)[0], buckets=[41])
    with on_xla(executions=1):
        assert_close(
            compiled(*padding_helpers.symbolic([q.clone(), k.clone(), v.clone()], [2]), bias),
            expected,
        )


@pytest.mark.parametrize("kind", ATTENTION)
def test_dropout_changes_with_each_call_and_backward_drops_the_same(kind, compile):
    """With one value for each key, the result shows the weights."""
    q, k = (torch.randn(2, 2, 24, 24, requires_grad=True) for _ in range(2))
    v = torch.eye(24).expand(2, 2, 24, 24).clone().requires_grad_()
    compiled = compile(lambda q, k, v: ATTENTION[kind](q, k, v, None, 0.25)[0])
    with on_xla(executions=3):
        out, again = compiled(q, k, v), compiled(q, k, v)
        grads = gradients(out, [q, k, v])
    kept = out.detach() != 0
    assert not torch.equal(kept, again != 0) and abs(kept.float().mean() - 0.75) < 0.04
    expected = ((q @ k.mT / 24**0.5).softmax(-1) * kept / 0.75) @ v
    assert_close((out, grads), (expected, gradients(expected, [q, k, v])))


def assert_same_with_gradients(function, reference, *inputs):
    with on_xla(executions=2):
        actual = xla(function)(*inputs)
        grads = gradients(actual, inputs)
    expected = reference(*inputs)
    assert_close((actual, grads), (expected, gradients(expected, inputs)))


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_cudnn_batch_norm():
    ours, eager = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    assert_same_with_gradients(
        lambda *xs: aten.cudnn_batch_norm(*xs, *ours, True, 0.1, 1e-5)[0],
        lambda x, *affine: F.batch_norm(x, *eager, *affine, True),
        *leaves((4, 3, 5, 5), 3, 3),
    )
    assert_close(ours, eager)


def test_fused_rms_norm():
    x, weight, grad = torch.randn(4, 8), torch.randn(8), torch.linspace(-1, 2, 32).view(4, 8)

    def both_ways(x, weight):
        y, scale = aten._fused_rms_norm(x, [8], weight, 1e-6)
        return y, aten._fused_rms_norm_backward(grad, x, [8], scale, weight, [True, True])

    with on_xla(executions=1):
        actual = xla(both_ways)(x, weight)
    expected = F.rms_norm(x.requires_grad_(), [8], weight.requires_grad_(), 1e-6)
    assert_close(actual, (expected, gradients(expected, [x, weight])))


def test_the_fused_lstm_cell():
    def reference(gates, more, cell, bias, other_bias):
        eye = torch.eye(12)
        return torch.cat(
            torch.lstm_cell(gates + more, (0 * cell, cell), eye, eye[:, :3], bias, other_bias)
        )

    inputs = leaves((2, 12), (2, 12), (2, 3), 12, 12)
    fused = aten._thnn_fused_lstm_cell
    assert_same_with_gradients(lambda *xs: torch.cat(fused(*xs)[:2]), reference, *inputs)


@torch.no_grad()
@pytest.mark.parametrize("mode, layer", [(1, nn.RNN), (2, nn.LSTM), (3, nn.GRU)])
def test_cudnn_rnn(mode, layer):
    layer, x, state = layer(4, 3, 2, bidirectional=True), torch.randn(5, 2, 4), torch.randn(4, 2, 3)
    weights, cell = [*layer.parameters()], state * 2 if mode == 2 else None

    def run(x):
        options = mode, 3, 0, 2, False, 0.0, False, True, [], None
        return aten._cudnn_rnn(x, weights, 4, torch.zeros(0), state, cell, *options)[
            : 2 + (mode == 2)
        ]

    with on_xla(executions=1):
        assert_close(xla(run)(x), layer(x, (state, cell) if mode == 2 else state))


@pytest.mark.parametrize("scales", [((), ()), ((16, 1), (1, 32))])
def test_float8_products(scales):
    x, y = torch.randn(16, 32) * 9, torch.randn(32, 32).T
    x[0, 0], scales = 440, [torch.rand(shape) for shape in scales]

    def product(x, y):
        factors = (each.to(torch.float8_e4m3fn) for each in (x, y))
        return aten._scaled_mm(*factors, *scales, out_dtype=torch.float32)

    rounded = [each.to(torch.float8_e4m3fn).float() for each in (x, y)]
    with on_xla(executions=1):
        actual = xla(product)(x, y)
    assert_close(actual, rounded[0] @ rounded[1] * scales[0] * scales[1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_crosses_and_rounds_as_in_eager(dtype):
    values = torch.tensor([0.0, 0.3, -17.0, 1e-3, 470.0, 1e9, -torch.inf, torch.nan])
    check(lambda x, y: (x.to(dtype).float(), y.float()), values, values.to(dtype), rtol=0, atol=0)
    with on_xla(executions=1):
        assert_close(xla(lambda x: x.to(dtype))(values).float(), values.to(dtype).float())
