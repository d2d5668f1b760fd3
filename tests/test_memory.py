"""Whose memory is whose: layouts, views, live weights, realignment and updates in place."""

import copy
import gc
import pickle
import platform
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import dynamo_xla
from dynamo_xla import devices, metrics
from dynamo_xla.compat import storages
from dynamo_xla.gc_tuning import collecting_rarely
from tests.helpers import assert_close, check, on_xla, run_python, xla

LAYOUTS = {
    "misaligned": lambda: torch.randn(25)[1:].view(4, 6),
    "transposed": lambda: torch.randn(6, 4).T,
    "stepped": lambda: torch.randn(8, 18)[::2, 1::3],
    "expanded": lambda: torch.randn(1, 6).expand(4, 6),
    "negated": lambda: torch.randn(4, 6, dtype=torch.complex64).conj().imag,
    "conjugated": lambda: torch.randn(6, 4, dtype=torch.complex64).mH,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout_are_read_and_written(layout):
    def function(x):
        y = x.cumsum(1) + x.tanh()
        return y if layout == "expanded" else y + x.mul_(2)

    torch.manual_seed(0)
    ours = LAYOUTS[layout]()
    torch.manual_seed(0)
    theirs = LAYOUTS[layout]()
    with on_xla(executions=1):
        actual = xla(function)(ours)
    expected = function(theirs)
    assert_close((actual, ours), (expected, theirs))
    assert actual.stride() == expected.stride()


def test_dense_inputs_cross_without_a_copy():
    image = torch.randn(2, 3, 7, 6).to(memory_format=torch.channels_last)
    with torch.no_grad():
        check(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), image)
    check(lambda x, y: x.tanh() + y, torch.randn(6, 4).T, torch.randn(6))
    assert metrics.snapshot().bytes_copied == 0


def test_writes_through_views_reach_the_base_and_overlapping_inputs():
    def function(grid, left, right):
        grid[:, 1].mul_(-2)
        grid.diagonal().zero_()
        left.add_(10)
        return grid[2], grid.sum(0), right * 2

    def run(function):
        grid, line = torch.arange(16.0).view(4, 4), torch.arange(9.0)
        results = function(grid, line[:6], line[3:])
        results[0].fill_(7)
        return results, grid, line

    with on_xla():
        assert_close(run(xla(function)), run(function))


def test_outputs_that_alias_each_other_still_do():
    with torch.no_grad():
        whole, row, turned = check(lambda x: ((y := x + 1), y[1], y.T), torch.randn(3, 4))
    row.zero_()
    assert whole[1].eq(0).all() and turned[:, 1].eq(0).all()


def test_outputs_own_their_memory_and_can_grow():
    compiled = xla(lambda x: (x.clone(), x * 1, torch.ones(8), torch.ones(8)))
    x = torch.randn(8)
    first, second = compiled(x), compiled(x)
    assert len({t.data_ptr() for t in (x, *first, *second)}) == 9
    assert_close(first[0].resize_(4096)[:8], x)
    x.resize_(4096)


def two_layers():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)).eval()


def test_every_kind_of_write_to_a_weight_is_seen():
    model, x = two_layers(), torch.randn(3, 32)
    compiled = xla(model)
    writes = [
        lambda: model.load_state_dict(two_layers().state_dict()),
        lambda: model[0].weight.data.mul_(0.5),
        lambda: model[2].bias.detach().numpy().fill(3),
        lambda: setattr(model[0].weight, "data", torch.randn(64, 32)),
        lambda: model.load_state_dict(two_layers().state_dict(), assign=True),
    ]
    with torch.no_grad(), on_xla(compiles=1):
        compiled(x)
        for write in writes:
            write()
            assert_close(compiled(x), model(x))


@pytest.mark.parametrize("compile", [xla, dynamo_xla.compile])
def test_copies_of_a_compiled_model_use_their_own_weights(compile):
    model, x = two_layers(), torch.randn(3, 32)
    compiled = compile(model)
    with torch.no_grad(), on_xla(executions=4):
        compiled(x)
        twin, thawed = copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))
        for parameter in twin.parameters():
            parameter.zero_()
        assert twin(x).eq(0).all()
        assert_close((thawed(x), compiled(x)), (model(x), model(x)))


