"""Compiling for an H100 with XLA's whole GPU compiler, on a machine that has none.

`scripts/versions --session h100` runs these. The graphs are traced on CPU tensors.
"""

import importlib.util
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import dynamo_xla
from dynamo_xla import devices
from dynamo_xla.compiling import compiler
from dynamo_xla.frontend import select_placement
from dynamo_xla.graph import placement
from tests.helpers import ROOT

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax[cuda13]"
)


class Compiled(Exception):
    """Ends the call: the executable cannot run here."""


class CompilingOnly(placement.OnCuda):
    def launcher(self, source):
        raise Compiled(compiler.lower(source, self.device)[0].compile(self.target.compiler_options))


@pytest.fixture
def for_h100(monkeypatch):
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()
    description = (ROOT / "tests" / "data" / "h100.txtpb").read_text()
    topology = xla_bridge._topology_factories["cuda"](
        "", target_config=description, topology="1x1x1"
    )
    device = devices.Device(topology._make_compile_only_devices()[0])
    monkeypatch.setattr(select_placement, "for_cpu_tensors", lambda options: CompilingOnly(device))

    def compile(function, *args):
        torch._dynamo.reset()
        with pytest.raises(Compiled) as caught:
            dynamo_xla.compile(function, full_graph=True)(*args)
        return caught.value.args[0]

    return compile


def flash(q, k, v):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]


def dropping(q, k, v):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.1, True)[0]


def masked(q, k, v):
    bias = torch.where(k[:, :1, None, :, 0] > -1, 0, -torch.inf).to(q.dtype)
    bias = bias.expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)[0]


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(512)
        self.inward, self.outward = nn.Linear(512, 3 * 512), nn.Linear(512, 512)

    def forward(self, x):
        q, k, v = self.inward(self.norm(x)).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        return x + self.outward(self.attend(q, k, v).transpose(1, 2).flatten(2))


def tokens(length):
    return torch.zeros(2, length, 512, dtype=torch.bfloat16)


def step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss


@torch.no_grad()
@pytest.mark.parametrize("attend, call", [(flash, "Softmax"), (masked, "ScaleBiasSoftmax")])
def test_a_transformer_calls_fused_attention(for_h100, attend, call):
    assert f"__cudnn$fmha{call}" in for_h100(Block(attend).bfloat16(), tokens(256)).as_text()


@pytest.mark.parametrize("attend", [flash, dropping])
def test_a_whole_step_donates_all_and_its_scratch_is_linear_in_length(for_h100, attend):
    model = Block(attend).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    short, long = (for_h100(step, model, optimizer, tokens(n)) for n in (8192, 32768))
    short_memory, long_memory = short.memory_analysis(), long.memory_analysis()
    assert long_memory.temp_size_in_bytes < 4.5 * short_memory.temp_size_in_bytes
    # Weights, two moments and gradients; all that is not donated is the table of the results.
    assert long_memory.alias_size_in_bytes >= 4 * sum(p.nbytes for p in model.parameters())
    assert long_memory.output_size_in_bytes - long_memory.alias_size_in_bytes < 1024
    assert ("__cudnn$fmhaSoftmaxBackward" in long.as_text()) == (attend is flash)


@pytest.mark.parametrize("allow_tf32", [True, False])
def test_a_convolutional_net_follows_cudnns_switch(for_h100, allow_tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allow_tf32)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    text = for_h100(step, model, optimizer, torch.zeros(4, 8, 32, 32)).as_text()
    calls = [line for line in text.splitlines() if "__cudnn$conv" in line]
    assert len(calls) == 5 and all(("highest" in line) != allow_tf32 for line in calls)


@torch.no_grad()
def test_a_float8_product_is_not_widened(for_h100):
    def product(x, y, scale):
        return F.gelu(aten._scaled_mm(x, y.T, scale, scale, out_dtype=torch.bfloat16))

    x = torch.zeros(4096, 4096, dtype=torch.float8_e4m3fn)
    text = for_h100(product, x, x.clone(), torch.ones(())).as_text()
    types = dict(re.findall(r"%(\S+) = (\w+)\[", text))
    factors = re.findall(r"(?:dot|custom-call)\(%([^,]+), %([^,)]+)", text)
    assert [[types[name] for name in pair] for pair in factors] == [["f8e4m3fn"] * 2]


def masked_step(for_h100, length):
    model = Block(masked).bfloat16()
    return for_h100(step, model, torch.optim.SGD(model.parameters()), tokens(length)).as_text()


def test_masked_attention_computes_no_gradient_for_its_mask(for_h100):
    (call,) = [
        x
        for x in masked_step(for_h100, 256).splitlines()
        if "SoftmaxBackward" in x and "custom-call(" in x
    ]
    results = call.partition("custom-call(")[0]
    assert results.count("bf16[") == 3 and "256,256]" not in results


def test_attention_avoids_cudnn_where_torch_would_or_should(for_h100):
    assert "SoftmaxBackward" not in masked_step(for_h100, 192)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.no_grad():
        assert "__cudnn$fmha" not in for_h100(Block(flash).bfloat16(), tokens(256)).as_text()


@torch.no_grad()
def test_a_16_bit_matmul_writes_16_bits(for_h100):
    text = for_h100(nn.Linear(512, 4096).bfloat16(), tokens(2048)).as_text()
    products = re.findall(r"= \(?(\w+)\[.* (?:dot|custom-call)\(", text)
    assert products and set(products) == {"bf16"}
