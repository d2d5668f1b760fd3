"""A warm disk cache spares AOTAutograd's tracing, but only where nothing else could differ."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import dynamo_xla
from dynamo_xla.runtime import disk_cache as cache
from tests.helpers import check, on_xla, run_python, xla

pytestmark = pytest.mark.usefixtures("disk_cache")


def traces(function, *args):
    """Compile from scratch and compare with eager. Returns how often AOTAutograd ran."""
    torch._dynamo.reset()
    before = counters["aot_autograd"]["total"]
    check(function, *args)
    return counters["aot_autograd"]["total"] - before


def assorted(x, index):
    table = torch.tensor([[1.5, -0.0, float("inf")], [2, 3, 4]], dtype=torch.bfloat16)
    first, second = x[..., 1:].split(2, -1)
    grid = torch.arange(6, device="cpu").view(2, 3).t().clone(memory_format=torch.preserve_format)
    return (first * 2j + second).T * 1, table[index] * 2, grid.clamp(max=float("inf")), x.max(0)


def test_every_kind_of_argument_comes_back():
    args = torch.randn(3, 5), torch.tensor([1, 0])
    assert [traces(assorted, *args) for _ in range(2)] == [1, 0]


def test_a_fresh_process_neither_traces_nor_compiles():
    code = """
        import torch, dynamo_xla
        from torch._dynamo.utils import counters
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
        x = torch.randn(2, 3, 8, 8)
        with torch.no_grad():
            for freeze in (False, True):
                torch.testing.assert_close(dynamo_xla.compile(model, freeze=freeze)(x), model(x))
        print(counters["aot_autograd"]["total"], dynamo_xla.metrics.snapshot().compiles)
    """
    assert [run_python(code, PYTHONHASHSEED=seed).split() for seed in "12"] == [
        ["1", "2"],
        ["0", "0"],
    ]


def test_writes_raise_the_version_and_errors_name_the_line():
    def write(x, index):
        x.mul_(2)
        return x[index] + 1

    assert [traces(write, torch.ones(3), torch.tensor([1])) for _ in range(2)] == [1, 0]
    x = torch.ones(3)
    xla(write)(x, torch.tensor([1]))
    assert x._version == 1
    with pytest.raises(IndexError, match=r"test_trace_cache.py:\d+ in write: +return x\[index\]"):
        xla(write)(x, torch.tensor([3]))


def test_an_input_that_is_returned_is_the_same_object():
    def double(x):
        return x.mul_(2), x + 1

    assert [traces(double, torch.ones(3)) for _ in range(2)] == [1, 0]
    x = torch.ones(3)
    assert xla(double)(x)[0] is x


def test_the_inputs_types_and_strides_are_in_the_key():
    def flat(x):
        return x.reshape(-1) + 1

    x = torch.randn(3, 3)
    inputs = [x, x.T, x.double(), torch.randn(3, 4), torch.randn(3, 3)]
    assert [traces(flat, each) for each in inputs] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        torch.inference_mode,
    ],
    ids=["autocast", "attention kernel", "inference mode"],
)
def test_torchs_settings_are_in_the_key(setting):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.ones(1, 2, 4, 8)
    traces(attend, x)
    with setting():
        assert [traces(attend, x) for _ in range(2)] == [1, 0]


def test_code_that_is_not_torchs_is_traced_every_time(monkeypatch):
    for factor in (2, 3):

        @torch.compiler.allow_in_graph
        def opaque(x, factor=factor):
            return x * factor

        assert traces(lambda x, opaque=opaque: opaque(x), torch.ones(3)) == 1
        monkeypatch.setattr(torch.Tensor, "mine", opaque, raising=False)
        assert traces(lambda x: x.mine(), torch.ones(3)) == 1


def test_a_function_that_calls_itself_is_traced_like_any_other():
    @torch.compiler.allow_in_graph
    def doubled(x, times):
        return doubled(x * 2, times - 1) if times else x

    assert traces(lambda x: doubled(x, 2), torch.ones(3)) == 1


def test_graphs_that_need_aotautograds_wrapper_are_not_kept():
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    with on_xla():
        xla(layer)(x).sum().backward()
        xla(lambda x: (x[0], x + 1))(x)
        xla(lambda a, b: a.add_(1) * b)(x[0], x[:2])
        torch.compile(lambda x: x * 2, backend="xla", dynamic=True)(x)
    with pytest.warns(dynamo_xla.XlaWarning):
        xla(lambda x: torch.geqrf(x + 1)[0])(x)
    assert cache.entries(cache.TRACE) == []


def test_a_damaged_trace_is_a_miss():
    args = torch.randn(3, 5), torch.tensor([1, 0])
    traces(assorted, *args)
    ((entry, _),) = cache.entries(cache.TRACE)
    Path(entry).write_bytes(entry.read_bytes().replace(b"aten.mul", b"aten.add"))
    assert [traces(assorted, *args) for _ in range(2)] == [1, 0]


def test_explain_shows_the_same_from_a_kept_trace():
    args = torch.randn(3, 5), torch.tensor([1, 0])
    reports = []
    for _ in range(2):
        torch._dynamo.reset()
        reports.append(dynamo_xla.explain(assorted, *args).graphs[0])
    assert reports[0].aten == reports[1].aten
