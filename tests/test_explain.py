import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dynamo_xla
from dynamo_xla.diagnostics.explaining import explain_call
from dynamo_xla.lowering import registry
from tests.helpers import assert_close


def in_pieces(x, weight):
    y = torch.special.airy_ai(x @ weight)
    if y.sum() > 0 or "<script>alert(1)</script>":
        y = y + 1
    return y[y > 0].sum()


def test_it_reports_every_piece_in_order_with_its_line():
    report = dynamo_xla.explain(in_pieces, torch.randn(4, 8), torch.randn(8, 16))
    assert [each.op for each in report.fallbacks] == [
        "aten.special_airy_ai.default",
        "aten.nonzero.default",
    ]
    assert [each.where.text[:10] for each in report.breaks] == ["if y.sum()", "return y[y"]
    assert "torch.where" in report.breaks[0].fix
    assert len(report.graphs) == 4 and report.pieces[:2] == [report.graphs[0], report.fallbacks[0]]
    first = report.graphs[0]
    assert (first.flops, first.output_bytes >= 4 * 16 * 4) == (2 * 4 * 8 * 16, True)
    assert "aten.mm" in first.aten and "dot_general" in first.stablehlo and "HloModule" in first.hlo
    assert f'test_explain.py":{in_pieces.__code__.co_firstlineno + 1}' in first.stablehlo
    assert "4 XLA graphs, 2 breaks, 2 fallbacks" in str(report)


def test_the_page_escapes_names_and_source():
    named = dynamo_xla.compile(in_pieces, name="<img src=x>")
    page = dynamo_xla.explain(named, torch.randn(4, 8), torch.randn(8, 16)).to_html()
    assert "&lt;script&gt;alert(1)" in page and "&lt;img src=x&gt;" in page
    assert "<script" not in page and "<img" not in page


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_it_changes_no_weight_gradient_or_random_state(splits, steps_before):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(5, 4)

    def step(x):
        loss = model(x).sum()
        loss.backward()
        if splits:
            print(loss)
        optimizer.step()

    def everything():
        state = optimizer.state_dict()["state"]
        return (
            model.state_dict(),
            [p.grad for p in model.parameters()],
            state,
            torch.get_rng_state(),
        )

    for _ in range(steps_before):
        step(x)
    before = copy.deepcopy(everything())
    assert (len(dynamo_xla.explain(step, x).graphs) > 1) == splits
    assert_close(everything(), before, rtol=0, atol=0)


def test_the_check_names_the_first_op_that_diverges(monkeypatch):
    def function(x):
        return F.dropout(x) + x.sin().tanh().exp()

    x = torch.randn(8)
    assert "Every op agrees" in str(explain_call(function, (x,), {}, check=True))
    monkeypatch.setattr(registry, "_external", {})
    dynamo_xla.register_lowering(torch.ops.aten.tanh.default)(lambda x: x)
    found = explain_call(function, (x,), {}, check=True).divergence
    assert found.op == "aten.tanh.default" and ".tanh()" in found.where.text
