"""The proof that lets a server put several requests into one batch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dynamo_xla.model import Model
from dynamo_xla.serving.batch import batchability, specs

TABLE = torch.arange(32.0).view(8, 4)
APART = {
    "product": lambda x: (x @ TABLE[:4]).softmax(-1).cumsum(1),
    "linear": lambda x: F.linear(x, TABLE, TABLE[:, 0].clone()).relu_(),
    "written through a view": lambda x: ((y := x.clone())[:, 0].zero_(), y)[1],
    "merged": lambda x: x.reshape(-1, 2).sum(1).view(-1, 8),
    "batch in the middle": lambda x: x.transpose(0, 1).reshape(-1, 4).exp().view(4, -1, 4).mean(0),
    "own row": lambda x: x[torch.arange(x.shape[0]), x.sum(2).argmax(1)],
    "class token": lambda x: torch.cat([TABLE[None, :1].repeat(x.shape[0], 1, 1), x], 1),
    "convolution": lambda x: F.conv2d(x[:, None], TABLE[None, None, :2]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3),
    "norms": lambda x: F.group_norm(F.layer_norm(x, [4]), 2) + F.instance_norm(x),
    "decomposed": lambda x: F.glu(F.hardswish(x)).logsumexp(1),
    "in place": lambda x: x.new_zeros(x.shape).add_(x).index_fill_(1, torch.tensor([0]), 3),
}
MIXED = {
    "maximum": lambda x: x / x.abs().max(),
    "threshold": lambda x: torch.where(x.max() > 1, x / 255, x),
    "branch on data": lambda x: x / 255 if x.max() > 1 else x,
    "branch on size": lambda x: x / 2 if x.shape[0] > 2 else x,
    "len": lambda x: x / len(x),
    "size as a value": lambda x: x / x.shape[0],
    "filled with the size": lambda x: x + torch.full(x.shape, x.shape[0]),
    "row number": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "table by row": lambda x: x + TABLE[: x.shape[0], None],
    "other row": lambda x: x[torch.arange(x.shape[0]).flip(0)],
    "row by data": lambda x: x[x[:, 0, 0].gt(0).long()],
    "first row": lambda x: x - x[:1],
    "written through a view": lambda x: ((y := x.clone())[0].zero_(), y)[1],
    "scan": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(0),
    "sorted": lambda x: x.sort(0).values,
    "rolled": lambda x: x.roll(1, 0),
    "rolled by the size": lambda x: x.roll(x.shape[0], 1),
    "scrambled": lambda x: x.reshape(16, -1).T,
    "scrambled back": lambda x: x.transpose(0, 1).reshape(x.shape),
    "pairs": lambda x: (x[:, 0] @ x[:, 0].T).sum(1),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "attention over rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[
        0
    ].transpose(0, 1),
}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.latest = x
        return self.function(x)


def doubt(function):
    model = Model("m", Calling(function), {"x": torch.ones(1, 4, 4)})
    found = batchability.why_not_batchable(
        model, specs.of_inputs(model.tensors), [(1, 0), (2, 0), (4, 0), (16, 0)]
    )
    assert not hasattr(model.function, "latest")
    return found


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart(name):
    assert doubt(APART[name]) is None


@pytest.mark.parametrize("name", MIXED)
def test_rows_that_may_mix(name):
    assert doubt(MIXED[name])


def test_mixing_at_one_length_only_is_found():
    class Long(nn.Module):
        def forward(self, x, mask):
            return x - x.mean(0) if x.shape[1] > 20 else x * mask

    model = Model("m", Long(), {"x": torch.ones(1, 4), "mask": torch.ones(1, 4)})
    inputs = specs.of_inputs(model.tensors)
    assert batchability.why_not_batchable(model, inputs, [(2, 8), (2, 16)]) is None
    assert "mean" in batchability.why_not_batchable(model, inputs, [(2, 8), (2, 16), (2, 32)])


STEPS = [
    lambda x, d: x.transpose(d, 2),
    lambda x, d: x.softmax(d) + x,
    lambda x, d: x.cumsum(d),
    lambda x, d: x.flip(d),
    lambda x, d: x - x.mean(d, keepdim=True),
    lambda x, d: x * x.select(d, 0).unsqueeze(d),
    lambda x, d: x.sort(d).values,
    lambda x, d: x.transpose(d, 1).reshape(x.shape),
    lambda x, d: x.flatten(0, 1).sin().view(x.shape),
    lambda x, d: torch.cat([x, x], d).chunk(2, d)[1],
    lambda x, d: x.gather(d, x.argsort(d)),
    lambda x, d: x @ x.mT @ x / 8,
]


@pytest.mark.slow
def test_generated_programs_are_proven_only_if_a_row_alone_gives_the_same():
    proven = 0
    for seed in range(60):
        choose = random.Random(seed)
        steps = [(choose.choice(STEPS), choose.randrange(3)) for _ in range(3)]

        def program(x, steps=steps):
            for step, dim in steps:
                x = step(x, dim)
            return x

        if doubt(program) is None:
            proven += 1
            x = torch.randn(4, 4, 4, dtype=torch.float64)
            torch.testing.assert_close(program(x), torch.cat([program(row[None]) for row in x]))
    assert 10 < proven < 50
