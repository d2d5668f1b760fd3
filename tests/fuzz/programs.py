"""A program, and growing one from a seed. Each line is tried in eager as it is added."""

import dataclasses
import math
import random as randomness

import torch
import torch.nn.functional as F

from tests.fuzz import vocabulary

INFERENCE, GRADIENTS, STEP = "inference", "gradients", "whole step"
OPTIMIZERS = [
    "SGD(weights, 0.25)",
    "SGD(weights, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True)",
    "AdamW(weights, 0.1, eps=1.0)",  # a small eps would magnify a gradient that is only rounding
    "RMSprop(weights, 0.1, eps=1.0, centered=True)",
]
_MAX_ELEMENTS = 400_000
#: Some ops square their operand's size. Comparing such a result would exhaust the memory.
_MOST_IN_A_RESULT = 50 * _MAX_ELEMENTS
_MODULES = {"torch": torch, "F": F, "math": math}


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: str
    seed: int
    layout: str = "dense"
    has_edge_values: bool = False
    #: For places along a dimension: its size.
    below: int = 0

    def make(self, device="cpu"):
        generator, dtype = torch.Generator().manual_seed(self.seed), getattr(torch, self.dtype)
        if self.below:
            return torch.randint(self.below, self.shape, generator=generator).to(device)
        x = torch.randint(-4, 5, (2, *self.shape), generator=generator)
        x = torch.complex(*x.float()) if dtype.is_complex else x[0]
        x = (x / 2 if dtype.is_floating_point else x).to(dtype, copy=True)
        for value in _edge_values(dtype) if self.has_edge_values and x.numel() else ():
            if torch.rand((), generator=generator) < 0.6:
                x.view(-1)[torch.randint(x.numel(), (), generator=generator)] = value
        x = x.to(device)
        if self.layout == "reversed":
            order = tuple(reversed(range(x.dim())))
            return x.permute(order).contiguous().permute(order)
        return torch.stack([x, x], -1)[..., 1] if self.layout == "stepped" else x


def _edge_values(dtype):
    if dtype.is_floating_point:
        return [math.nan, math.inf, -math.inf, -0.0]
    is_integer = not dtype.is_complex and dtype != torch.bool
    return [torch.iinfo(dtype).min, torch.iinfo(dtype).max] if is_integer else []


@dataclasses.dataclass(frozen=True)
class Program:
    mode: str
    inputs: tuple[Input, ...]
    lines: tuple[str, ...]
    results: tuple[str, ...]
    optimizer: str = OPTIMIZERS[0]

    def make_inputs(self, device):
        return [each.make(device) for each in self.inputs]

    def source(self):
        names = [each.name for each in self.inputs]
        # A leaf that needs a gradient cannot be written to.
        copies = [f"{name} = {name}.clone()" for name in names if self.mode != INFERENCE]
        body = [*copies, *self.lines, f"return [{', '.join(self.results)}]"]
        return f"def program({', '.join(names)}):\n    " + "\n    ".join(body)

    def function(self):
        namespace = dict(_MODULES)
        exec(self.source(), namespace)
        return namespace["program"]

    def __str__(self):
        optimizer = [self.optimizer] * (self.mode == STEP)
        return "\n".join([self.mode, *optimizer, *map(repr, self.inputs), self.source()])


def grow(seed):
    random = randomness.Random(seed)
    mode = random.choices([INFERENCE, GRADIENTS, STEP], [7, 2, 1])[0]
    return _Grower(random, mode).program()


