import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.runtime.staleness import copies_of
from tests.helpers import assert_close, on_xla, xla


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(32, 4))
    model(torch.randn(4, 3, 9, 9) * 3 + 1)  # moves the running statistics
    return model.eval()


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_batch_norm_is_folded_and_weights_stay_out_of_the_executable():
    x, models = torch.randn(2, 3, 9, 9), [network(), network()]
    with on_xla(executions=4, compiles=1):
        for model in models * 2:
            assert_close(xla(model, freeze=True)(x), model(x))
    (graph,) = dynamo_xla.explain(dynamo_xla.compile(models[0], freeze=True), x).graphs
    assert "batch_norm" not in graph.aten and "convolution" in graph.aten


def test_visible_writes_refold_and_refresh_covers_the_rest():
    model, x = network(), torch.randn(2, 3, 9, 9)
    compiled = xla(model, freeze=True)
    compiled(x)
    for write in (
        lambda: model.load_state_dict(network().state_dict()),
        lambda: model[1].running_var.mul_(3),
        lambda: model.load_state_dict(network().state_dict(), assign=True),
    ):
        write()
        assert_close(compiled(x), model(x))
    frozen = compiled(x)
    model[0].weight.data.mul_(2)
    assert_close(compiled(x), frozen)
    dynamo_xla.refresh(model)
    assert_close(compiled(x), model(x))
    assert metrics.snapshot().compiles == 1


def test_constants_fold_but_outputs_stay_the_callers_own():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    compiled = dynamo_xla.compile(lambda x: (layer(x), layer.bias * 2), freeze=True)
    x = torch.randn(64, 4)
    with on_xla(executions=2):
        compiled(x)[1].zero_()
        assert_close(compiled(x), (layer(x), layer.bias * 2))
    assert "_weight_norm_interface.default" not in dynamo_xla.explain(compiled, x).graphs[0].aten


def test_a_deleted_model_frees_its_frozen_weights():
    model = network()
    xla(model, freeze=True)(torch.randn(2, 3, 9, 9))
    (_, frozen), *_ = copies_of(model[0].weight).values()
    alive = StorageWeakRef(frozen.untyped_storage())
    del model, frozen, _
    gc.collect()
    assert alive.expired()


def test_it_is_refused_where_gradients_are_needed():
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        dynamo_xla.compile(network(), freeze=True)(torch.randn(2, 3, 9, 9))


@pytest.mark.parametrize("fused", [False, True])
def test_training_in_eager_refolds(fused):
    model, x = network(), torch.randn(2, 3, 9, 9)
    compiled = xla(model, freeze=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
    with on_xla(executions=3, compiles=1):
        compiled(x)
        with torch.enable_grad():
            model(x).square().mean().backward()
        optimizer.step()
        assert_close(compiled(x), model(x))
        model.train()(x * 3 + 2)  # only the running statistics change
        assert_close(compiled.eval()(x), model.eval()(x))


def test_narrow_weights_are_not_kept_widened():
    layer = nn.Module()
    layer.register_buffer("codes", torch.randint(-9, 9, (64, 64), dtype=torch.int8))
    x = torch.randn(64, 64)
    with on_xla(executions=1):
        assert_close(
            xla(lambda x: x @ layer.codes.float(), freeze=True)(x), x @ layer.codes.float()
        )
    assert not getattr(layer.codes.untyped_storage(), "_xla_copies", None)
