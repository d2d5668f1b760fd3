import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla import eager_mode, metrics
from tests.helpers import assert_close, copies, on_xla, xla

ONE_OP = {
    "add": lambda x: torch.add(x, 2, alpha=3),
    "in place": lambda x: x.mul_(2.5),
    "in place on a view": lambda x: x[1:, ::2].add_(1),
    "in place with itself": lambda x: x.add_(x),
    "out": lambda x: torch.sin(x, out=torch.empty(4, 6)),
    "several outputs": lambda x: x.max(1),
    "decomposed": lambda x: F.mish(x),
    "layer norm": lambda x: F.layer_norm(x, (6,)),
    "factory": lambda x: torch.arange(2, 9),
    "foreach": lambda x: torch._foreach_mul_([x[:2], x[2:]], [2.0, 3.0]),
    "list": lambda x: torch.cat([x, x]),
    "copy": lambda x: x.T.contiguous(),
}


@pytest.mark.parametrize("name", ONE_OP)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_op_is_exactly_one_execution(name, mode):
    ours = torch.randn(4, 6)
    theirs = copies(ours)
    with mode(), on_xla(executions=1), eager_mode():
        actual = ONE_OP[name](ours)
    with mode():
        assert_close((actual, ours), (ONE_OP[name](theirs), theirs))


def test_batch_norm_with_its_running_statistics_is_one_execution():
    x, ours = torch.randn(4, 3, 5, 5), [torch.zeros(3), torch.ones(3)]
    theirs = copies(ours)
    with on_xla(executions=1), eager_mode():
        actual = F.batch_norm(x, *ours, training=True)
    assert_close((actual, ours), (F.batch_norm(x, *theirs, training=True), theirs))


def test_views_run_nothing():
    x = torch.randn(4, 6)
    with on_xla(executions=0), eager_mode():
        view = x.T[1:].unsqueeze(0).expand(2, -1, -1)
    assert view.data_ptr() == x[0, 1:].data_ptr()


@pytest.mark.parametrize("foreach", [False, True])
def test_an_adam_loop_trains_and_stops_compiling(foreach):
    eager = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    ours, x, y = copy.deepcopy(eager), torch.randn(6, 5), torch.randint(3, (6,))
    optimizers = {
        model: torch.optim.Adam(model.parameters(), foreach=foreach) for model in (eager, ours)
    }

    def train(model, steps):
        for _ in range(steps):
            optimizers[model].zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizers[model].step()

    with eager_mode():
        train(ours, 2)
        with on_xla(compiles=0):
            train(ours, 4)
    train(eager, 6)
    assert not metrics.snapshot().fallbacks
    assert_close(ours.state_dict(), eager.state_dict())


def test_an_op_without_a_rule_runs_in_torch_and_errors_are_torchs():
    x = torch.randn(4)
    with eager_mode():
        with pytest.warns(dynamo_xla.XlaWarning, match="airy_ai.*test_eager_mode"):
            actual = torch.special.airy_ai(x)
        with pytest.raises(RuntimeError, match="must match the size"):
            x + torch.ones(3)
        with pytest.raises(IndexError):
            x[torch.tensor([9])]
    assert_close(actual, torch.special.airy_ai(x))
    assert metrics.snapshot().fallbacks == {"aten.special_airy_ai.default": 1}


def test_random_ops_follow_the_seed():
    with on_xla(executions=3), eager_mode():
        torch.manual_seed(3)
        first, second = torch.randn(64), torch.randn(64)
        torch.manual_seed(3)
        again = torch.randn(64)
    assert torch.equal(first, again) and not torch.equal(first, second)


def test_compiled_functions_stay_one_execution_inside_it():
    x, model = torch.randn(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())

    @dynamo_xla.compile(full_graph=True)
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    compiled = xla(lambda x: F.dropout(x.sin() @ x).T)
    with eager_mode():
        for function in (compiled, compiled, step, step):
            with on_xla(executions=1):
                function(x)


def test_it_is_a_switch_that_nests_and_belongs_to_one_thread():
    x = torch.ones(2)
    eager_mode()
    with on_xla(executions=1):
        with eager_mode(False):
            x + 1
        thread = threading.Thread(target=lambda: x + 1)
        thread.start(), thread.join()
        x + 1
        eager_mode(False)
        x + 1
