import copy

import pytest
import torch
from torch import nn

from dynamo_xla import bucketed
from tests import padding_helpers
from tests.helpers import assert_close, gradients, on_xla


class MaskedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 8)

    def forward(self, x, extras):
        tokens, mask = self.linear(x), extras["mask"][..., None]
        return {"tokens": tokens, "pooled": (tokens * mask).sum(1) / mask.sum(1)}


DIMS = {"x": {1: "length"}, "mask": {1: "length"}}


def inputs(length):
    return {"x": torch.randn(2, length, 3), "extras": {"mask": torch.ones(2, length)}}


def test_many_lengths_share_few_executables_forward_and_backward():
    model = MaskedMean()
    padded = bucketed(model, DIMS, sizes=[8, 16])
    with on_xla(executions=12, compiles=4):
        for length in (8, 5, 3, 11, 16, 7):
            given = inputs(length)
            actual, expected = padded(given["x"], extras=given["extras"]), model(**given)
            assert_close(actual, expected)
            assert_close(
                *(gradients(out["pooled"], model.linear.weight) for out in (actual, expected))
            )


def test_in_place_on_a_module_and_on_its_copy():
    model, given = MaskedMean(), inputs(5)
    expected = model(**given)
    assert bucketed(model, DIMS, sizes=[8], in_place=True) is model
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.linear.weight), nn.init.zeros_(twin.linear.bias)
    with on_xla(executions=2):
        assert_close(model(**given), expected)
        assert twin(**given)["pooled"].eq(0).all()


def test_two_named_dimensions_need_no_mask():
    def function(x):
        return x.amax(1), x.mean()

    sizes = {"rows": [5], "columns": [7, 11]}
    padded = bucketed(function, {"x": {0: "rows", -1: "columns"}}, sizes=sizes)
    with padding_helpers.poisoned() as seen, on_xla(executions=2, compiles=1):
        for x in (-torch.rand(3, 3), -torch.rand(4, 6)):
            assert_close(padded(x), function(x))
    assert [size.bucket for size in seen] == [5, 7] * 2


def test_mistakes_get_clear_errors():
    with pytest.raises(ValueError, match="None of y is among the inputs"):
        bucketed(lambda x: x * 2, {"y": {0: "rows"}})(torch.ones(3))
    with pytest.raises(ValueError, match="positive whole numbers"):
        bucketed(MaskedMean(), DIMS, sizes=[])
