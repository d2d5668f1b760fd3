"""`dynamo_xla.compile` on a whole training step."""

import copy
import gc
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import dynamo_xla
from dynamo_xla import GraphBreakError, XlaWarning, metrics
from dynamo_xla.models.builtin import Block
from tests.helpers import assert_close, on_xla


def setup(make_optimizer=lambda ps: optim.SGD(ps, 0.1, momentum=0.9)):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    )
    return model, make_optimizer(model.parameters())


def batch(index, rows=6):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator)


def state(model, optimizer):
    tensors = [
        t for s in optimizer.state.values() for t in s.values() if isinstance(t, torch.Tensor)
    ]
    return [model.state_dict(), [p.grad for p in model.parameters()], tensors]


def plain(model, optimizer, x, y, index=0):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def zero_grad_last(model, optimizer, x, y, index):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    model.zero_grad()


def zeroing_in_place(model, optimizer, x, y, index):
    optimizer.zero_grad(set_to_none=False)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def micro_batches(model, optimizer, x, y, index):
    optimizer.zero_grad()
    for rows in (slice(3), slice(3, None)):
        (F.cross_entropy(model(x[rows]), y[rows]) / 2).backward()
    optimizer.step()


def accumulating(model, optimizer, x, y, index):
    F.cross_entropy(model(x), y).backward()
    if index % 2 == 1:
        optimizer.step()
        optimizer.zero_grad()


def with_closure(model, optimizer, x, y, index):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    return {"loss": optimizer.step(closure)}


def using_its_index(model, optimizer, x, y, index):
    return plain(model, optimizer, x + index / 10, y)


def setting_its_own_rate(model, optimizer, x, y, index):
    for group in optimizer.param_groups:
        group["lr"] = 0.2 / (index + 1)
    return plain(model, optimizer, x, y)


@pytest.mark.parametrize(
    ("step", "compiles"),
    [
        (plain, 1),
        (zero_grad_last, 1),
        (zeroing_in_place, 2),
        (micro_batches, 1),
        (accumulating, 2),
        (with_closure, 1),
        (using_its_index, 1),
        (setting_its_own_rate, 1),
    ],
)
def test_forms_of_a_step(step, compiles):
    eager, ours, compiled = setup(), setup(), dynamo_xla.compile(step, full_graph=True)
    with on_xla(executions=6, compiles=compiles):
        for index in range(6):
            assert_close(compiled(*ours, *batch(index), index), step(*eager, *batch(index), index))
            assert_close(state(*ours), state(*eager))
    assert "step" not in vars(ours[1]) and "zero_grad" not in vars(ours[1])


class Trainer:
    def __init__(self, model, optimizer):
        self.parts = types.SimpleNamespace(model=model, optimizers={"main": optimizer})

    def update(self, x, y):
        return plain(self.parts.model, self.parts.optimizers["main"], x, y)

    @dynamo_xla.compile(full_graph=True)
    def step(self, x, y):
        return self.update(x, y)


def global_step(x, y):
    return plain(*GLOBAL_RUN, x, y)


GLOBAL_RUN = None


@pytest.mark.parametrize("where", ["global", "closure", "attribute"])
def test_the_optimizer_is_found(where, monkeypatch):
    eager, ours = setup(), setup()
    monkeypatch.setitem(globals(), "GLOBAL_RUN", ours)
    function = global_step if where == "global" else lambda x, y: plain(*ours, x, y)
    step = (
        Trainer(*ours).step
        if where == "attribute"
        else dynamo_xla.compile(function, full_graph=True)
    )
    with on_xla(executions=1):
        step(*batch(0)), plain(*eager, *batch(0))
    assert_close(state(*ours), state(*eager))


def test_two_optimizers_a_short_batch_and_a_change_of_mode():
    def make():
        model, _ = setup()
        return model, optim.Adam(model[:2].parameters()), optim.SGD(model[3].parameters(), 0.1)

    def step(model, first, second, x, y):
        first.zero_grad(), second.zero_grad()
        F.cross_entropy(model(x), y).backward()
        first.step(), second.step()

    eager, ours, compiled = make(), make(), dynamo_xla.compile(step, full_graph=True)
    with on_xla(executions=6):
        for index, (rows, training) in enumerate([(6, 1), (6, 1), (3, 1), (6, 0), (6, 1), (6, 0)]):
            eager[0].train(bool(training)), ours[0].train(bool(training))
            compiled(*ours, *batch(index, rows)), step(*eager, *batch(index, rows))
    assert metrics.snapshot().compiles <= 4
    assert_close(state(*ours[:2]), state(*eager[:2]))


