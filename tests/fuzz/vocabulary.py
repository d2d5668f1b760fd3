"""The lines that programs are made of.

`{a}` and `{b}` are variables; `{d}` and `{e}` are dimensions of `{a}`; `{i}` is a place along
`{d}`; `{n}` is a small number; `{index}` holds places along `{d}`; `{dtype}` is any type.
`{s}` and `{t}` are the sizes along `{d}` and `{e}`. `{i}` and `{n}` are often computed from sizes.
"""

from dynamo_xla.kernels import tiles, winograd
from dynamo_xla.lowering.targets.cpu import attention
from dynamo_xla.lowering.targets.cpu.workarounds import results

FLOATS = ["float32"] * 5 + ["float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool", "complex64"]

#: Sizes at which XLA's library changes kernels or splits its loops.
_LIBRARY_THRESHOLDS = 16, 32, 64, 128, 256, 1024, 4096, 16384, 32768


def around(*thresholds):
    return [size + step for size in thresholds for step in (-1, 0, 1)]


LARGE_SIZES = around(*_LIBRARY_THRESHOLDS, tiles.AMX_ROWS)

VIEWS = [
    *("{a}.transpose({d}, {e})", "{a}.select({d}, {i})", "{a}.narrow({d}, {i}, 1)", "{a}[..., 1:]"),
    *("{a}[:-1]", "{a}[..., ::2]", "{a}.unsqueeze({d})", "{a}.squeeze({d})", "{a}.flatten({d})"),
    *("{a}.diagonal(0, {d}, {e})", "{a}.movedim({d}, {e})", "{a}.reshape(-1)", "{a}.detach()"),
    *("{a}.unfold({d}, 2, 2)", "{a}.chunk(2, {d})[-1]", "{a}[None].expand(2, *{a}.shape) * 1"),
]
#: On inputs that are small multiples of a quarter, these round nothing.
EXACT = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {a}", "{a} * {n}", "{a} + {n}", "{n} - {a}"),
    *("-{a}", "{a}.abs()", "{a}.relu()", "{a}.sign()", "{a}.floor()", "{a}.round()", "{a} / 4"),
    *("{a} // 2", "{a} % 3", "{a}.fmod(2)", "{a}.div(2, rounding_mode='trunc')", "{a} ** 2"),
    *("torch.maximum({a}, {b})", "torch.minimum({a}, {b})", "{a}.clamp(-2, 2)", "{a}.isnan()"),
    *("{a} == {b}", "{a} > {b}", "{a} >= 0", "{a} * ({b} > 0)", "{a} & {b}", "{a} ^ {b}", "~{a}"),
    *("torch.where({a} > {b}, {a}, {b})", "{a}.masked_fill({b} > 0, {n})", "{a}.logical_not()"),
    *(
        "torch.addcmul({a}, {b}, {b})",
        "torch.add({a}, {b}, alpha=2)",
        "{a} + torch.zeros_like({a})",
    ),
    *("{a}.nan_to_num(0, 1, 2).to(torch.{dtype})", "{a}.float()", "{a}.double()", "{a}.clone()"),
    *(
        "{a}.contiguous()",
        "{a}.flip({d})",
        "{a}.roll({i}, {d})",
        "{a}.tril()",
        "F.pad({a}, (1, 2))",
    ),
    *(
        "torch.cat([{a}, {b}], {d})",
        "torch.stack([{a}, {a} * 2], {d})",
        "{a}.repeat_interleave(2, {d})",
    ),
    *("{a}.index_select({d}, {index})", "{a}[(slice(None),) * {d} + ({index},)]"),
    *("{a}.gather({d}, {a}.argsort(dim={d}, stable=True))", "{a}.index_fill({d}, {index}, {n})"),
    *("{a}.sum({d})", "{a}.sum(({d},), keepdim=True)", "{a}.sum()", "({a} * {b}).sum({d})"),
    *(
        "{a}.amax({d})",
        "{a}.amin({d}, keepdim=True)",
        "{a}.max()",
        "{a}.argmax({d})",
        "{a}.any({d})",
    ),
    *("{a}.min({d}).indices", "{a}.cumsum({d})", "{a}.cummax({d}).values", "{a}.relu().sum({d})"),
    *("{a}.sort(dim={d}, stable=True).values", "{a}.detach().topk(1, {d}).values"),
    *("{a} @ {b}", "{a} @ {b}.mT", "{a}.mT @ {a}", "({a} @ {b}.mT).square().sum(-2)"),
]
EXACT += [
    *(
        "{a}.tril({a}.shape[-1] - {a}.shape[-2])",
        "{a}.triu({i})",
        "{a} + ({s} - {t})",
        "{a} * ({s} % 3)",
    ),
    *(
        "{a} + torch.arange(0.0, {a}.shape[-1]) % 4",
        "{a} - torch.arange({i}, {i} + {a}.shape[-1]) % 2",
    ),
    *(
        "torch.arange({s}, 0, -2) % 5",
        "torch.arange(0, {s}, 0.5) % 2",
        "torch.full_like({a}, {s} % 5)",
    ),
    *("{a}.slice_scatter({a}.narrow({d}, 2, {s} - 2), {d}, 1, -1)", "{a}.slice_scatter({b}, {d})"),
    *(
        "{a}.select_scatter({a}.select({d}, -1), {d}, {i})",
        "{a}.narrow({d}, {s} // 2, {s} // 2) * 1",
    ),
    *(
        "F.pad({a}, ({s} % 3, {t} % 2), value={n})",
        "{a}.roll({s} // 2, {e})",
        "{a}.clamp(max={s} % 3)",
    ),
    *(
        "{a}.diagonal({s} % 2, {d}, {e}) * 1",
        "{a}.new_full(({s} % 4 + 1, {t}), {n})",
        "{a} > {s} / 8",
    ),
    *("{a}.detach().topk({s} // 3 + 1, {d}).values", "{a}.repeat_interleave({t} % 2 + 1, {d})"),
    *(
        "torch.eye({s} % 7 + 2, {t} % 9 + 2)",
        "{a} * 2 if {s} % 2 else {a} + 1",
        "{a} * min({s}, 3)",
    ),
]
#: Their results are compared, but nothing reads them, so rounding never decides a branch.
ROUNDING = [
    *("{a}.exp()", "{a}.tanh()", "{a}.sigmoid()", "F.gelu({a}.nan_to_num(0, 1, 2))", "{a} * 1.3"),
    *("{a} - 0.7", "{a} / 3", "{a} / ({b}.detach() + 0.0)", "({a}.abs() + 1).sqrt()", "{a}.sin()"),
    *(
        "({a}.detach().abs() * 60).exp().log()",
        "({a}.detach() + 2.0**23) - 2.0**23",
        "{a}.softmax({d})",
    ),
    *(
        "({a}.detach() * 1e38) * 1e-30",
        "{a}.float().log_softmax({d})",
        "{a}.float().logsumexp({d})",
    ),
    *("{a}.mean({d})", "{a}.var({d})", "{a}.norm(dim={d})", "{a}.detach().cumprod({d})"),
    *(
        "{a} * {s} ** -0.5",
        "{a} / math.sqrt({s})",
        "{a}.sum({d}) / {s}",
        "torch.linspace(0, {t}, {s})",
    ),
]
WRITES = [
    *(
        "{a}.add_(1)",
        "{a}.mul_(2)",
        "{a}.neg_()",
        "{a}.select({d}, {i}).zero_()",
        "{a}.clamp_(-1, 2)",
    ),
    *("{a}[..., ::2].mul_(2)", "{a}.copy_({b} * 1)", "{a}.add_({b} * 1)", "{a}.mT[1:].fill_(3)"),
    *(
        "{a}[..., 1:] = {a}[..., :-1].clone()",
        "{a}[1:] = {a}[:-1].clone()",
        "{a}[:-1] += {a}[1:] * 1",
    ),
    *("{a}.copy_({a}.flip({d}))", "{a}[0] = {a}[0].roll(1)", "{a}.masked_fill_({b} > 0, 1)"),
    *("{a}.index_fill_({d}, {index}, 2)", "{a}.diagonal(0, {d}, {e}).add_(1)"),
    "{a}.index_add_({d}, {index}, {a}.index_select({d}, {index}))",
    "{a}.index_copy_({d}, {index}[:1], {a}.narrow({d}, {i}, 1).flip({e}))",
]


