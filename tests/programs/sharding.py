"""Sharded inference and training on four CPU devices. Run by test_scaling_out.py."""

import copy

import jax
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import PartitionSpec as P
from torch import nn

import dynamo_xla
from dynamo_xla.runtime import staleness
from tests.helpers import assert_close, on_xla, xla

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((4,), ("devices",))
DATA = {"mesh": MESH, "in_specs": {"x": P("devices")}}
TENSOR = {"mesh": MESH, "param_specs": {"0.*": P("devices"), "2.weight": P(None, "devices")}}
MODEL = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
X, Y = torch.randn(8, 6), torch.randint(3, (8,))


def shard_shapes(tensor):
    ((_, array),) = staleness.copies_of(tensor).values()
    return [shard.data.shape for shard in array.addressable_shards]


@torch.no_grad()
def check_inference():
    model = copy.deepcopy(MODEL)
    by_rows = dynamo_xla.compile(lambda x: model(x).mean(0), **DATA)
    with on_xla(executions=1):
        assert_close(by_rows(X), model(X).mean(0))
    assert "all-reduce" in dynamo_xla.explain(by_rows, X).graphs[0].hlo
    model = copy.deepcopy(MODEL)
    by_columns = xla(model, **TENSOR)
    with on_xla(executions=3):
        assert_close(by_columns(X), model(X))
        assert (
            shard_shapes(model[0].weight) == [(4, 6)] * 4
            and shard_shapes(model[2].weight) == [(3, 4)] * 4
        )
        model[0].weight.mul_(2)
        assert_close(by_columns(X), model(X))
        model[2].weight.data.mul_(2)
        dynamo_xla.refresh(model)
        assert_close(by_columns(X), model(X))


def check_training(options):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    eager, ours = (
        (m := copy.deepcopy(MODEL), torch.optim.AdamW(m.parameters(), 0.01)) for _ in range(2)
    )
    compiled = dynamo_xla.compile(step, full_graph=True, **options)
    for index in range(4):
        dynamo_xla.metrics.reset()
        with on_xla(executions=1):
            compiled(*ours, X + index, Y), step(*eager, X + index, Y)
        assert_close(*([r[0].state_dict(), r[1].state_dict()["state"]] for r in (ours, eager)))
    # Weights, two moments and gradients come back; only the batch and the rates go out.
    weights = sum(p.nbytes for p in MODEL.parameters())
    assert dynamo_xla.metrics.snapshot().bytes_copied < 5 * weights
    if options is TENSOR:
        assert shard_shapes(ours[1].state[ours[0][0].weight]["exp_avg"]) == [(4, 6)] * 4
    with pytest.raises(IndexError):
        compiled(*ours, X, Y + 5)
    compiled(*ours, X, Y), step(*eager, X, Y)
    assert_close(ours[0].state_dict(), eager[0].state_dict())
    assert ("all-reduce" in dynamo_xla.explain(compiled, *ours, X, Y).graphs[0].hlo) == (
        "mesh" in options
    )


def check_state_that_stays(options):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def steps(count):
        for _ in range(count):
            dynamo_xla.metrics.reset()
            with on_xla(executions=1):
                assert_close(compiled(*ours, x, y), expected.pop(0))

    def checkpoint(model, optimizer):
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.compiler.reset()
    x, y = X.repeat(4, 1), Y.repeat(4)
    eager, ours = (
        (m := copy.deepcopy(MODEL), torch.optim.AdamW(m.parameters(), 0.01)) for _ in range(2)
    )
    compiled = dynamo_xla.compile(step, full_graph=True, resident=True, **options)
    fetchers = [
        lambda: ours[0].state_dict(),
        lambda: ours[0][2].state_dict(),
        lambda: ours[1].state_dict(),
        lambda: ours[0](X),
        lambda: torch.compile(lambda x: ours[0](x), backend="xla")(X),
        dynamo_xla.sync,
    ]
    for fetch in fetchers:
        before = ours[0][0].weight.detach().clone()
        expected = [step(*eager, x, y) for _ in range(3)]
        steps(3)
        assert dynamo_xla.metrics.snapshot().bytes_copied == x.nbytes + y.nbytes + 4
        assert torch.equal(ours[0][0].weight, before) and not ours[0][0].weight.grad.any()
        fetch()
        assert_close(*([(p, p.grad) for p in r[0].parameters()] for r in (ours, eager)))
        assert_close(checkpoint(*ours), checkpoint(*eager))
    saved, expected = copy.deepcopy(checkpoint(*eager)), [step(*eager, x, y) for _ in range(2)]
    steps(1)
    with pytest.raises(IndexError):
        compiled(*ours, x, y + 5)
    steps(1)
    with torch.no_grad():
        ours[0][0].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"sync\(\) before"):
        compiled(*ours, x, y)
    assert_close(checkpoint(*ours), checkpoint(*eager))
    expected = [step(*eager, x, y)]
    steps(1)
    for run in (ours, eager):
        run[0].load_state_dict(saved[0])
    expected = [step(*eager, x, y)]
    steps(1)
    assert_close(checkpoint(*ours), checkpoint(*eager))


@torch.no_grad()
def check_mistakes():
    for specs, message in [
        ({"*.wieght": P("devices")}, r"matches nothing.*0\.weight"),
        ({"2.weight": P("devices")}, "has size 3, which the 4 devices"),
        ({"2.weight": P("rows")}, "the mesh has"),
    ]:
        with pytest.raises(ValueError, match=message):
            dynamo_xla.compile(MODEL, mesh=MESH, param_specs=specs)(X)


check_inference()
for each in (DATA, TENSOR, {"device": "cpu:2"}):
    check_training(each)
    check_state_that_stays(each)
check_mistakes()
