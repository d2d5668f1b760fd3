"""`full_graph`, `max_different_graphs`, `allow_execution`, the analyses and the profiler."""

import logging
import sys
import threading
import traceback

import pytest
import torch
from torch import nn

import dynamo_xla
from dynamo_xla import GraphBreakError, metrics, progress
from dynamo_xla.compat import versions
from tests.helpers import assert_close, on_xla, xla

pytestmark = pytest.mark.filterwarnings("ignore::dynamo_xla.XlaWarning")


def item(x):
    return x.add_(1) * x.sum().item()


def printing(x):
    print(x.add_(1))
    return x * 2


def branch(x):
    if x.add_(1).sum() > 0:
        return x * 2
    return x


def tolist(x):
    return x.add_(1) * x.tolist()[0]


def numpy(x):
    return x.add_(1) * float(x.numpy().sum())


def formatting(x):
    return x.add_(1) * len(f"{x.sum():.3f}")


def mask(x):
    return x.add_(1)[x > 0] * 2


def no_rule(x):
    return torch.special.airy_ai(x.add_(1)) * 2


def explicit(x):
    torch._dynamo.graph_break()
    return x.add_(1)


SPLITS = {
    item: (".item()", "needs a tensor's value"),
    printing: ("print(x", "prints or formats"),
    branch: ("if x.add_", "torch.where or torch.cond"),
    tolist: (".tolist()", "needs a tensor's value"),
    numpy: (".numpy()", "needs a tensor's value"),
    formatting: (":.3f", "value"),
    mask: ("[x > 0]", "depends on the data"),
    no_rule: ("airy_ai(x", "register_lowering"),
    explicit: ("graph_break()", "asks for a graph break"),
}


@pytest.mark.parametrize("function", SPLITS)
def test_full_graph_raises_before_any_change_and_the_same_code_runs_without_it(function):
    x = torch.ones(3)
    with pytest.raises(GraphBreakError) as caught:
        dynamo_xla.compile(function, full_graph=True)(x)
    message = str(caught.value)
    assert all(part in message for part in (*SPLITS[function], "test_diagnostics.py:")), message
    assert len(message.splitlines()) == 3
    assert "symbolic_convert" not in "".join(traceback.format_exception(caught.value))
    assert x.tolist() == [1, 1, 1] and metrics.snapshot().executions == 0
    assert_close(dynamo_xla.compile(function)(x), function(torch.ones(3)))
    if function is formatting and versions.TORCH >= (2, 12):  # Dynamo gives up on the whole frame
        assert metrics.snapshot().fallbacks == {"skipped frame: formatting": 1}
    else:
        assert metrics.snapshot().executions > 0


def test_full_graph_raises_at_the_recompile_limit():
    compiled = dynamo_xla.compile(lambda x, label: x + len(label), full_graph=True)
    with pytest.raises(GraphBreakError, match=r"recompiled it as often.*label"):
        for length in range(20):
            compiled(torch.ones(2), "x" * length)


def test_max_different_graphs_says_what_differed():
    compiled = dynamo_xla.compile(lambda x: x * 2, max_different_graphs=2, name="double")
    compiled(torch.ones(4, 64)), compiled(torch.ones(4, 128))
    with pytest.raises(GraphBreakError, match=r"double.*x: size 1 went from 128 to 131"):
        compiled(torch.ones(4, 131))
    with on_xla(executions=2, compiles=0):
        compiled(torch.ones(4, 128)), compiled(torch.ones(4, 64))


def test_a_compiled_module_is_still_the_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    compiled = dynamo_xla.compile(model).eval()
    assert not model[1].training and compiled.state_dict().keys() == model.state_dict().keys()
    with on_xla(executions=1):
        assert_close(compiled(torch.ones(2)), model(torch.ones(2)))


@pytest.mark.parametrize("function", [item, branch, mask, no_rule])
def test_allow_execution_finds_an_early_execution(function):
    compiled, x = xla(function), torch.ones(3)
    compiled(x.clone())
    with dynamo_xla.allow_execution(False), pytest.raises(GraphBreakError) as caught:
        compiled(x)
    assert "Execution Analysis" in str(caught.value) and SPLITS[function][0] in str(caught.value)
    assert x.tolist() == [1, 1, 1]


def test_allow_execution_permits_normal_ends_nests_and_is_per_thread():
    x, results = torch.ones(3, requires_grad=True), []
    with dynamo_xla.allow_execution(False):
        with on_xla(executions=2):
            xla(lambda x: x.sin().sum())(x).backward()
        with dynamo_xla.allow_execution(True):
            xla(item)(torch.ones(3))
        thread = threading.Thread(target=lambda: results.append(xla(item)(torch.ones(3))))
        thread.start(), thread.join()
        with pytest.raises(GraphBreakError, match="eager op"), dynamo_xla.eager_mode():
            x + 1
    assert len(results) == 1


@pytest.mark.parametrize("variable", ["DYNAMO_XLA_DEBUG_LEVEL", "PT_XLA_DEBUG_LEVEL"])
def test_a_recompile_says_what_changed(variable, monkeypatch, caplog):
    monkeypatch.setenv(variable, "1")
    compiled = xla(lambda x: x * 2)
    for width in (128, 131, 131):
        compiled(torch.ones(2, width))
    first, second = (r.message for r in caplog.records if r.name == "dynamo_xla")
    for part in (
        "Compilation Analysis",
        "end of a compiled function",
        "hash",
        "Time",
        "scratch",
        __file__,
    ):
        assert part in first
    assert "x: size 1 went from 128 to 131" in second


def test_level_two_gives_the_cause_of_each_execution(monkeypatch, caplog):
    monkeypatch.setenv("DYNAMO_XLA_DEBUG_LEVEL", "2")
    for function in (item, no_rule):
        xla(function)(torch.ones(3))
    xla(lambda x: x.sin().sum())(torch.ones(3, requires_grad=True)).backward()
    causes = [
        r.message.split("\n")[1].strip()
        for r in caplog.records
        if "Execution Analysis" in r.message
    ]
    end = "end of a compiled function"
    assert [c.removeprefix("Cause: ") for c in causes] == [
        "value read early",
        end,
        "around a fallback",
        end,
        end,
        "backward pass",
    ]


def test_level_zero_says_nothing(caplog):
    with caplog.at_level(logging.DEBUG, "dynamo_xla"), on_xla():
        xla(lambda x: x + 1)(torch.ones(2))
    assert not [r for r in caplog.records if r.name == "dynamo_xla"]


def test_executions_appear_by_name_in_the_profiler():
    compiled = dynamo_xla.compile(lambda x: x + 1, name="increment")
    compiled(torch.ones(2))
    with torch.profiler.profile() as profile:
        compiled(torch.ones(2))
    assert "xla::increment" in [event.name for event in profile.events()]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_on_a_terminal_alone(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    dynamo_xla.compile(lambda x: x.sin().sum(), name="two\x1b\nlines")(torch.ones(3))
    shown = capsys.readouterr().err
    assert ("dynamo-xla: compiling twolines (0 s)" in shown) == is_terminal
    assert not progress._display and bool(shown) == is_terminal