def _linear(random):
    rows = random.choice([1, 1, 2, *around(tiles.AMX_ROWS)])
    inner = random.choice([16, 24, 256])
    outer = random.choice([5, *around(2**16 // inner)])
    if random.random() < 0.5:
        return "F.linear({0}, {1})", [(rows, inner), (outer, inner)]
    return "{0} @ {1}", [(rows, inner), (inner, outer)]


def _convolution(random):
    rank, groups = random.choice([1, 2, 2, 2, 3]), random.choice([1, 1, 2, 6])
    largest = round(49 ** (1 / rank))
    kernel = random.choice([1, 2, 3, largest, largest + 1])
    stride, padding = random.choice([1, 1, 2, kernel]), random.choice([0, 0, 1])
    dilation, inputs = random.choice([1, 1, 2]), random.choice([1, 3])
    outputs, side = groups * random.choice([1, 2, 24]), kernel * dilation + random.choice([0, 3, 6])
    image = (random.choice([1, 2]), groups * inputs, *[side] * rank)
    if random.random() < 0.2:
        line = f"F.conv_transpose{rank}d({{0}}, {{1}}, None, {min(stride, 3)}, 0, 0, {groups})"
        return line, [image, (groups * inputs, 2, *[min(kernel, 4)] * rank)]
    line = f"F.conv{rank}d({{0}}, {{1}}, None, {stride}, {padding}, {dilation}, {groups})"
    return line, [image, (outputs, inputs, *[kernel] * rank)]


def _wide_convolution(random):
    channels = random.choice(around(winograd.MIN_CHANNELS))
    side = random.choice(around(int(winograd.MIN_PIXELS**0.5)))
    return "F.conv2d({0}, {1}, padding=1)", [(1, channels, side, side), (channels, channels, 3, 3)]


def _pool(random):
    kernel = random.choice([2, 3, *around(int(results._MAX_UNROLLED_WINDOW**0.5))])
    image = (2, 3, kernel + random.choice([0, 5, 40]), kernel + random.choice([1, 30]))
    operand = random.choice(["{0}", "F.conv2d({0}, {1})"])  # which leaves it channels-last
    line = (
        f"F.{random.choice(['max', 'avg'])}_pool2d({operand}, {kernel}, {random.choice([1, 2])}, 1)"
    )
    return line, [image, (3, 3, 1, 1)]


def _attention(random):
    queries = random.choice([1, 5, *around(16, attention._BAND_QUERIES)])
    keys = random.choice([queries, 70, *around(1024)])
    causal = random.random() < 0.5
    line = (
        f"F.scaled_dot_product_attention({{0}}, {{1}}, {{2}}, is_causal={causal}, enable_gqa=True)"
    )
    return line, [(1, 4, queries, 4), *[(1, random.choice([2, 4]), keys, 4)] * 2]


def _norm(random):
    width = random.choice([3, *LARGE_SIZES[:21]])
    lines = [
        f"F.layer_norm({{0}}, ({width},))",
        "F.group_norm({0}, 2)",
        "F.batch_norm({0}, None, None, training=True)",
    ]
    return random.choice(lines), [(3, 4, width)]


#: Each gives a line and the shapes of new inputs, on both sides of the CPU target's thresholds.
LAYERS = [_linear, _linear, _convolution, _convolution, _convolution, _pool, _attention, _norm]
RARE_LAYERS = [_wide_convolution]