@pytest.fixture
def from_checkpoint(tmp_path):
    model = two_layers()
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"shift": "x"})
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    assert model[0].weight.data_ptr() % 64, "the test needs a misaligned checkpoint"
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_checkpoint_weights_are_realigned_once_and_stay_live(from_checkpoint, mode):
    model, x = from_checkpoint, torch.randn(3, 32)
    compiled = xla(model)
    with mode(), on_xla():
        compiled(x)
        state, row = model.state_dict(), model[0].weight.detach()[0]
        for alias in (state["0.weight"], model[2].weight.data, row):
            alias.mul_(0.5)
            assert_close(compiled(x), model(x))
    assert metrics.snapshot().bytes_copied == 0
    assert state["0.weight"].data_ptr() == model[0].weight.data_ptr() == row.data_ptr()


@torch.no_grad()
def test_weights_that_something_else_holds_move_once_it_lets_go(from_checkpoint):
    model, x = from_checkpoint, torch.randn(3, 32)
    held, compiled = model.state_dict(), xla(model)
    with pytest.warns(dynamo_xla.XlaWarning, match=r"something else holds.*state_dict"), on_xla():
        compiled(x)
        held["0.weight"].mul_(0.5)
        assert_close(compiled(x), model(x))
    assert held["0.weight"].data_ptr() == model[0].weight.data_ptr()
    del held
    metrics.reset()
    assert_close(compiled(x), model(x))
    assert metrics.snapshot().bytes_copied == 0


@torch.no_grad()
def test_checkpoint_tensors_passed_as_arguments_stop_being_copied(tmp_path):
    save_file({"w": torch.randn(256, 256)}, tmp_path / "w.safetensors", {"shift": "x"})
    weight, compiled = load_file(tmp_path / "w.safetensors")["w"], xla(lambda w: w.sum(0))
    assert weight.data_ptr() % 64
    compiled(weight), compiled(weight)
    metrics.reset()
    with on_xla(executions=1):
        assert_close(compiled(weight), weight.sum(0))
    assert metrics.snapshot().bytes_copied == 0


@torch.no_grad()
def test_a_call_leaves_the_callers_frame_and_the_heap_alone(from_checkpoint, monkeypatch):
    looks = []
    for name in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, name, lambda *args: looks.append(args) or [])
    snapshot = locals()
    held = from_checkpoint.state_dict()
    with pytest.warns(dynamo_xla.XlaWarning), on_xla():
        xla(from_checkpoint)(torch.randn(3, 32))
    assert held and not looks and "from_checkpoint" in snapshot


def test_where_storages_cannot_be_changed_everything_is_copied(from_checkpoint, monkeypatch):
    monkeypatch.setattr(storages, "_fields", lambda: None)
    model, x, state = from_checkpoint, torch.randn(3, 32), torch.zeros(3, 32)
    addresses, compiled = (
        (model[0].weight.data_ptr(), state.data_ptr()),
        xla(lambda: state.add_(model(x)) * 1),
    )
    with torch.no_grad(), on_xla(), pytest.warns(dynamo_xla.XlaWarning, match="cannot move memory"):
        compiled()
        result = compiled()
        assert_close((result, state), (2 * model(x),) * 2)
    assert addresses == (model[0].weight.data_ptr(), state.data_ptr())
    assert_close(result.resize_(4096)[:96], state.flatten())


def test_tied_weights_stay_tied(from_checkpoint):
    model, x = from_checkpoint, torch.randn(3, 32)
    model[2].weight = nn.Parameter(model[0].weight.detach().T)
    with torch.no_grad(), on_xla():
        compiled = xla(model)
        compiled(x)
        model[0].weight.add_(1)
        assert_close(compiled(x), model(x))
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()
    assert metrics.snapshot().bytes_copied == 0


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
def test_exported_weights_never_move(from_checkpoint, export):
    model, x = from_checkpoint, torch.randn(3, 32)
    array, compiled = export(model[0].weight.detach()), xla(model)
    with (
        torch.no_grad(),
        pytest.warns(dynamo_xla.XlaWarning, match="copied on every call") as caught,
    ):
        for _ in range(3):
            array *= 0.5
            assert_close(compiled(x), model(x))
    assert sum("copied" in str(warning.message) for warning in caught) == 1
    assert array.ctypes.data == model[0].weight.data_ptr()
    assert metrics.snapshot().bytes_copied == 3 * array.nbytes


def test_updates_are_in_place_from_the_second_call():
    state = torch.zeros(1 << 15)
    compiled = xla(lambda state: state.add_(1).sum())
    compiled(state), compiled(state)
    view, address = state[:4], state.data_ptr()
    metrics.reset()
    for _ in range(3):
        compiled(state)
    assert (state.data_ptr(), metrics.snapshot().bytes_copied) == (address, 0)
    del compiled
    torch._dynamo.reset()
    gc.collect()
    assert view.tolist() == [5] * 4
    assert state.resize_(1 << 16)[0] == 5


