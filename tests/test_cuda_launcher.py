"""The launcher for CUDA tensors, against a stand-in for the card. CPU tensors play CUDA's."""

import contextlib
import copy
import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import dynamo_xla
from dynamo_xla import devices, metrics
from dynamo_xla.compat import pjrt
from dynamo_xla.dtypes import TO_NUMPY, TO_TORCH
from dynamo_xla.frontend import capture, select_placement
from dynamo_xla.graph import partition, placement
from dynamo_xla.runtime import seeds
from dynamo_xla.runtime.memory import aliases, cuda
from dynamo_xla.training import optimizer_proxy
from tests.helpers import assert_close, on_xla, run_python, xla

STEP = ["upload", "import", "launch", "export"]


class Pretended(cuda.CudaDevice):
    """It logs what would touch CUDA. Float64 tensors and single numbers count as the host's."""

    def __init__(self, device):
        super().__init__(device)
        self.in_torch, self.log = torch.device("cpu"), []
        self.writes_in_place, self.keeps_order, self.refusals = True, True, 0
        self.is_behind, self.blocks = False, []

    def is_home(self, tensor):
        return tensor.dim() > 0 and tensor.dtype != torch.float64

    def current(self):
        return contextlib.nullcontext()

    def on_a_busy_stream(self):
        return contextlib.nullcontext()

    def over(self, address, shape, dtype):
        return aliases.data_on(self.device).aliases(shape, TO_NUMPY[dtype]).__missing__(address)

    def imported(self, place):
        self.log.append("import")
        return self.over(*place)

    def exported(self, result):
        self.log.append("export")
        tensor = torch.from_dlpack(result)
        return tensor if self.keeps_order else torch.zeros_like(tensor)  # it is read too early

    def is_running(self, result):
        return self.is_behind

    def stream(self):
        return 0

    def upload(self, host, block):
        self.log.append("upload")
        self.blocks.append(block.copy_(host).data_ptr())

    def download(self, tensor):
        self.log.append("wait")
        return tensor.clone()

    def wait_for_torch(self):
        self.log.append("wait")

    wait_for_all = wait_for_torch

    def empty_torch_cache(self):
        self.log.append("empty cache")

    def launch(self, run, arrays):
        """The CPU's client puts a result elsewhere if it does not own the donated memory."""
        self.log.append("launch")
        if self.refusals:
            self.refusals -= 1
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        addresses, results = [x.unsafe_buffer_pointer() for x in arrays], run(arrays)
        donated = [at for at, x in zip(addresses, arrays, strict=True) if x.is_deleted()]
        for at, address in enumerate(donated if self.writes_in_place else ()):
            result = results[at]
            ctypes.memmove(address, result.unsafe_buffer_pointer(), result.nbytes)
            results[at] = self.over(address, result.shape, TO_TORCH[result.dtype])
        return results


@pytest.fixture
def gpu(monkeypatch):
    device, run = devices.own_cpu(), pjrt.Runner.run
    gpu = Pretended(device)
    monkeypatch.setitem(cuda.in_use, device, gpu)
    monkeypatch.setattr(cuda, "_PROBE_TURNS", 2)
    monkeypatch.setattr(cuda, "_ALIGNMENT", 64)  # what XLA:CPU asks for
    monkeypatch.setattr(
        select_placement, "for_cpu_tensors", lambda options: placement.OnCuda(device)
    )
    monkeypatch.setattr(capture, "_is_on_a_gpu", lambda inputs: True)
    monkeypatch.setattr(optimizer_proxy, "is_on_the_host", lambda count, parameter: True)
    monkeypatch.setattr(pjrt.Runner, "run", lambda *a: gpu.launch(run.__get__(a[0]), a[1]))
    yield gpu
    dynamo_xla.sync()


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def runs(kind=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 3))
    return [(m := copy.deepcopy(model), kind(m.parameters())) for _ in range(2)]


