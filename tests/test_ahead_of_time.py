"""torch's own `aot_compile`, saved and loaded; and the account of where a wait goes."""

import time

import pytest
import torch
import torch._dynamo

from dynamo_xla import metrics
from tests.helpers import assert_close, gradients, on_xla, run_python, xla


def project(x, weight):
    return (x @ weight).relu().sum(0) * x.shape[0]


def write(x, weight):
    return x.add_(weight[0])[1:]


def saved(function, path, *args):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(function, backend="xla", fullgraph=True).aot_compile((args, {}))
    compiled.save_compiled_function(str(path))
    return compiled


def loaded(path):
    torch._dynamo.reset()
    metrics.reset()
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file)


def test_a_loaded_function_traces_nothing_and_keeps_its_guards(tmp_path):
    x, weight = torch.randn(5, 4), torch.randn(4, 4)
    torch._dynamo.mark_dynamic(x, 0)
    with on_xla(executions=1):
        assert_close(saved(project, tmp_path / "f", x, weight)(x, weight), project(x, weight))
    function = loaded(tmp_path / "f")
    for rows in (5, 7, 11):
        with on_xla(executions=1):
            assert_close(function(x := torch.randn(rows, 4), weight), project(x, weight))
    assert metrics.snapshot().tracing_seconds == 0
    with pytest.raises(RuntimeError, match="GuardManager"):
        function(x.double(), weight.double())


def test_gradients_and_writes_survive(tmp_path):
    x, weight = torch.randn(5, 4), torch.randn(4, 4, requires_grad=True)
    saved(project, tmp_path / "f", x, weight)
    saved(write, tmp_path / "g", x.clone(), weight.detach())
    function = loaded(tmp_path / "f")
    with on_xla(executions=2):
        assert_close(gradients(function(x, weight), weight), gradients(project(x, weight), weight))
    function, ours = loaded(tmp_path / "g"), x.clone()
    with on_xla(executions=1):
        view = function(ours, weight.detach())
    assert_close((view, ours), (write(x, weight.detach()), x))
    assert view.data_ptr() == ours[1].data_ptr()


@pytest.mark.slow
def test_another_process_neither_traces_nor_compiles(tmp_path, disk_cache):
    x = torch.ones(3, 3)
    saved(project, tmp_path / "f", x, x + 1)(x, x + 1)
    printed = run_python(f"""
        import torch, dynamo_xla
        with open({str(tmp_path / "f")!r}, "rb") as file:
            function = torch.compiler.load_compiled_function(file)
        result, counts = function(torch.ones(3, 3), torch.eye(3)), dynamo_xla.metrics.snapshot()
        print(result.tolist(), counts.executions, counts.compiles, counts.tracing_seconds)
    """)
    assert printed.strip() == "[9.0, 9.0, 9.0] 1 0 0.0"


def test_the_stages_of_a_wait_add_up_to_it(disk_cache, monkeypatch, caplog):
    monkeypatch.setenv("DYNAMO_XLA_DEBUG_LEVEL", "1")
    for is_warm in (False, True):
        torch._dynamo.reset()
        metrics.reset()
        compiled, started = xla(project), time.perf_counter()
        compiled(torch.ones(2, 2), torch.ones(2, 2))
        seconds, now = time.perf_counter() - started, metrics.snapshot()
        stages = now.tracing_seconds, now.lowering_seconds, now.compile_seconds, now.loading_seconds
        assert [each > 0 for each in stages] == [True, not is_warm, not is_warm, True]
        assert sum(stages) <= seconds and now.waits() in metrics.report()
    assert "s tracing" in caplog.text