class _Grower:
    def __init__(self, random, mode):
        self.random, self.mode = random, mode
        self.inputs, self.lines, self.results = [], [], []
        self.values = dict(_MODULES)
        #: The variables whose values are exact, which later lines may use.
        self.usable = []
        self.has_edge_values = mode == INFERENCE and random.random() < 0.5

    def program(self):
        random, shape, dtype = self.random, self._shape(), self._dtype()
        for index in range(2):
            each = [n if not index or random.random() < 0.8 else 1 for n in shape]
            kind = dtype if not index or random.random() < 0.7 else self._dtype()
            self.usable.append(self._input(each[index and random.choice([0, 0, 1]) :], kind))
        if random.random() < 0.2:
            self._add_layer()
        wanted = len(self.lines) + random.randint(2, 9)
        for _ in range(80):
            if len(self.lines) < wanted and self.usable:
                self._add_line()
        made = self.results or ["x0"]
        # An intermediate that is not returned can be fused or simplified away.
        results = [name for name in made[:-1] if random.random() < 0.5] + made[-1:]
        optimizer = random.choice(OPTIMIZERS)
        return Program(self.mode, tuple(self.inputs), tuple(self.lines), tuple(results), optimizer)

    def _dtype(self):
        return self.random.choice(vocabulary.DTYPES if self.mode == INFERENCE else _SMOOTH)

    def _shape(self):
        random = self.random
        rank = random.choices(range(9), [1, 3, 8, 6, 4, 2, 1, 2, 2])[0]
        shape = [random.choice([1, 2, 2, 3, 3, 4, 8][: 7 if rank < 8 else 6]) for _ in range(rank)]
        if shape and random.random() < 0.6:
            at = random.randrange(rank)
            others = math.prod(shape) // shape[at]
            fitting = [n for n in vocabulary.LARGE_SIZES if n * others <= _MAX_ELEMENTS // 2]
            shape[at] = random.choice(fitting or [shape[at]])
        return shape

    def _input(self, shape, dtype, *, edges=True, below=0):
        layout = self.random.choice(["dense"] * 4 + ["reversed", "stepped"])
        seed, name = self.random.getrandbits(30), f"x{len(self.inputs)}"
        edges = edges and self.has_edge_values
        self.inputs.append(Input(name, tuple(shape), dtype, seed, layout, edges, below))
        self.values[name] = self._as_the_program_sees(self.inputs[-1].make())
        return name

    def _as_the_program_sees(self, x):
        if self.mode == INFERENCE:
            return x
        return x.requires_grad_(x.is_floating_point()).clone()

    def _add_layer(self):
        is_rare = self.random.random() < 0.03
        line, shapes = self.random.choice(vocabulary.RARE_LAYERS if is_rare else vocabulary.LAYERS)(
            self.random
        )
        dtype = self.random.choice(["float32"] * 5 + ["float64"])
        # Eager's own kernels for these differ from each other in how far an infinity spreads.
        edges = "linear" in line or " @ " in line or line.startswith("F.max_pool2d({0}")
        names = [self._input(shape, dtype, edges=edges) for shape in shapes]
        self._try(line.format(*names), is_exact="conv" in line and "avg" not in line)

    def _add_line(self):
        random = self.random
        kinds = [vocabulary.VIEWS, vocabulary.EXACT, vocabulary.ROUNDING, vocabulary.WRITES]
        kind = random.choices(kinds, [3, 8, 2, 3])[0]
        template = random.choice(kind)
        a = random.choice(self.usable + self.usable[-2:] * 2)  # chains, more than fans
        x, b = self.values[a], random.choice(self.usable)
        d, e = (random.randrange(max(x.dim(), 1)) for _ in range(2))
        size = x.shape[d] if x.dim() else 1
        if not size or _is_too_large(template, x, self.values[b]):
            return
        if _depends_on_order(template, x, self.values[b]):
            return
        inputs = len(self.inputs)
        index = self._input([3], "int64", below=size) if "{index}" in template else None
        number, dtype = random.choice([0, 1, 2, -3, 0.5, 0.0]), random.choice(vocabulary.DTYPES)
        fields = {"d": d, "e": e, "i": random.randrange(size), "n": number, "dtype": dtype}
        fields |= {"s": f"{a}.shape[{d}]", "t": f"{a}.shape[{e}]"}
        for name in "in":
            if x.dim() and type(fields[name]) is int and random.random() < 0.4:
                fields[name] = f"({fields['s']} - {size - fields[name]})"
        line = template.format(a=a, b=b, index=index, **fields)
        if not self._try(line, kind is not vocabulary.ROUNDING, kind is vocabulary.WRITES):
            del self.inputs[inputs:]

    def _try(self, line, is_exact, is_write=False):
        name = f"t{len(self.lines)}"
        line = line if is_write else f"{name} = {line}"
        try:
            exec(line, self.values)
        except (
            RuntimeError,
            IndexError,
            TypeError,
            ValueError,
            ZeroDivisionError,
        ):  # eager refuses it
            return False
        if not is_write and self.values[name].numel() > _MOST_IN_A_RESULT:
            del self.values[name]
            return False
        self.lines.append(line)
        if not is_write:
            self.results.append(name)
            self.usable += [name] * is_exact
        self.usable = [each for each in self.usable if _is_tame(self.values[each])]
        return True


_SMOOTH = ["float32"] * 4 + ["float64"]


def _is_too_large(template, a, b):
    if "@" in template:
        sides = [*a.shape[-2:], *b.shape[-2:], 1]
        return max(a.numel(), b.numel()) * sorted(sides)[-2:][0] > 4 * _MAX_ELEMENTS
    sizes = zip(*([*reversed(x.shape), *[1] * 12][:12] for x in (a, b)), strict=True)
    return (math.prod(map(max, sizes)) if "{b}" in template else a.numel()) > _MAX_ELEMENTS


def _depends_on_order(template, a, b):
    """Extreme integers wrap exactly, but once they are floats they swallow a sum's other terms."""
    if "{b}" not in template or ".sum(" not in template:
        return False
    inexact, integers = ([x for x in (a, b) if _is_inexact(x) == kind] for kind in (True, False))
    return bool(inexact) and any(not _is_tame(x.double()) for x in integers)


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def _is_tame(x):
    """Whether sums and products of such values are the same in any order."""
    if not _is_inexact(x):
        return True
    parts = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
    finite = parts.double().nan_to_num(*[0 if x.is_floating_point() else 1e9] * 3)
    return bool((finite.abs() <= 32).all() and (finite * 4 == (finite * 4).round()).all())
