"""Bad data raises as in eager, from inside the one execution, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F

import dynamo_xla
from tests.helpers import assert_close, on_xla, xla

TABLE = torch.arange(18.0).view(6, 3)
LOOKUPS = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "embedding_bag": lambda i: F.embedding_bag(i[None], TABLE),
    "index": lambda i: TABLE[i],
    "index_select": lambda i: TABLE.index_select(0, i),
    "gather": lambda i: TABLE[:, 0].gather(0, i),
    "take": lambda i: TABLE[:2].take(i),
    "index_put": lambda i: TABLE.index_put((i,), torch.tensor(0.0)),
    "index_add": lambda i: TABLE.index_add(0, i, TABLE[:2]),
    "index_copy": lambda i: TABLE.index_copy(0, i, TABLE[:2]),
    "index_fill": lambda i: TABLE.index_fill(0, i, 1.0),
    "scatter_add": lambda i: TABLE[:, 0].scatter_add(0, i, TABLE[:2, 0]),
    "cross_entropy": lambda i: F.cross_entropy(TABLE.T[:2], i),
    "one_hot": lambda i: F.one_hot(i, 6),
    "multi_margin_loss": lambda i: F.multi_margin_loss(TABLE.T[:2], i),
    "floor_divide": lambda i: 12 // (i - 6),
    "remainder": lambda i: i % (i + 2),
    "binary_cross_entropy": lambda i: F.binary_cross_entropy(i / 5, TABLE[0, :2]),
    "inv": lambda i: torch.linalg.inv(torch.diag(i - 6.0)),
    "cholesky": lambda i: torch.linalg.cholesky(torch.diag(i + 1.0)),
}


def outcome(function, indices):
    try:
        return function(torch.tensor(indices))
    except (IndexError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("name", LOOKUPS)
def test_it_raises_exactly_where_eager_does(name):
    compiled, cases = xla(LOOKUPS[name]), ([5, 0], [1, 6], [1, -2], [1, -7], [2**32, 1], [5, 0])
    expected = [outcome(LOOKUPS[name], indices) for indices in cases]
    assert any(isinstance(each, type) for each in expected)
    with on_xla(executions=len(cases), compiles=1):
        actual = [outcome(compiled, indices) for indices in cases]
    for ours, eager in zip(actual, expected, strict=True):
        if isinstance(eager, type):
            assert issubclass(ours, eager)
        else:
            assert_close(ours, eager)


def test_the_error_names_the_op_the_value_and_the_line():
    def function(ids):
        return F.embedding(ids, TABLE) + 1

    with pytest.raises(IndexError) as caught:
        xla(function)(torch.tensor([1, 17]))
    message = str(caught.value)
    assert "aten.embedding.default: index 17 is out of bounds for size 6" in message
    assert "test_data_errors.py" in message and "F.embedding(ids, TABLE) + 1" in message


def test_an_error_leaves_every_updated_input_as_it_was():
    def function(total, cache, position, ids):
        total.add_(1)
        cache.index_copy_(0, position, TABLE[:1] + total[0])
        cache[0] += 1
        return F.embedding(ids, cache)

    def rows_only(cache, position, ids):
        return F.embedding(ids, cache.index_copy_(0, position, TABLE[1:2] * position))

    state = [torch.zeros(4), torch.zeros(6, 3)]
    for compiled, args in ((xla(function), state), (xla(rows_only), state[1:])):
        compiled(*args, torch.tensor([1]), torch.tensor([0]))
        before = [tensor.clone() for tensor in state]
        for position, ids in ([2], [9]), ([9], [0]):
            with pytest.raises(IndexError):
                compiled(*args, torch.tensor(position), torch.tensor(ids))
        assert_close(state, before, rtol=0, atol=0)
        assert compiled(*args, torch.tensor([2]), torch.tensor([2])).any()


def test_a_check_of_a_whole_tensor_stays_in_the_graph():
    @dynamo_xla.compile(full_graph=True)
    def count(x):
        torch._check_tensor_all(x > 0)
        return x.add_(1)

    good, bad = torch.ones(3), torch.tensor([1.0, -1.0, 1.0])
    with on_xla(executions=1):
        assert count(good).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="Expected cond to be True"):
        count(bad)
    assert bad.tolist() == [1, -1, 1]
