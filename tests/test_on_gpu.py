"""CUDA tensors on a real GPU. All of these skip without one, or without JAX's plugin."""

import copy
import importlib.util
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import dynamo_xla
from dynamo_xla import devices, metrics
from dynamo_xla.models.builtin import SmallGpt
from dynamo_xla.runtime.memory import cuda
from tests.helpers import ROOT, assert_close, gradients, on_xla, run_python, xla

_HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
pytestmark = pytest.mark.skipif(
    not (_HAS_PLUGIN and torch.cuda.is_available()), reason="needs a GPU and jax[cuda13]"
)


def training_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)

    def step(tokens):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def test_the_card_donates_in_place_and_keeps_order():
    assert cuda.cuda_device_of(devices.named("cuda")).interop == (True, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer(dtype):
    model, tokens = SmallGpt().to("cuda", dtype), torch.randint(512, (4, 64), device="cuda")
    with torch.no_grad(), on_xla(executions=1):
        ours, eager = xla(model)(tokens).float(), model(tokens).float()
    assert (ours - eager).norm() < (1e-4 if dtype == torch.float32 else 3e-2) * eager.norm()


def test_cpu_tensors_with_option_device():
    model, tokens = SmallGpt(), torch.randint(512, (4, 64))
    with torch.no_grad(), on_xla(executions=1):
        assert_close(xla(model, device="cuda")(tokens), model(tokens))


def test_a_whole_step_updates_in_place_and_memory_stays_level_over_1000():
    eager, tokens = SmallGpt().cuda(), torch.randint(512, (4, 64), device="cuda")
    ours = copy.deepcopy(eager)
    step, eager_step = (
        dynamo_xla.compile(training_step(ours), full_graph=True),
        training_step(eager),
    )
    for _ in range(3):
        assert_close(step(tokens), eager_step(tokens))
    assert_close(ours.state_dict(), eager.state_dict())

    def free_after(steps):
        for _ in range(steps):
            step(tokens)
        dynamo_xla.sync()
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    early, copied = free_after(50), metrics.snapshot().bytes_copied
    with on_xla(executions=1000, compiles=0):
        assert free_after(1000) > early - 2**26
    assert metrics.snapshot().bytes_copied - copied < 1000 * 4096


def test_work_is_ordered_with_a_stream_of_the_users():
    compiled, x = xla(lambda x: (x @ x).sum(0)), torch.zeros(2048, 2048, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), on_xla(executions=20):
        totals = []
        for value in range(20):
            torch.cuda._sleep(10**7)
            totals.append(compiled(x.fill_(value))[0].clone())
        assert torch.stack(totals).tolist() == [2048**2 * value**2 for value in range(20)]


def test_a_bad_index_raises_by_sync():
    compiled, table = xla(lambda table, at: table[at]), torch.ones(4, device="cuda")
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([4], device="cuda"))
        dynamo_xla.sync()


@pytest.mark.parametrize("length", [64, 128, 192])
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_left_padded_attention(length, fill):
    operands = [
        torch.randn(2, 4, length, 64, device="cuda").bfloat16().requires_grad_() for _ in "qkv"
    ]
    is_seen = torch.ones(2, 1, length, length, device="cuda").tril().bool()
    is_seen[0, :, :, :9] = False
    mask = torch.zeros_like(is_seen, dtype=torch.bfloat16).masked_fill(~is_seen, fill)

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, mask)[:, :, 9:].float()

    with on_xla():
        ours = gradients(xla(attend)(*operands).cpu(), operands)
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(attend(*operands).cpu(), operands)
    for actual, eager in zip(ours, expected, strict=True):
        assert (actual - eager).float().norm() < 3e-2 * eager.float().norm()


def test_a_bad_id_never_reaches_an_eager_optimizer():
    model = SmallGpt().cuda()
    optimizer, before = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError):
        xla(model)(torch.full((2, 8), 999, device="cuda")).sum().backward()
        optimizer.step()
    assert_close(model.state_dict(), before)


def test_a_loaded_bundle_leaves_the_memory_alone(tmp_path):
    dynamo_xla.export(
        torch.nn.Linear(4, 4), (torch.ones(1, 4),), tmp_path / "b", platforms=["cuda"]
    )
    taken = run_python(f"""
        import torch, dynamo_xla
        free = torch.cuda.mem_get_info()[0]
        dynamo_xla.load({str(tmp_path / "b")!r}, device="cuda")(torch.ones(1, 4))
        print(free - torch.cuda.mem_get_info()[0])
    """)
    assert int(taken) < 2**31


@pytest.mark.parametrize(
    "command",
    [["tests.conformance", "--slice=150", "--dtype=float32"], ["tests.fuzz", "--count=150"]],
)
def test_instruments(command):
    line = [sys.executable, "-m", *command, "--device=cuda"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