def test_bfloat16_autocast():
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    eager, ours = setup(), setup()
    with on_xla(executions=1):
        dynamo_xla.compile(step, full_graph=True)(*ours, *batch(0)), step(*eager, *batch(0))
    assert_close(state(*ours), state(*eager), rtol=2**-6, atol=2**-8)  # two bfloat16 roundings


@pytest.mark.slow
def test_checkpointing_recomputes_and_saves_memory():
    blocks, x = nn.ModuleList(Block(32, 2) for _ in range(6)), torch.randn(8, 128, 32)

    def step(x, recompute):
        blocks.zero_grad()
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        x.square().mean().backward()

    kept, recomputed = (dynamo_xla.explain(step, x, flag).graphs for flag in (False, True))
    assert len(recomputed) == 1 and recomputed[0].flops > 1.15 * kept[0].flops
    assert recomputed[0].scratch_bytes < 0.6 * kept[0].scratch_bytes
    with on_xla(executions=1):
        dynamo_xla.compile(step, full_graph=True)(x, True)
    actual = [p.grad for p in blocks.parameters()]
    step(x, False)
    assert_close(actual, [p.grad for p in blocks.parameters()])


def test_recomputed_dropout_draws_the_same_mask():
    weight = torch.zeros(512, requires_grad=True)

    @dynamo_xla.compile(full_graph=True)
    def step(x):
        y = checkpoint(
            lambda x: F.dropout((x + weight).exp(), 0.5).square(), x, use_reentrant=False
        )
        y.sum().backward()
        return y

    with on_xla(executions=1):
        y = step(torch.rand(512))
    assert_close(weight.grad, 2 * y)
    assert 0 < y.eq(0).sum() < 512


def test_state_is_updated_in_place():
    run, step = setup(optim.AdamW), dynamo_xla.compile(plain, full_graph=True)
    step(*run, *batch(0)), step(*run, *batch(1))
    addresses = [p.data_ptr() for p in run[0].parameters()]
    metrics.reset()
    step(*run, *batch(2))
    assert metrics.snapshot().bytes_copied == 0
    assert addresses == [p.data_ptr() for p in run[0].parameters()]


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_data_error_leaves_everything_as_before(steps_before):
    run, step = setup(optim.AdamW), dynamo_xla.compile(plain, full_graph=True)
    for index in range(steps_before):
        step(*run, *batch(index))
    before = copy.deepcopy(state(*run))
    with pytest.raises(IndexError, match="Target 7"):
        step(*run, batch(0)[0], torch.full((6,), 7))
    assert_close(state(*run), before, rtol=0, atol=0)
    assert "step" not in vars(run[1])
    assert step(*run, *batch(0)).isfinite()


def test_steps_that_share_an_optimizer_take_turns():
    run = setup(optim.Adam)
    steps = [dynamo_xla.compile(plain, full_graph=True) for _ in range(2)]
    threads = [
        threading.Thread(target=lambda s=s: [s(*run, *batch(i)) for i in range(10)]) for s in steps
    ]
    with on_xla(executions=20):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert {int(each["step"]) for each in run[1].state.values()} == {20}


def halve_grad(parameter):
    parameter.grad.mul_(0.5)


