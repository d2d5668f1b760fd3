"""Layers with generated settings, and their gradients, on both sides of each change of form."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

import dynamo_xla
from dynamo_xla.kernels import winograd
from dynamo_xla.lowering.targets.cpu import layout, reductions, scans, sorting
from dynamo_xla.lowering.targets.cpu.kernels import target
from tests.helpers import assert_close, copies, gradients, on_xla, xla


@pytest.fixture(autouse=True)
def large_forms_for_small_sizes(monkeypatch):
    for module, name, value in [
        *((layout, "_LARGE", 64), (scans, "_LARGE", 4), (reductions, "_LONG_ROW", 8)),
        (sorting, "_SHARED_SIZE", 20),
        *((target, "MIN_WORK", 1), (target, "MIN_ELEMENTS", 1)),
        *((winograd, "MIN_CHANNELS", 1), (winograd, "MIN_PIXELS", 1)),
    ]:
        monkeypatch.setattr(module, name, value)


def whole_numbers(*shape):
    """Their sums are the same in any order, and they have many ties."""
    return torch.randint(-3, 4, shape).double().requires_grad_()


def image(pick, rank, channels, least=1):
    x = whole_numbers(pick([1, 2, 4]), channels, *(least + pick([0, 1, 4]) for _ in range(rank)))
    return pick([x, x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()])


def convolving(pick):
    rank, groups, transposed = pick([1, 2, 2, 3]), pick([1, 1, 3]), pick([False, False, True])
    kernel, stride, dilation = (
        [pick(choices) for _ in range(rank)] for choices in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = [pick([0, 1, 2]) for _ in range(rank)]
    extra = [pick(range(max(pair))) * transposed for pair in zip(stride, dilation, strict=True)]
    inputs, outputs = pick([1, 1, 2, 5]), pick([1, 2, 5, 30])
    sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    settings = stride, padding, dilation, transposed, extra, groups
    args = image(pick, rank, groups * inputs, 5), whole_numbers(*sides, *kernel)
    return lambda x, weight: torch.convolution(x, weight, None, *settings), args


def long_depthwise(pick):
    taps, stride = pick([31, 32, 33, 120]), pick([1, 2])
    args = whole_numbers(2, 3, taps + pick([0, 16, 30])), whole_numbers(3, 1, taps)
    return lambda x, weight: F.conv1d(x, weight, None, stride, groups=3), args


def three_by_three(pick):
    padding, inputs, outputs = [pick([0, 1, 2]) for _ in range(2)], pick([1, 4, 9]), pick([4, 21])
    if pick([False, True]):
        args = image(pick, 2, inputs, 5), whole_numbers(inputs, outputs, 3, 3)
        return lambda x, weight: F.conv_transpose2d(x, weight, None, 1, padding), args
    args = image(pick, 2, inputs, 5), whole_numbers(outputs, inputs, 3, 3)
    return lambda x, weight: F.conv2d(x, weight, None, 1, padding), args


def narrow_groups(pick):
    group, groups, stride = pick([1, 2, 4]), pick([2, 5]), pick([1, 2, 3])
    settings = [stride], [pick([0, 1])], [pick([1, 2])], pick([False, True]), [0], groups
    args = image(pick, 2, group * groups, 6), whole_numbers(group * groups, group, 3, pick([1, 3]))
    return lambda x, weight: torch.convolution(x, weight, None, *settings), args


def few_channels(pick):
    rank, groups = pick([1, 2, 2]), pick([1, 2, 5])
    kernel, stride, padding, dilation = (
        [pick(choices) for _ in range(rank)] for choices in ([2, 3], [1, 2], [0, 1, 2], [1, 1, 2])
    )
    settings = stride, padding, dilation, False, [0], groups
    args = image(pick, rank, 2 * groups, 40 // rank**2), whole_numbers(4 * groups, 2, *kernel)
    return lambda x, weight: torch.convolution(x, weight, None, *settings), args


def small_depthwise(pick):
    rank = pick([1, 2, 2, 3])
    kernel, padding, dilation = (
        [pick(choices) for _ in range(rank)] for choices in ([1, 2, 3], [0, 1, 2], [1, 2])
    )
    settings = [1], padding, dilation, False, [0], 3
    args = image(pick, rank, 3, 6), whole_numbers(3, 1, *kernel), pick([None, whole_numbers(3)])

    def layer(x, weight, bias=None):
        return torch.convolution(x, weight, bias, *settings)

    return layer, [x for x in args if x is not None]


def pooling(pick):
    rank, kernel, stride, ceil = pick([2, 2, 3]), pick([2, 3]), pick([1, 2, 4]), pick([False, True])
    padding, dilation, size = pick([0, 1]), pick([1, 2]), pick([1, 2, 3, 7])
    kind, *settings = pick(
        [
            ("max", kernel, stride, padding, dilation, ceil),
            ("max", kernel, stride, padding, 1, ceil),
            ("avg", kernel, stride, padding, ceil, pick([False, True])),
            ("adaptive_avg", size),
        ]
    )
    pool = getattr(F, f"{kind}_pool{rank}d")
    return lambda x: pool(x, *settings), [image(pick, rank, pick([2, 8]), 5)]


def resampling(pick):
    rank = pick([1, 2, 2, 3])
    modes = ["nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][rank - 1]]
    settings = {"mode": pick(modes + ["bicubic"] * (rank == 2))}
    settings |= pick([{"size": pick([1, 3, 11])}, {"scale_factor": pick([0.6, 2, 2.5])}])
    if "nearest" not in settings["mode"]:
        settings |= {"align_corners": pick([False, True])}
    return lambda x: F.interpolate(x, **settings), [image(pick, rank, pick([2, 8]), 4)]


def padding(pick):
    rank, mode = pick([1, 2, 3]), pick(["reflect", "replicate", "constant"])
    widths = [
        pick([-1, 0, 1, 3, 3 if mode == "reflect" else 40 // rank**2]) for _ in range(2 * rank)
    ]
    return lambda x: F.pad(x, widths, mode)[:, 1:], [image(pick, rank, pick([2, 8]), 5)]


def normalising(pick):
    groups = pick([1, 2, 6])
    norm = pick(
        [
            lambda x, weight: F.group_norm(x, groups, weight, weight),
            lambda x, weight: F.batch_norm(x, None, None, weight, weight, training=True),
            lambda x, weight: F.layer_norm(x.movedim(1, -1), (6,), weight, weight).movedim(-1, 1),
        ]
    )
    return norm, (image(pick, pick([1, 2, 3]), 6, 3), whole_numbers(6))


def normalising_a_weight(pick):
    direction = torch.randn([pick([1, 3, 40]) for _ in range(pick([1, 2, 3, 4]))]).double()
    dim = pick([0, direction.ndim - 1])
    length = torch.rand_like(torch.norm_except_dim(direction, 2, dim))
    args = direction.requires_grad_(), length.requires_grad_()
    return lambda direction, length: torch._weight_norm(direction, length, dim), args


def along_an_axis(pick):
    dim, descending = pick([0, 1, -1]), pick([False, True])
    function = pick(
        [
            lambda x: x.cumsum(dim),
            lambda x: x.square().sum(dim),
            lambda x: x.log_softmax(dim),
            lambda x: x.gather(dim, x.float().argsort(dim=dim, descending=descending, stable=True)),
            lambda x: sum(x.select(dim, i % x.shape[dim]) * i for i in range(12)),
        ]
    )
    return function, [whole_numbers(*(pick([1, 3, 8, 17, 35]) for _ in range(3)))]


def by_expanded_index(pick):
    index = torch.randint(4, (pick([2, 3]), 9, 1, 1))
    shape = -1, -1, pick([1, 2]), pick([4, 5])

    def function(x, index):
        gather_in_bounds = x.gather(1, index.expand(shape))
        return x.scatter_add(1, index.expand(shape), gather_in_bounds)

    return function, (whole_numbers(3, 4, 2, 5), index)


_COUNTS = {convolving: 60, long_depthwise: 3, pooling: 20, resampling: 14, padding: 8}
_COUNTS |= {few_channels: 12, small_depthwise: 10, three_by_three: 8, narrow_groups: 10}
_COUNTS |= {normalising: 9, normalising_a_weight: 10, along_an_axis: 20, by_expanded_index: 4}

_EXACT = convolving, long_depthwise, few_channels, small_depthwise, three_by_three, narrow_groups


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("make", "seed"), [(make, seed) for make, count in _COUNTS.items() for seed in range(count)]
)
def test_a_layer_and_its_gradients(make, seed):
    torch.manual_seed(seed)
    layer, args = make(random.Random(seed).choice)
    if make in _EXACT and seed % 4:  # in float32 the kernels run it
        args = [x.detach().float().requires_grad_() for x in args]

    def run(function, args):
        result = function(*args)
        return result, gradients(result, [x for x in args if x.requires_grad])

    with on_xla(executions=2):
        actual = run(xla(layer), copies(args))
    assert_close(actual, run(layer, args))


@pytest.mark.parametrize("seed", range(12))
def test_a_recurrent_layer_and_the_gradients_of_all_its_results(seed):
    pick, _ = random.Random(seed).choice, torch.manual_seed(seed)
    kind, own = [
        *((torch.nn.LSTM, {}), (torch.nn.LSTM, {"proj_size": 2})),
        *((torch.nn.GRU, {}), (torch.nn.RNN, {"nonlinearity": pick(["tanh", "relu"])})),
    ][seed % 4]
    switches = {name: pick([False, True]) for name in ("bias", "batch_first", "bidirectional")}
    layer = kind(3, 5, pick([1, 2]), **switches, **own).double()
    x = whole_numbers(pick([1, 4]), pick([1, 3]), 3)
    state = tree_map(lambda last: torch.randn_like(last).requires_grad_(), layer(x)[1])

    def run(function):
        results = tree_leaves(function(x, state))
        total = sum(result.sin().sum() for result in results)
        return results, torch.autograd.grad(total, [x, *tree_leaves(state), *layer.parameters()])

    with on_xla(executions=2):
        actual = run(dynamo_xla.compile(layer))
    assert_close(actual, run(layer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_edge_values(dtype, descending):
    x = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1, -1, 2e9, -2e9])
    x = x[torch.randint(10, (3, 40))]
    x = x.to(dtype) if dtype.is_floating_point else x.nan_to_num(0, 7, -7).int().to(dtype)
    with on_xla(executions=1):
        actual = xla(lambda x: x.sort(stable=True, descending=descending))(x)
    assert_close(actual, x.sort(stable=True, descending=descending), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(16))
def test_selections_among_edge_values(seed):
    pick, _ = random.Random(seed).choice, torch.manual_seed(seed)
    dtype = [torch.float32, torch.bfloat16, torch.float64, torch.int8][seed % 4]
    x = torch.randint(-40, 40, (12, pick([37, 64, 301]))).float()
    for edge in (torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0) * dtype.is_floating_point:
        x[torch.rand(x.shape) < torch.tensor([0, 0, 0.01, 0.05, 1])[torch.randint(5, (12, 1))]] = (
            edge
        )
    x, k, largest = x.to(dtype), pick([1, 3, 9]), seed < 8

    def select(x):
        return x.topk(k, 1, largest), x.argmax(1), x.min(1, True), x.argmin(keepdim=True)

    with on_xla(executions=1):
        (values, places), *others = xla(select)(x)
    (expected, _), *expected_others = select(x)
    # Which of equal values is taken is left open, but none is taken twice.
    assert_close((values, x.gather(1, places)), (expected, expected), rtol=0, atol=0)
    assert places.sort().values.diff().all()
    assert_close(others, expected_others, rtol=0, atol=0)


def test_a_pool_finds_the_last_nan_and_never_its_padding():
    x = torch.tensor([-torch.inf] * 5 + [torch.nan, 1.0])[torch.randint(7, (2, 8, 6, 6))]
    with on_xla(executions=1):
        actual = xla(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True))(x)
    assert_close(actual, F.max_pool2d(x, 3, 2, 1, return_indices=True))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.conv2d(F.max_pool2d(x, 3, 2, 1), x.new_ones(8, 8, 3, 3)),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.pad(x, [2] * 4, "reflect"),
    ],
)
def test_gradients_of_images_need_no_scatter(layer):
    def step(x):
        return torch.autograd.grad(layer(x).square().sum(), x)

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        graphs = dynamo_xla.explain(step, whole_numbers(2, 8, 6, 6)).graphs
    assert any("backward" in graph.hlo for graph in graphs)
    assert not any(" scatter(" in graph.hlo for graph in graphs)
