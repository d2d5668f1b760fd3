"""Twenty compiled steps against eager, for every stock optimizer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import dynamo_xla
from dynamo_xla import metrics
from tests.helpers import assert_close, on_xla, xla

OPTIMIZERS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    (optim.SGD, {"momentum": 0.8, "dampening": 0.3, "foreach": True, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.01}),
    (optim.Adam, {"foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.Adamax, {"weight_decay": 0.01}),
    (optim.NAdam, {"weight_decay": 0.01, "decoupled_weight_decay": True}),
    (optim.RAdam, {"weight_decay": 0.01}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
    (optim.Adadelta, {"weight_decay": 0.01}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (optim.ASGD, {"t0": 5, "weight_decay": 0.01}),
    (optim.Rprop, {}),
    (optim.Adafactor, {"weight_decay": 0.01}),
]


def label(value):
    return value.__name__ if isinstance(value, type) else "-".join(value)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
        self.unused = nn.Linear(2, 2)
        self.body[0].bias.requires_grad_(False)

    def forward(self, x):
        return self.body(x)


class Run:
    def __init__(self, kind, settings, model=None):
        torch.manual_seed(1)
        self.model = model or Net()
        first, *rest = self.model.parameters()
        self.optimizer = kind(
            [{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.01, **settings
        )
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss

    def everything(self):
        state = self.optimizer.state_dict()["state"]
        by_key = {
            f"{i}.{key}": value for i in sorted(state) for key, value in sorted(state[i].items())
        }
        grads = [p.grad for p in self.model.parameters()]
        return list(by_key), [list(self.model.parameters()), grads, by_key]


def batches(count):
    generator = torch.Generator().manual_seed(2)
    return [
        (torch.randn(6, 5, generator=generator), torch.randint(3, (6,), generator=generator))
        for _ in range(count)
    ]


def assert_same(ours, eager):
    assert ours.everything()[0] == eager.everything()[0]
    assert_close(ours.everything()[1], eager.everything()[1])


@pytest.mark.parametrize(("kind", "settings"), OPTIMIZERS, ids=label)
def test_twenty_steps_equal_eager_with_one_compile(kind, settings):
    eager, ours = Run(kind, settings), Run(kind, settings)
    step = dynamo_xla.compile(ours.step, full_graph=True)
    for x, y in batches(20):
        with on_xla(executions=1):
            loss = step(x, y)
        assert_close(loss, eager.step(x, y).detach())
        assert_same(ours, eager)
        eager.scheduler.step()
        ours.scheduler.step()
    assert metrics.snapshot().compiles == 1


def test_capturable_runs_on_cpu_although_eager_refuses_it():
    eager, ours = Run(optim.Adam, {}), Run(optim.Adam, {"capturable": True})
    step = dynamo_xla.compile(ours.step, full_graph=True)
    with on_xla(executions=3):
        for x, y in batches(3):
            step(x, y), eager.step(x, y)
    assert_same(ours, eager)


def test_one_cycle_and_hand_set_values_compile_nothing():
    eager, ours = Run(optim.AdamW, {}), Run(optim.AdamW, {})
    schedules = [
        optim.lr_scheduler.OneCycleLR(r.optimizer, 0.1, total_steps=9) for r in (eager, ours)
    ]
    step = dynamo_xla.compile(ours.step, full_graph=True)
    with on_xla(executions=8, compiles=1):
        for index, (x, y) in enumerate(batches(8)):
            step(x, y), eager.step(x, y)
            for schedule in schedules:
                schedule.step()
                schedule.optimizer.param_groups[1].update(weight_decay=index % 2 * 0.1, lr=0.003)
    assert_same(ours, eager)


def test_state_dict_resumes_in_both_directions():
    reference, run = Run(optim.AdamW, {}), Run(optim.AdamW, {})
    for index, (x, y) in enumerate(batches(6)):
        if index % 2 == 0:
            resumed = Run(optim.AdamW, {}, copy.deepcopy(run.model))
            resumed.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
            run = resumed
            step = run.step if index == 2 else dynamo_xla.compile(run.step, full_graph=True)
        step(x, y), reference.step(x, y)
    assert metrics.snapshot().executions == 4
    assert_same(run, reference)


@pytest.mark.parametrize(("kind", "settings"), [OPTIMIZERS[1], OPTIMIZERS[5]], ids=label)
def test_optimizer_step_compiles_on_its_own(kind, settings):
    eager, ours = Run(kind, settings), Run(kind, settings)
    compiled = xla(ours.optimizer.step)
    for x, y in batches(3):
        for run in (eager, ours):
            run.optimizer.zero_grad()
            F.cross_entropy(run.model(x), y).backward()
        eager.optimizer.step()
        with on_xla():
            compiled()
    assert_same(ours, eager)


def test_the_update_alone_takes_new_rates_without_compiling():
    ours, eager = (nn.Parameter(torch.ones(4)) for _ in range(2))
    optimizers = [optim.RMSprop([p]) for p in (ours, eager)]
    step = dynamo_xla.compile(optimizers[0].step, full_graph=True)
    with on_xla(executions=4, compiles=1):
        for index in range(4):
            ours.grad, eager.grad = (torch.arange(4.0) + index for _ in range(2))
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 0.1 / (index + 1)
            step(), optimizers[1].step()
    assert_close(ours, eager)


class SignDescent(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    if "mean" not in state:
                        state["mean"] = torch.zeros_like(p)
                    state["mean"].lerp_(p.grad, 0.5)
                    p.sub_(group["lr"] * state["mean"].sign())


def test_a_traceable_optimizer_of_the_users_own_is_captured():
    eager, ours = Run(SignDescent, {}), Run(SignDescent, {})
    step = dynamo_xla.compile(ours.step, full_graph=True)
    with on_xla(executions=4):
        for x, y in batches(4):
            step(x, y), eager.step(x, y)
    assert metrics.snapshot().compiles <= 2
    assert_same(ours, eager)


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}]
)
def test_muon_follows_its_scheduler_with_one_compile(settings):
    def trained(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(*n, bias=False) for n in [(6, 9), (9, 4)]))
        optimizer, x = torch.optim.Muon(model.parameters(), 0.02, **settings), torch.randn(32, 6)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)

        @wrap
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(5):
            step(), scheduler.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    with on_xla(executions=5, compiles=1):
        actual = trained(dynamo_xla.compile(full_graph=True))
    assert_close(actual, trained(lambda step: step))
