"""`torch.compile(backend="xla")` itself: options, shapes, scalars, training, threads, forks."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.compat import pjrt
from dynamo_xla.compiling import memory_cache
from tests.helpers import assert_close, check, gradients, on_xla, run_python, xla


def test_it_needs_no_import_and_leaves_the_process_alone():
    run_python("""
        import os, sys, torch
        environment = dict(os.environ)
        import dynamo_xla
        assert "jax" not in sys.modules
        del sys.modules["dynamo_xla"]
        y = torch.compile(lambda x: x * 2**40, backend="xla")(torch.tensor([3]))
        import dynamo_xla, jax
        assert y.item() == 3 * 2**40 and dynamo_xla.metrics.snapshot().executions == 1
        assert {k for k in os.environ.keys() - environment if "XLA" in k or "PJRT" in k} == set()
        jax.config.update("jax_num_cpu_devices", 3)  # possible only if JAX has not started
        assert len(jax.devices()) == 3 and jax.numpy.arange(2).dtype == "int32"
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    """)


def test_unknown_options_are_refused_with_the_known_ones():
    with pytest.raises(RuntimeError, match=r"Unknown option 'fast'.*full_graph, freeze, buckets"):
        xla(torch.sin, fast=True)(torch.ones(2))
    with pytest.raises(TypeError, match="freeze must be True or False"):
        dynamo_xla.compile(torch.sin, freeze="yes")


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_torchs_modes_are_accepted(mode):
    with on_xla():
        torch.compile(lambda x: x + 1, backend="xla", mode=mode)(torch.ones(2))


def test_a_missing_platform_says_what_to_install():
    with pytest.raises(RuntimeError, match=r"pip install \"jax\[tpu\]\""):
        xla(lambda x: x + 1, device="tpu")(torch.ones(2))


def test_one_graph_serves_many_shapes_from_a_bounded_cache(monkeypatch):
    monkeypatch.setenv("DYNAMO_XLA_MAX_EXECUTABLES", "4")

    def function(x):
        rows = x.shape[0]
        return (x + torch.arange(rows)[:, None]).sum(0) / rows, x[rows // 2 :].T * 2, rows * 3

    compiled = torch.compile(function, backend="xla", dynamic=True, options={"buckets": False})
    with on_xla(executions=12, compiles=11), pytest.warns(dynamo_xla.XlaWarning, match="buckets"):
        for rows in (*range(4, 15), 14):
            x = torch.randn(rows, 3)
            assert_close(compiled(x), function(x))
    assert memory_cache.count() == 4


def test_jax_does_not_keep_a_trace_for_every_shape_that_it_has_seen(monkeypatch):
    monkeypatch.setattr(pjrt, "_MAX_KEPT_TRACES", 10)
    compiled = torch.compile(
        lambda x: (x.sin() + x.cos()).sum(0),
        backend="xla",
        dynamic=True,
        options={"buckets": False},
    )
    with on_xla(executions=6, compiles=6):
        for rows in range(301, 307):
            compiled(torch.randn(rows, 3))
            assert pjrt.kept_traces() <= 10


def test_numbers_that_decide_no_shape_compile_nothing():
    def function(x, position, scale):
        out = x.clone()
        out[position] = position
        window = x[position : position + 2] + torch.arange(position, position + 2)[:, None]
        return out * scale, x[position] + position, window

    compiled, x = xla(function), torch.randn(30, 3)
    compiled(x, 2, 0.5), compiled(x, 3, 1.5)
    with on_xla(executions=10, compiles=0):
        for position in range(4, 14):
            assert_close(compiled(x, position, position / 7), function(x, position, position / 7))


def test_the_count_of_selected_rows_may_change():
    def function(x, floor):
        return x[x[:, 0] > floor].exp().sum(0)

    compiled, x = torch.compile(function, backend="xla", fullgraph=True), torch.randn(9, 3)
    with pytest.warns(dynamo_xla.XlaWarning, match="aten.index.Tensor"):
        for floor in torch.tensor([0.0, 9.0, -9.0]):
            assert_close(compiled(x, floor), function(x, floor))
    assert metrics.snapshot().executions == 6
    assert metrics.snapshot().fallbacks == {"aten.index.Tensor": 3}


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_matches_eager_with_running_statistics(dynamic):
    def make():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 2))

    eager, ours = make(), make()
    compiled = torch.compile(ours, backend="xla", dynamic=dynamic)
    for rows in (5, 6):
        x = torch.randn(rows, 3, 8, 8)
        eager(x).square().sum().backward()
        with on_xla(executions=2):
            compiled(x).square().sum().backward()
    assert_close(
        [p.grad for p in ours.parameters()],
        [p.grad for p in eager.parameters()],
        rtol=1e-4,
        atol=1e-4,
    )
    assert_close(ours.state_dict(), eager.state_dict())


def test_autocast_computes_in_bfloat16():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16), on_xla():
        actual, expected = xla(model)(x), model(x)
    assert actual.dtype == torch.bfloat16
    assert_close(actual, expected)


def test_checkpointed_dropout_uses_the_same_mask_in_backward():
    x = torch.ones(512, requires_grad=True)
    with on_xla(executions=2):
        y = xla(lambda x: checkpoint(lambda x: F.dropout(x.exp(), 0.5), x, use_reentrant=False))(x)
        y.sum().backward()
    assert_close(x.grad, y.detach())


def test_hooks_and_custom_backward_rules_are_kept():
    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.5, 0.5))

    layer, x = nn.Linear(4, 5), torch.randn(3, 4)
    layer.register_forward_hook(lambda module, args, out: out.sin())
    layer.weight.register_hook(lambda grad: grad * 10)

    def function(x):
        return Clip.apply(layer(x))

    with on_xla(executions=2):
        actual = gradients(xla(function)(x), [layer.weight])
    assert_close(actual, gradients(function(x), [layer.weight]))


def test_vmap_and_grad_work_inside():
    def per_sample_gradients(weight, x):
        loss = torch.func.grad(lambda w, row: (w @ row).tanh().square().sum())
        return torch.func.vmap(loss, in_dims=(None, 0))(weight, x)

    check(per_sample_gradients, torch.randn(3, 4), torch.randn(5, 4))


def test_threads_that_miss_together_compile_once():
    weight = torch.randn(32, 32) / 6
    compiled, first = xla(lambda x, n: ((x @ weight).tanh(), n + 1)), torch.randn(4, 32)
    # With dynamic=True, threads would leave torch 2.11's own settings changed.
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first, torch.tensor(0))
    start = threading.Barrier(4)

    def call(index):
        x = torch.randn(7, 32)
        start.wait()
        assert_close(
            compiled(x, torch.tensor(2**40 + index)),
            ((x @ weight).tanh(), torch.tensor(2**40 + index + 1)),
        )

    with on_xla(executions=32, compiles=1), ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(32)))
    dynamo_xla.sync()
    assert "Executions:   33" in metrics.report()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs_in_eager_and_counts_it():
    compiled, batch = xla(lambda x: (x @ x.T).softmax(-1)), torch.randn(2, 8)
    expected = compiled(batch)

    def collate(rows):
        return compiled(torch.stack(rows)), metrics.snapshot().fallbacks["forked child"]

    loader = DataLoader(
        list(batch),
        2,
        num_workers=1,
        collate_fn=collate,
        multiprocessing_context="fork",
        timeout=60,
    )
    ((actual, count),) = list(loader)
    assert_close(actual, expected)
    assert count == 1


@pytest.mark.parametrize("resource", ["mappings", "bytes"])
def test_the_cache_is_bounded_by_what_runs_out(resource, monkeypatch):
    compiled = torch.compile(
        lambda x: [x[:n] * n for n in range(2, 12)], backend="xla", dynamic=True
    )
    for cache in memory_cache._caches:  # or evicting other tests' executables would make room
        cache.clear()
    compiled(torch.ones(20, 2))
    gc.collect()
    mappings = memory_cache.mappings_in_use()
    monkeypatch.setattr(
        memory_cache, f"max_{resource}", lambda: mappings * (resource == "mappings")
    )
    for width in range(3, 28):
        with on_xla(executions=1):
            assert compiled(torch.ones(20, width))[-1].sum() == 121 * width
    assert memory_cache.count() == 8
    assert memory_cache.mappings_in_use() - mappings < 12 * 30  # three for each of ten kernels


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("view", [lambda x: x.flatten(), lambda x: x[len(x) // 2 :, 1]])
def test_a_view_of_a_changed_input_keeps_its_place_in_the_storage(view, needs_gradients):
    def shift(x):
        x[1:] = x[:-1].clone()
        return view(x)

    ours, eager = ((torch.arange(24.0, requires_grad=needs_gradients) * 1)[4:] for _ in range(2))
    with on_xla(executions=1):
        actual = torch.compile(shift, backend="xla", dynamic=True)(ours.view(5, 4))
    expected = shift(eager.view(5, 4))
    assert_close((actual, ours), (expected, eager))
    assert actual.storage_offset() == expected.storage_offset()
