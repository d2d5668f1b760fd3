"""Four common causes of a split or recompiled function, each before and after its fix."""

import torch
from torch import Tensor

import dynamo_xla


def logging_before(x: Tensor) -> Tensor:
    loss = x.square().mean()
    print("loss", loss.item())
    return loss


def logging_after(x: Tensor) -> Tensor:
    return x.square().mean()  # the caller prints it


def branching_before(x: Tensor) -> Tensor:
    if x.norm() > 1:
        return x / x.norm()
    return x


def branching_after(x: Tensor) -> Tensor:
    return torch.where(x.norm() > 1, x / x.norm(), x)


def masking_before(x: Tensor) -> Tensor:
    return x[x > 0].mean()


def masking_after(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0).sum() / (x > 0).sum()


x = torch.linspace(-1, 2, 12)
for before, after in [
    (logging_before, logging_after),
    (branching_before, branching_after),
    (masking_before, masking_after),
]:
    try:
        dynamo_xla.compile(before, full_graph=True)(x)
    except dynamo_xla.GraphBreakError as error:
        print(error, end="\n\n")
    else:
        raise AssertionError(f"{before.__name__} was meant to be refused")
    torch.testing.assert_close(dynamo_xla.compile(after, full_graph=True)(x), before(x))


def score(x: Tensor) -> Tensor:
    return x.tanh() * 2


shapes_before = torch.compile(score, backend="xla", dynamic=False)
shapes_after = torch.compile(score, backend="xla", dynamic=True)
for label, function, expected in ("before", shapes_before, 4), ("after", shapes_after, 1):
    torch.compiler.reset()
    dynamo_xla.metrics.reset()
    for rows in range(9, 13):
        function(x[:rows])
    counts = dynamo_xla.metrics.snapshot()
    print(f"Four shapes {label}: {counts.compiles + counts.disk_hits} executables")
    assert counts.compiles + counts.disk_hits == expected
