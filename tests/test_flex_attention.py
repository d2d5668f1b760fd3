"""`flex_attention`, beside torch's unfused implementation."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dynamo_xla.lowering.ops import flex_attention as rules
from tests.helpers import assert_close, gradients, on_xla, xla

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.mark.parametrize("block_scores", [1 << 22, 1], ids=["at once", "in blocks"])
@pytest.mark.slow
def test_results_and_gradients_with_buffers_masks_and_shared_heads(block_scores, monkeypatch):
    monkeypatch.setattr(rules, "_BLOCK_SCORES", block_scores)
    # torch allows gradients only on a GPU, but its unfused implementation has them anywhere.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    shapes = (2, 4, 41, 16), (1, 2, 50, 16), (1, 2, 50, 32), (4, 50)
    *qkv, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    document = torch.arange(50) // 15
    mask = flex.create_block_mask(
        lambda b, h, q, k: (document[q] == document[k]) & (q > k), 2, None, 41, 50, "cpu"
    )

    def attend(q, k, v):
        out, extras = flex.flex_attention(
            *(q, k, v, lambda score, b, h, q, k: (score / 3).tanh() * 3 + bias[h, k] * (b + 1)),
            block_mask=mask,
            enable_gqa=True,
            return_aux=flex.AuxRequest(lse=True),
        )
        return torch.cat([out, extras.lse.exp()[..., None]], -1)

    expected = attend(*qkv)
    with on_xla(executions=2):
        actual = xla(attend)(*qkv)
        ours = gradients(actual, leaves)
    for each, eager in zip((actual, *ours), (expected, *gradients(expected, leaves)), strict=True):
        assert_close(each, eager, rtol=1e-4, atol=1e-5 * float(eager.detach().abs().max()))


def test_an_index_out_of_range_in_the_users_function_raises():
    table, x = torch.randn(8), torch.randn(1, 2, 8, 16)

    def attend(x, shift):
        return flex.flex_attention(x, x, x, lambda score, b, h, q, k: score + table[k + shift])

    with on_xla(executions=1):
        assert_close(xla(attend)(x, torch.tensor(0)), attend(x, torch.tensor(0)))
    with pytest.raises(IndexError, match="index 9"):
        xla(attend)(x, torch.tensor(2))