def state(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


X, Y = torch.linspace(-2, 2, 48).view(8, 6).cos(), torch.arange(8) % 3


def test_a_step_has_one_transfer_and_no_wait_import_of_weights_or_copy(gpu):
    (ours, eager), compiled = runs(), dynamo_xla.compile(step, full_graph=True)
    for _ in range(3):
        gpu.log.clear(), metrics.reset()
        imports = len(gpu._views)
        with on_xla(executions=1):
            assert_close(compiled(*ours, X, Y), step(*eager, X, Y))
        for run in (ours, eager):
            run[0][0].weight.data.mul_(0.5)
    assert [*dict.fromkeys(gpu.log)] == STEP and gpu.log.count("upload") == 1
    # Only the loss and the four gradients may be at new addresses.
    assert gpu.log.count("import") <= 5 and len(gpu._views) - imports <= 5
    assert metrics.snapshot().bytes_copied < 100  # the counts and the hyperparameters
    assert_close(state(*ours), state(*eager))


def test_two_steps_in_one_call_count_twice(gpu):
    def twice(*args):
        step(*args), step(*args)

    ours, eager = runs()
    with on_xla(executions=1):
        dynamo_xla.compile(twice, full_graph=True)(*ours, X, Y), twice(*eager, X, Y)
    assert_close(state(*ours), state(*eager))


def test_state_on_the_host_comes_back_in_one_transfer(gpu):
    (ours, eager), compiled = runs(torch.optim.NAdam), dynamo_xla.compile(step, full_graph=True)
    for _ in range(2):
        gpu.log.clear()
        compiled(*ours, X, Y), step(*eager, X, Y)
    assert gpu.log.count("wait") == gpu.log.count("upload") == 1
    assert_close(state(*ours), state(*eager))


@pytest.mark.parametrize("noticing", ["call", "sync"])
def test_bad_data_raises_by_the_next_call_and_leaves_state_whole(gpu, noticing):
    (ours, eager), compiled = runs(), dynamo_xla.compile(step, full_graph=True)
    compiled(*ours, X, Y), step(*eager, X, Y)
    compiled(*ours, X, Y + 5)
    with pytest.raises(IndexError, match="Target 7 is out of bounds") as caught:
        dynamo_xla.sync() if noticing == "sync" else compiled(*ours, X, Y)
    assert "test_cuda_launcher.py" in str(caught.value) and "earlier" in caught.value.__notes__[0]
    assert_close(state(*ours), state(*eager))
    compiled(*ours, X, Y), step(*eager, X, Y)
    assert_close(state(*ours), state(*eager))


@pytest.mark.parametrize(
    "fault, words", [("writes_in_place", "are copied"), ("keeps_order", "waits for the GPU")]
)
def test_a_failed_probe_takes_the_slow_way_with_one_warning(gpu, fault, words):
    (ours, eager), compiled = runs(), dynamo_xla.compile(step, full_graph=True)
    setattr(gpu, fault, False)
    with pytest.warns(dynamo_xla.XlaWarning, match=words) as caught, on_xla(executions=2):
        for _ in range(2):
            gpu.log.clear()
            assert_close(compiled(*ours, X, Y), step(*eager, X, Y))
    assert sum(w.category is dynamo_xla.XlaWarning for w in caught) == 1
    assert "wait" in gpu.log[: gpu.log.index("launch")]
    assert_close(state(*ours), state(*eager))


def test_strided_overlapping_and_empty_tensors(gpu):
    def update(x, y, empty):
        x.add_(y.sum())
        return x.T * 2, empty + 1

    def inputs():
        return torch.arange(24.0).view(4, 6)[:, ::2], torch.ones(9)[1:], torch.ones(0, 2)

    ours, eager = inputs(), inputs()
    with on_xla(executions=1):
        actual, expected = xla(update)(*ours), update(*eager)
    assert_close((actual, ours), (expected, eager))
    assert actual[0].stride() == expected[0].stride()


def test_random_numbers_come_from_the_cards_generator(monkeypatch):
    offsets = [0]
    generator = SimpleNamespace(
        get_offset=lambda: offsets[-1], set_offset=offsets.append, initial_seed=lambda: 7
    )
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    device, before = torch.device("cuda:0"), torch.get_rng_state()
    one_by_one = seeds.draw(device, 1) + seeds.draw(device, 2)
    offsets.append(0)
    assert seeds.draw(device, 3) == one_by_one and len({*one_by_one}) == 3
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("backward_runs", ["on another thread", "not at all"])
def test_bad_data_never_reaches_an_eager_optimizer(gpu, backward_runs):
    model, optimizer = runs()[0]
    compiled = xla(lambda x, y: F.cross_entropy(model(x), y))
    compiled(X, Y).backward()
    before, loss = copy.deepcopy(model.state_dict()), compiled(X, Y + 5)
    with pytest.raises(IndexError, match="out of bounds"), ThreadPoolExecutor(1) as autograd:
        if backward_runs == "on another thread":
            autograd.submit(loss.backward).result()
        optimizer.step()
    assert_close(model.state_dict(), before)


def test_out_of_memory_tries_without_torchs_cache_and_then_says_so(gpu):
    compiled, x = xla(lambda x: x.add_(1)), torch.zeros(4)
    compiled(x)
    assert gpu.log.count("empty cache") == 1  # before the compile
    gpu.refusals = 1
    assert compiled(x).tolist() == [2] * 4 and gpu.log.count("empty cache") == 2
    gpu.refusals = 2
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        compiled(x)
    assert x.tolist() == [2] * 4


def test_each_gpu_gets_segments_of_its_own():
    with FakeTensorMode():
        inputs = [torch.empty(3, device=f"cuda:{index}") for index in range(2)]
        graph = make_fx(lambda x, y: (x.sin().cos(), y.sin()))(*inputs).graph

    class Found:
        def __init__(self, piece, ended_by):
            self.run = None
            self.devices = {str(n.meta["val"].device) for n in piece.graph.nodes if "val" in n.meta}

    segments = partition.partition(graph, Found, guarded=True).segments
    assert [each.devices for each in segments] == [{"cuda:0"}, {"cuda:1"}]


def test_the_host_runs_ahead_and_a_failure_voids_the_call_behind_it(gpu, monkeypatch):
    (ours, eager), compiled = runs(), dynamo_xla.compile(step, full_graph=True)
    read = cuda.Cuda.failure
    monkeypatch.setattr(cuda.Cuda, "failure", lambda *a: gpu.log.append("read") or read(*a))
    gpu.is_behind, _ = True, gpu.interop
    gpu.log.clear()
    for _ in range(3):
        compiled(*ours, X, Y)
    assert [x for x in gpu.log if x in ("launch", "read")] == ["launch", "launch", "read", "launch"]
    for _ in range(3):
        step(*eager, X, Y)
    compiled(*ours, X, Y + 5), compiled(*ours, X, Y)
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        compiled(*ours, X, Y)
    assert_close(state(*ours), state(*eager))
    compiled(*ours, X, Y), step(*eager, X, Y)
    assert_close(state(*ours), state(*eager))


def test_old_gradients_are_gone_before_new_ones_and_staging_stays_put(gpu, monkeypatch):
    (model, optimizer), compiled = runs()[0], dynamo_xla.compile(step, full_graph=True)
    for _ in range(2):
        compiled(model, optimizer, X, Y)
    old, alive, bind = weakref.ref(model[0].weight.grad.untyped_storage()), [], cuda.Cuda.bind
    monkeypatch.setattr(cuda.Cuda, "bind", lambda *a: alive.append(old() is not None) or bind(*a))
    compiled(model, optimizer, X, Y)
    assert alive == [False] and gpu.blocks[-1] == gpu.blocks[-2]

    def with_the_old(model, optimizer):
        return model[0].weight.grad, step(model, optimizer, X, Y)

    before = model[0].weight.grad
    assert dynamo_xla.compile(with_the_old, full_graph=True)(model, optimizer)[0] is before


def test_only_tensors_that_overlap_are_copied():
    flat = torch.zeros(100)
    parts = [flat[:50], flat[10:20], flat[30:40], flat[50:60], flat[60:]]
    assert cuda._overlapping(parts, [1, 2, 3, 4]) == {1, 2}


def test_the_views_in_use_are_remembered(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_MAX_VIEWS", 3)
    weight, *others = ((x.data_ptr(), (16,), x.dtype) for x in torch.zeros(9, 16))
    for place in others:
        gpu.view(weight), gpu.view(place)
    assert gpu.log.count("import") == 9 and len(gpu._views) == 3


@pytest.mark.slow
def test_a_bundle_starts_jax_without_preallocation():
    printed = run_python("""
        import os, dynamo_xla
        from jax._src import xla_bridge
        start = xla_bridge._init_backend
        def spy(platform):
            print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
            return start(platform)
        xla_bridge._init_backend = spy
        dynamo_xla.load("tests/data/bundle-v2")
    """)
    assert set(printed.split()) == {"false"}