OBSTACLES = {
    "gradient hook": lambda model, optimizer: model[0].weight.register_hook(lambda grad: grad * 3),
    "has a gradient hook": lambda model, optimizer: model[
        3
    ].bias.register_post_accumulate_grad_hook(halve_grad),
    "step hooks": lambda model, optimizer: optimizer.register_step_post_hook(
        lambda *_: model[3].bias.data.mul_(0.5)
    ),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
@pytest.mark.slow
def test_a_hook_added_later_is_never_ignored(obstacle):
    eager, ours = setup(), setup()
    lenient, strict = dynamo_xla.compile(plain), dynamo_xla.compile(plain, full_graph=True)
    lenient(*ours, *batch(0)), plain(*eager, *batch(0))
    handle, _ = OBSTACLES[obstacle](*ours), OBSTACLES[obstacle](*eager)
    with pytest.raises(GraphBreakError, match=obstacle):
        strict(*ours, *batch(1))
    with pytest.warns(XlaWarning, match=f"several graphs.*{obstacle}"):
        lenient(*ours, *batch(1)), plain(*eager, *batch(1))
    assert_close(state(*ours), state(*eager))
    handle.remove()
    with on_xla(executions=1):
        lenient(*ours, *batch(2))


def test_lbfgs_runs_in_pieces():
    eager, ours = (setup(lambda ps: optim.LBFGS(ps, 0.1, max_iter=2)) for _ in range(2))
    with pytest.raises(GraphBreakError, match="LBFGS"):
        dynamo_xla.compile(with_closure, full_graph=True)(*ours, *batch(0), 0)
    with pytest.warns(XlaWarning, match="LBFGS"):
        dynamo_xla.compile(with_closure)(*ours, *batch(0), 0), with_closure(*eager, *batch(0), 0)
    assert metrics.snapshot().executions > 1
    assert_close(ours[0].state_dict(), eager[0].state_dict())


def test_a_split_step_still_takes_new_rates_without_compiling(capsys):
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        print(loss)
        loss.backward()
        optimizer.step()

    eager, ours, compiled = setup(), setup(), dynamo_xla.compile(step)
    with pytest.warns(XlaWarning, match=r"print\(loss\)"):
        compiled(*ours, *batch(0)), step(*eager, *batch(0))
    with on_xla(executions=9, compiles=0):
        for index in range(1, 4):
            ours[1].param_groups[0]["lr"] = eager[1].param_groups[0]["lr"] = 0.1 / index
            compiled(*ours, *batch(index)), step(*eager, *batch(index))
    assert_close(state(*ours), state(*eager))


@pytest.mark.slow
def test_a_growing_list_is_named_as_the_cause_of_recompiling():
    run, losses = setup(), []

    @dynamo_xla.compile
    def step(x, y):
        losses.append(plain(*run, x, y).detach())

    with pytest.warns(XlaWarning, match=r"losses\.append"):
        for index in range(4):
            step(*batch(index))
    assert len(losses) == 4


def test_a_counter_compiles_nothing_new():
    run, seen = setup(), nn.Module()
    seen.steps = 0

    @dynamo_xla.compile(full_graph=True)
    def step(x, y):
        seen.steps += 1
        return plain(*run, x, y)

    for index in range(12):
        step(*batch(index))
    assert seen.steps == 12 and metrics.snapshot().compiles <= 2


def test_parameters_that_dynamo_has_pinned_still_get_gradients():
    eager, ours = setup(), setup()
    for parameter in ours[0].parameters():  # as torch.compile(optimizer.step) leaves them
        torch._dynamo.mark_static_address(parameter, guard=True)
    with on_xla(executions=1):
        dynamo_xla.compile(plain, full_graph=True)(*ours, *batch(0)), plain(*eager, *batch(0))
    assert_close(state(*ours), state(*eager))


def test_none_stays_none_after_a_traced_backward():
    dynamo_xla.compile(plain, full_graph=True)(*setup(), *batch(0))
    assert torch.compile(lambda x: (x + 1, None), backend="eager")(torch.ones(1))[1] is None


def test_the_arrays_of_a_step_do_not_bring_on_garbage_collections():
    weights = [torch.ones(2, requires_grad=True) for _ in range(30)]
    optimizer = torch.optim.Adam(weights)

    @dynamo_xla.compile(full_graph=True)
    def step():
        optimizer.zero_grad()
        sum(weights).sum().backward()
        optimizer.step()

    step(), step()
    thresholds, before = gc.get_threshold(), gc.get_stats()[0]["collections"]
    gc.set_threshold(100, 1000)  # a step has 120 new arrays alive at once
    try:
        for _ in range(10):
            step()
        assert gc.get_threshold()[0] == 100
    finally:
        gc.set_threshold(*thresholds)
    assert gc.get_stats()[0]["collections"] - before < 5
