"""Exact padding. The padding is filled with NaN and huge indices, which no result may show."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.graph.bucketing import BucketSizes
from tests import padding_helpers
from tests.fuzz import judge, programs
from tests.helpers import assert_close, gradients, on_xla, xla

#: Rows and lengths. With these buckets all share one executable, the last with no junk at all.
SHAPES, BUCKETS = [(3, 9), (5, 11), (2, 10), (6, 14)], {0: [6], 1: [14], 2: [14], 3: [14]}
W = torch.linspace(-1, 1, 32).view(4, 8)


def positions(x):
    return torch.arange(x.shape[1])


def labels_of(x):
    return x.detach().argmax(-1)


def written(x, change):
    y = x.clone()
    change(y)
    return y


def heads(x):
    return x.unflatten(-1, (2, 2)).transpose(1, 2)


def attention(x, **options):
    return F.scaled_dot_product_attention(heads(x), heads(x.cos()), heads(x.sin()), **options)


#: Functions of [rows, length, 4].
SEQUENCES = {
    "sizes as values": lambda x: [x / x.shape[1], x * x.shape[1] ** -0.5 + x.numel(), x.mean(1)],
    "reductions": lambda x: [x.sum(), x.amax((0, 1)), x.prod(1), x.logsumexp(1), x.norm(dim=0)],
    "spread": lambda x: [x.var(1), x.std(), *torch.var_mean(x.flatten(0, 1), 0, correction=0)],
    "positions": lambda x: [x.argmax(), *x.min(1), x.flatten(0, 1).argmin(0), (x > 0).all(1)],
    "order": lambda x: [*x.sort(1), *x.topk(3, 1), x.median(1)[0], x.flatten().sort()[1]],
    "scans": lambda x: [x.cumsum(1), x.flatten(0, 1).cumsum(0), x.cummax(1)[0]],
    "softmax": lambda x: [x.softmax(1), x.flatten(0, 1).log_softmax(0)],
    "from the end": lambda x: [
        y * 2 for y in (x[:, -1], x[-1], x[:, -3:], x[:, 1:-1:2], x[:, x.shape[1] // 2 :])
    ],
    "joins": lambda x: [torch.cat([x, x[:, :2], x.sin()], 1), torch.cat([x, x]), x.repeat(2, 2, 1)],
    "splits": lambda x: [part * 2 for part in x.split([2, x.shape[1] - 5, 3], 1)],
    "reordering": lambda x: [x.flip(0, 1), x.roll(2, 1), x.roll(3), x.mT.contiguous().flatten(1)],
    "regrouping": lambda x: [
        x.flatten().view(x.shape[1], -1) * 2,
        x.flatten(1).view(-1, 2).cumsum(0),
    ],
    "padding": lambda x: [
        F.pad(x.mT, (2, 3), mode) for mode in ("constant", "reflect", "circular")
    ],
    "writes": lambda x: [
        written(x, lambda y: y[:, -2:].mul_(3)),
        written(x, lambda y: y[:, 1:].copy_(x[:, :-1])),
        written(x, lambda y: y[-1].zero_()),
    ],
    "products": lambda x: [x @ W, x.mT @ x, x.flatten(0, 1).T @ x.flatten(0, 1), (x @ x.mT).tril()],
    "attention": lambda x: [
        attention(x),
        attention(x, is_causal=True),
        attention(x, attn_mask=positions(x)[:, None] + 2 >= positions(x)),
    ],
    "shifted loss": lambda x: [
        F.cross_entropy(x[:, :-1].flatten(0, 1), labels_of(x)[:, 1:].flatten()),
        F.cross_entropy(x[..., 0], labels_of(x)[:, 0], label_smoothing=0.1),
    ],
    "decomposed losses": lambda x: [
        F.mse_loss(x, x.detach().cos()),
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs()),
        F.smooth_l1_loss(x, x.detach().flip(1)),
    ],
    "reading by index": lambda x: [
        x[torch.arange(len(x)), -1 - labels_of(x)[:, 0]],
        x.gather(1, labels_of(x)[..., None].expand(-1, -1, 4)),
        F.embedding(labels_of(x), x[0]),
        x.index_select(1, labels_of(x)[0]),
    ],
    "writing by index": lambda x: [
        x.scatter_add(1, labels_of(x)[..., None].expand(-1, -1, 4), x),
        x[0].index_add(0, labels_of(x).flatten(), x.flatten(0, 1)),
        x.scatter_reduce(1, labels_of(x)[..., None], x[..., :1], "mean", include_self=False),
        x.index_put((torch.arange(len(x)), labels_of(x)[:, 0]), x[:, -1]),
        x.masked_scatter(x > 0, x.cos()),
    ],
    "integer division": lambda x: [x * (7 // (labels_of(x) + 1))[..., None]],
    "norms": lambda x: [F.layer_norm(x, (4,)), F.layer_norm(x, x.shape[1:]), F.rms_norm(x, (4,))],
    "made": lambda x: [x + torch.linspace(0, x.shape[1], 4), torch.eye(x.shape[1]) @ x],
}
#: Modules for [rows, 4, height, width].
CONV3D_AS_2D = {
    "convolutions": lambda: nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, groups=8)),
    "transposed": lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
    "batch norm": lambda: nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8)),
    "other norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.GELU(), nn.InstanceNorm2d(4)),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive pool": lambda: nn.AdaptiveAvgPool2d((3, 2)),
    "resampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.PixelShuffle(2), nn.ReplicationPad2d(1)
    ),
}


def results_and_gradients(function, x, weights=()):
    x = x.clone().requires_grad_()
    results = function(padding_helpers.symbolic(x, [0, 1] if x.dim() == 3 else [0, 2, 3]))
    results = results if isinstance(results, list) else [results]
    flat = torch.cat([each.flatten() for each in results if each.requires_grad])
    return results, [r.stride() for r in results], gradients(flat, [x, *weights])


def assert_one_bucket_serves(ours, eager, inputs, weights=((), ())):
    with padding_helpers.poisoned() as sizes:
        for number, x in enumerate(inputs):
            with on_xla(executions=2, compiles=0 if number else 2):
                actual = results_and_gradients(ours, x, weights[0])
            assert_close(actual, results_and_gradients(eager, x, weights[1]), rtol=1e-4, atol=1e-4)
    assert padding_helpers.static_reasons(sizes) == [] and any(size.waste for size in sizes)


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(name):
    inputs = [torch.randn(rows, length, 4) for rows, length in SHAPES]
    assert_one_bucket_serves(xla(SEQUENCES[name], buckets=BUCKETS), SEQUENCES[name], inputs)


@pytest.mark.parametrize("name", CONV3D_AS_2D)
def test_images(name):
    eager = CONV3D_AS_2D[name]()
    ours = copy.deepcopy(eager)
    inputs = [torch.randn(n, 4, side, 23 - side) for n, side in SHAPES]
    if torch.__version__ < "2.13" and name in ("max pool", "average pool"):
        inputs = inputs[:2]  # it traces these again when a side goes from odd to even
    weights = [[*each.parameters()] for each in (ours, eager)]
    assert_one_bucket_serves(xla(ours, buckets=BUCKETS), eager, inputs, weights)
    assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.slow
def test_a_recurrent_layer_stops_at_the_true_length():
    layer = nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def run(x):
        outputs, state = layer(x)
        return [outputs.contiguous(), *state]

    inputs, weights = [torch.randn(*shape, 4) for shape in SHAPES], [[*layer.parameters()]] * 2
    assert_one_bucket_serves(dynamo_xla.compile(run, buckets=BUCKETS), run, inputs, weights)


def test_a_whole_step():
    eager = nn.Sequential(nn.Conv1d(4, 8, 3, bias=False), nn.BatchNorm1d(8), nn.Conv1d(8, 4, 1))
    ours = copy.deepcopy(eager)
    runs = [(model, torch.optim.SGD(model.parameters(), 0.1, 0.9)) for model in (ours, eager)]

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.mT)[..., -1], labels_of(x)[:, -1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    compiled = dynamo_xla.compile(step, full_graph=True, buckets=BUCKETS)
    with padding_helpers.poisoned(), on_xla(executions=4, compiles=1):
        for shape in SHAPES:
            x = padding_helpers.symbolic(torch.randn(*shape, 4), [0, 1])
            assert_close(compiled(*runs[0], x), step(*runs[1], x))
    assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize("first", range(0, 20, 10))
@pytest.mark.slow
def test_random_programs(first):
    verdicts = [
        judge.judge(programs.grow(seed), padding_helpers.PADDED)
        for seed in range(first, first + 10)
    ]
    assert [each for each in verdicts if each[0] == judge.WRONG] == []
    assert sum(verdict == judge.AGREES for verdict, _ in verdicts) >= 7


def test_inputs_are_updated_with_their_own_strides_and_not_on_bad_data():
    def update(x, index):
        x.add_(x[index].sum(0))

    compiled = padding_helpers.compile_padded(update)
    ours, eager = torch.ones(4, 10).T[::2], torch.ones(5, 4)
    with padding_helpers.poisoned() as sizes, on_xla(executions=2):
        compiled(ours, torch.tensor([-1, 4]))
        with pytest.raises(IndexError, match="index 5 is out of bounds"):  # but within the bucket
            compiled(ours, torch.tensor([0, 5]))
    update(eager, torch.tensor([-1, 4]))
    assert_close(ours, eager)
    assert all(size.waste for size in sizes)


def test_outputs_inherit_the_gaps_of_an_input():
    def write(x):
        return x.slice_scatter(x[:, :1] * 2, 1, 0, 1)

    x = torch.randn(5, 6, 3)[..., 0]
    for buckets in (True, False):
        with on_xla(executions=1):
            assert (
                xla(write, buckets=buckets)(padding_helpers.symbolic(x)).stride()
                == write(x).stride()
            )


@pytest.mark.slow
def test_a_seed_draws_the_same_numbers_in_every_bucket():
    def draw(x):
        return F.dropout(x.flatten(0, 1)), torch.randn_like(x), torch.randint(9, x.shape)

    results = []
    for buckets in (False, [6], [17]):
        torch.manual_seed(1)
        with on_xla(executions=1):
            results.append(
                xla(draw, buckets=buckets)(padding_helpers.symbolic(torch.ones(3, 5, 4)))
            )
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_buckets_waste_less_than_a_third_and_are_few():
    buckets = [BucketSizes().rounded_up(size, 0) for size in range(1, 5000)]
    assert all(size <= bucket < size * 1.5 for size, bucket in enumerate(buckets, 1))
    assert len(set(buckets)) == 24
    assert [
        BucketSizes.parse({1: [20]}).rounded_up(*each) for each in ((3, 1), (3, 0), (21, 1))
    ] == [*(20, 4, 24)]


@pytest.mark.parametrize("buckets", [[], [0], 16, "16", {"length": [16]}, {1: 16}, [1.5]])
def test_bad_buckets_are_refused(buckets):
    with pytest.raises(TypeError, match="Option buckets must be"):
        dynamo_xla.compile(torch.sin, buckets=buckets)


def test_a_bucket_keeps_to_the_guards():
    table = torch.randn(20, 4)

    def pairs(x):
        return (x + table[: len(x)]).view(-1, 5, 4).sum(1)

    with padding_helpers.poisoned() as sizes, on_xla(executions=3):
        compiled = xla(pairs, buckets=[19, 64])
        for length in (10, 15, 20):
            x = padding_helpers.symbolic(torch.randn(length, 4), [0])
            assert_close(compiled(x), pairs(x))
    assert [size.bucket for size in sizes] == [15, 15, 20]


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("group", [3, 4])
def test_a_symbolic_size_that_is_one_in_the_whole_bucket(dim, group):
    def in_groups(x):
        count = x.shape[dim] // group
        assert count < 2
        whole = x.narrow(dim, 0, count * group) * 2
        split = whole.unflatten(dim, (count, group)).cumsum(dim + 1)
        return [split, split.flatten(dim, dim + 1).sum(dim), split.flatten().cumsum(0)]

    x = torch.randn([group + 1 if d == dim else 8 + d for d in range(3)])
    with padding_helpers.poisoned() as sizes, on_xla():
        assert_close(padding_helpers.compile_padded(in_groups, fullgraph=True)(x), in_groups(x))
    assert any(size.size == group + 1 < size.bucket for size in sizes)


def test_a_shape_that_keeps_coming_earns_an_exact_executable():
    compiled, x = xla(lambda x: x.mean(0)), padding_helpers.symbolic(torch.randn(9, 16), [0])
    with on_xla(executions=64, compiles=1):
        for _ in range(64):
            compiled(x)
    assert metrics.snapshot().bytes_copied == 64 * x.nbytes
    with on_xla(executions=2, compiles=1):
        assert_close([compiled(x), compiled(x)], [x.mean(0)] * 2)
    assert metrics.snapshot().bytes_copied == 64 * x.nbytes


def spectrum(x):
    return torch.fft.rfft(x * 2).abs()


def test_explain_and_the_log_show_buckets_and_the_op_that_forbids_one(monkeypatch, caplog):
    monkeypatch.setenv("DYNAMO_XLA_DEBUG_LEVEL", "1")
    with caplog.at_level(logging.INFO, "dynamo_xla"):
        report = dynamo_xla.explain(spectrum, padding_helpers.symbolic(torch.randn(9, 10)))
    line = spectrum.__code__.co_firstlineno + 1
    for text in (str(report), report.to_html(), caplog.text):
        assert "x.shape[0] is 9, in bucket 12 (25% waste)" in text
        assert "x.shape[1] is compiled for exactly 10: aten._fft_r2c.default cannot be" in text
        assert f"test_padding.py:{line}" in text


def test_only_sizes_that_cannot_be_padded_are_warned_of():
    compiled = torch.compile(spectrum, backend="xla", dynamic=True)
    with on_xla(compiles=9):
        for rows in (2, 4, 6, 8, 12, 16, 24, 32, 48):
            compiled(torch.ones(rows, 7))
    with pytest.warns(dynamo_xla.XlaWarning, match="_fft_r2c.default cannot be padded"):
        for length in range(9, 17):
            compiled(torch.ones(4, length))


def test_a_bucket_comes_back_from_the_disk(disk_cache):
    for length, counts in ((9, (1, 0)), (11, (0, 1)), (13, (1, 0))):
        torch._dynamo.reset()
        metrics.reset()
        x = padding_helpers.symbolic(torch.randn(length, 3), [0])
        assert_close(xla(SEQUENCES["reductions"])(x), SEQUENCES["reductions"](x))
        assert (metrics.snapshot().compiles, metrics.snapshot().disk_hits) == counts
