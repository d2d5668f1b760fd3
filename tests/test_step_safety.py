"""A whole step loses no update and no weight, and runs whatever eager runs."""

import copy

import pytest
import torch
from torch import nn

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.compat import pjrt
from tests.helpers import assert_close, on_xla, run_python, xla

X = torch.linspace(-1, 2, 24).view(6, 4).cos()


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def trained(wrap, loss_of, prepare=lambda *pair: pair):
    model = small()
    model, optimizer = prepare(model, torch.optim.AdamW(model.parameters(), 0.05))

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [step(X) for _ in range(3)], model.state_dict()


def plain(model, x):
    return model(x).square().mean()


def test_accelerates_optimizer_is_captured_whole():
    from accelerate import Accelerator

    prepare = Accelerator(cpu=True).prepare
    with on_xla(executions=3):
        actual = trained(dynamo_xla.compile(full_graph=True), plain, prepare)
    assert_close(actual, trained(lambda step: step, plain, prepare))


def test_a_gradient_penalty_is_one_execution():
    def penalised(model, x):
        x = x.detach() + torch.zeros_like(model[0].weight[0]) * model[0].weight[0]
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    with on_xla(executions=3):
        actual = trained(dynamo_xla.compile(full_graph=True), penalised)
    assert_close(actual, trained(lambda step: step, penalised))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_step_that_cannot_be_traced_whole_is_split():
    def curvature(model, x):
        return torch.func.vmap(torch.func.hessian(lambda row: model(row).sum()))(x).square().sum()

    assert_close(trained(dynamo_xla.compile, curvature), trained(lambda step: step, curvature))
    assert metrics.snapshot().executions > 3 or metrics.snapshot().fallbacks


def test_the_graph_can_be_retained_after_a_plain_backward():
    model, x = small(), X.clone().requires_grad_()
    compiled = xla(model)
    with on_xla(executions=5):
        compiled(x).sum().backward()
        loss = compiled(x).sum()
        found = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
    assert_close(found, [torch.autograd.grad(model(x).sum(), x)] * 2)


def test_weights_that_come_to_share_memory_keep_every_update():
    def run(wrap):
        model = small()
        average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            plain(model, X).backward()
            optimizer.step()
            with torch.no_grad():
                average[0].weight.mul_(0.9)

        for turn in range(4):
            if turn == 2:
                average[0].weight.data = model[0].weight.data
            step()
        return model.state_dict(), average.state_dict()

    assert_close(run(dynamo_xla.compile), run(lambda step: step))
    counts = metrics.snapshot()
    assert (counts.executions, counts.fallbacks) == (3, {"inputs that share memory": 1})


def test_what_another_process_writes_during_a_step_is_kept(monkeypatch):
    weight = nn.Parameter(torch.zeros(16)).share_memory_()
    optimizer, run, others_view = torch.optim.SGD([weight], 1.0), pjrt.Runner.run, weight.data

    def run_while_another_writes(runner, arrays):
        results = run(runner, arrays)
        results[0].block_until_ready()
        others_view.add_(100)
        return results

    @dynamo_xla.compile
    def step():
        optimizer.zero_grad()
        weight.sum().neg().backward()
        optimizer.step()

    monkeypatch.setattr(pjrt.Runner, "run", run_while_another_writes)
    with on_xla(executions=3):
        for _ in range(3):
            step()
    assert weight.tolist() == [303] * 16


@pytest.mark.slow
def test_a_batch_too_large_for_memory_raises_and_changes_nothing():
    run_python("""
        import copy, resource, pytest, torch, dynamo_xla
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())

        @dynamo_xla.compile(full_graph=True)
        def step(x):
            optimizer.zero_grad()
            (model(x) @ x.T).logsumexp(1).mean().backward()
            optimizer.step()

        def state():
            return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

        for _ in range(3):
            step(torch.randn(8, 4))
        before = state()
        resource.setrlimit(resource.RLIMIT_AS, (1 << 36, 1 << 36))
        with pytest.raises(torch.OutOfMemoryError, match="Nothing has been updated"):
            step(torch.randn(400_000, 4))
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
        step(torch.randn(8, 4))
        assert model.weight.isfinite().all() and not model.weight.equal(before[0]["weight"])
    """)


@pytest.mark.slow
def test_a_step_over_fsdp2_gives_eagers_losses():
    run_python("""
        import torch, torch.distributed as dist, dynamo_xla
        from torch.distributed.fsdp import fully_shard
        from tests.test_step_safety import plain, trained

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def sharded(model, _):
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
            return model, torch.optim.AdamW(model.parameters(), 0.05)

        ours, eager = (trained(w, plain, sharded)[0] for w in (dynamo_xla.compile, lambda f: f))
        torch.testing.assert_close(ours, eager)
        assert dynamo_xla.metrics.snapshot().executions
    """)
