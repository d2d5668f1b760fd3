import copy

import pytest
import torch
from torch import nn

import dynamo_xla
from dynamo_xla import bucketed
from tests.helpers import assert_close, gradients, on_xla


class MaskedMean(nn.Module):
    """Its width equals a bucket, which must not be taken for the padded length."""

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
        for length in (8, 5, 1, 11, 16, 7):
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


def test_pad_values_two_named_dimensions_and_given_output_dimensions():
    padded = bucketed(
        lambda x: (x.amax(1), x * 2),
        {"x": {0: "rows", -1: "columns"}},
        sizes={"rows": [4], "columns": [4, 8]},
        pad_values={"x": -torch.inf},
        output_dims={0: {0: "rows"}, 1: {0: "rows", 1: "columns"}},
    )
    x = -torch.rand(3, 3)
    with on_xla(executions=1):
        assert_close(padded(x), (x.amax(1), x * 2))


def test_padding_that_changes_the_result_is_warned_of():
    with pytest.warns(dynamo_xla.XlaWarning, match="padding changes"):
        bucketed(lambda x: x.mean(), {"x": {0: "rows"}}, sizes=[8])(torch.ones(3))


def test_mistakes_get_clear_errors():
    padded = bucketed(MaskedMean(), DIMS, sizes=[8, 16])
    with pytest.raises(ValueError, match="x has length 17, but the largest bucket is 16"):
        padded(**inputs(17))
    with pytest.raises(ValueError, match="'length' is 4 in mask, but 5"):
        padded(inputs(5)["x"], inputs(4)["extras"])
    with pytest.raises(ValueError, match="output_dims"):
        bucketed(lambda x: x[::2] * 2, {"x": {0: "rows"}}, sizes=[8])(torch.ones(3))
    with pytest.raises(ValueError, match="positive whole numbers"):
        bucketed(MaskedMean(), DIMS, sizes=[])