@pytest.mark.parametrize("hold", [torch.Tensor.numpy, np.from_dlpack, torch.Tensor.share_memory_])
def test_memory_held_elsewhere_is_updated_where_it_is(hold):
    state = torch.zeros(1 << 15)
    held, compiled = hold(state), xla(lambda state: state.add_(1).sum())
    address = state.data_ptr()
    with on_xla(executions=3):
        for _ in range(3):
            compiled(state)
    assert state.data_ptr() == address and held[0] == 3


def test_calls_keep_no_buffer_and_a_deleted_model_frees_its_weights():
    model = two_layers()
    compiled, x = dynamo_xla.compile(model), torch.randn(3, 32)
    with torch.no_grad(), on_xla():
        y = compiled(x)
    storages = [StorageWeakRef(t.untyped_storage()) for t in (x, y, *model.parameters())]
    alive = weakref.ref(model)
    del model, compiled, x, y
    gc.collect()
    assert alive() is None and all(storage.expired() for storage in storages)


def test_a_write_raises_the_version_and_a_returned_input_is_the_same_object():
    x = torch.ones(3)
    with on_xla(executions=1):
        assert xla(lambda x: (x.mul_(2), x + 1))(x)[0] is x
    assert x._version == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these thresholds")
@pytest.mark.parametrize("users_own", [False, True])
@pytest.mark.parametrize(
    "body", ["(x @ x.T) @ x", "[x[n:1000] @ x.T for n in range(8)]"], ids=["scratch", "results"]
)
@pytest.mark.slow
def test_large_memory_is_not_faulted_in_on_every_call(body, users_own, monkeypatch):
    if users_own:
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")
    code = f"""
        import resource, torch
        compiled, x = torch.compile(lambda x: {body}, backend="xla"), torch.ones(4000, 4)
        faults = []
        for _ in range(8):
            compiled(x)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(min(after - before for before, after in zip(faults, faults[1:])))
    """
    # 64 MB are at least 30 pages, even if those are huge.
    assert (int(run_python(code)) >= 30) == users_own


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, 1:], lambda x: x.chunk(2, 1)[-1]])
def test_a_result_that_is_a_view_and_the_same_one_detached(view, dynamic):
    def function(x):
        part = view(x * 2)
        return part, part.detach()

    x = torch.randn(4, 4, requires_grad=True)
    with on_xla(executions=1):
        part, detached = torch.compile(function, backend="xla", dynamic=dynamic)(x)
    assert_close((part, detached), function(x))
    assert part.requires_grad and not detached.requires_grad
    assert part.data_ptr() == detached.data_ptr()


@pytest.mark.parametrize("size, step", [(2, 2), (2, 4), (3, 4), (3, 3), (5, 7)])
@pytest.mark.parametrize("source", [lambda x: x, lambda x: x[1:], lambda x: (x + 1).T[:, 1:]])
def test_a_write_through_unfold_leaves_the_rest_alone(size, step, source):
    def function(x):
        whole = source(x)
        whole.unfold(size % 2 - 2, size, step).mul_(2)
        whole.unfold(0, size=size, step=step)[0] = 7
        windows = whole.unfold(1, size, step)
        windows -= 1
        F.relu(whole.unfold(1, size, step)[1:], inplace=True)
        return whole + 1

    check(function, torch.randn(9, 8))


@pytest.mark.parametrize("size, step", [(3, 2), (2, 5)])
def test_a_write_to_windows_that_no_other_view_gives_runs_in_eager(size, step):
    def function(x):
        x.unfold(0, size, step)[:, 0] += 1
        return x * 2

    def only_reads(x):
        return x.mul_(2).unfold(0, size, step).sum(1), (x > 0).unfold(0, size, step) & True

    x = torch.randn(8)
    with pytest.warns(dynamo_xla.XlaWarning, match="aten.unfold"):
        assert_close(xla(function)(x.clone()), function(x.clone()))
    check(only_reads, x)


def test_a_gradient_passes_a_write_through_unfold():
    def function(x):
        y = x * 3
        y.unfold(0, 3, 3).mul_(2)
        return y

    x = torch.randn(8, requires_grad=True)
    with on_xla(executions=2):
        assert_close(
            *(torch.autograd.grad(f(x).square().sum(), x) for f in (xla(function), function))
        )


def test_a_dropped_result_is_freed_before_the_next_call():
    compiled, x = xla(lambda x: x.repeat(3, 1)), torch.randn(37, 11)
    client = devices.own_cpu().in_jax.client
    with collecting_rarely():
        for _ in range(4):
            compiled(x)
        assert sum(array.shape == (111, 11) for array in client.live_arrays()) == 1
