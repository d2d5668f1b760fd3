"""Every configuration in torch's `optim_db`, as a whole step beside eager's."""

import copy
import warnings

import torch

import dynamo_xla
from dynamo_xla import metrics
from tests import hardware
from tests.conformance import cases, judge
from tests.helpers import assert_close

_STEPS = 7  # RAdam changes its formula at the sixth


def _configurations(info):
    for each in info.optim_inputs_func(device=hardware.device, dtype=torch.float32):
        if hardware.device != "cpu" or not each.kwargs.get(
            "capturable"
        ):  # eager refuses it on the CPU
            yield each.kwargs
    yield from ({kernel: True} for kernel in info.supported_impls if kernel != "differentiable")


def _trained(info, settings, wrap):
    torch.manual_seed(0)
    if info.only_supports_sparse_grads:
        model, x = torch.nn.Embedding(6, 3, sparse=True), torch.tensor([1, 4, 4])
    else:
        has_vectors = info.optim_cls.__name__ != "Muon"
        model, x = torch.nn.Linear(4, 3, bias=has_vectors), torch.randn(5, 4)
    model, x = model.to(hardware.device), x.to(hardware.device)
    if info.step_requires_closure:  # near its minimum, rounding steers LBFGS's search
        model, x, settings = model.double(), x.double(), {"max_iter": 8} | settings
    optimizer = info.optim_cls(model.parameters(), **copy.deepcopy(settings))

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 3).square().mean()
        loss.backward()
        return loss

    def step():
        if info.step_requires_closure:
            return optimizer.step(closure)
        closure()
        return optimizer.step()

    step = wrap(step)
    for _ in range(1 if info.step_requires_closure else _STEPS):
        step()
    # LBFGS keeps the path of its search, whose last steps are rounding noise.
    state = {} if info.step_requires_closure else optimizer.state_dict()["state"]
    return model.state_dict(), [sorted(each.items()) for each in state.values()]


def judge_optimizer(name, dtype, samples):
    info, split = cases.entries()[name], False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for settings in _configurations(info):
            torch._dynamo.reset()
            metrics.reset()
            try:
                weights, state = _trained(info, settings, dynamo_xla.compile)
                eager_weights, eager_state = _trained(info, settings, lambda step: step)
                assert_close(weights, eager_weights)
                for ours, eager in zip(state, eager_state, strict=True):
                    assert [key for key, _ in ours] == [key for key, _ in eager]
                    assert_close([value for _, value in ours], [value for _, value in eager])
            except Exception as error:
                return judge.WRONG, f"{settings}: {judge.first_line(error)}"
            counts = metrics.snapshot()
            split |= bool(counts.fallbacks) or counts.executions != _STEPS
    return (judge.FELL_BACK, "the step is not one execution") if split else (judge.LOWERED, "")
