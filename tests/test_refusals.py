"""What eager refuses, compiled code refuses with the same error."""

import pytest
import torch
import torch.nn.functional as F

import dynamo_xla
from tests.helpers import on_xla, xla

BYTES, IMAGE = torch.arange(6, dtype=torch.uint8), torch.ones(1, 2, 6, 6)
CALLS = {
    "mixed dtypes": lambda: (torch.mm, IMAGE[0, 0], IMAGE[0, 0].double()),
    "integers in a linear layer": lambda: (F.linear, IMAGE.long(), IMAGE[0, 0]),
    "a fill value too large": lambda: (lambda x: x.masked_fill(x > 2, 256), BYTES),
    "a full too large": lambda: (lambda x: torch.full_like(x, 1e6), IMAGE.half()),
    "a pool of integers": lambda: (lambda x: F.adaptive_avg_pool2d(x, 4), IMAGE.int()),
    "a negative power of integers": lambda: (lambda x: x**-2, IMAGE.long()),
    "output padding past the stride": lambda: (
        lambda x: F.conv_transpose2d(x, x.transpose(0, 1), stride=2, output_padding=3),
        IMAGE,
    ),
}


def in_eager_mode(function):
    def run(*args):
        with dynamo_xla.eager_mode():
            return function(*args)

    return run


@pytest.mark.parametrize("wrap", [xla, in_eager_mode])
@pytest.mark.parametrize("name", CALLS)
def test_the_error_is_eagers(name, wrap):
    function, *args = CALLS[name]()
    with pytest.raises(RuntimeError) as expected:
        function(*args)
    with pytest.raises(RuntimeError) as actual:
        wrap(function)(*args)
    assert str(expected.value).splitlines()[0][:25] in str(actual.value)


@pytest.mark.parametrize(
    "function", [lambda x, n: x.masked_fill(x > 2, n * 40), lambda x, n: x.long() ** (6 - n)]
)
def test_a_number_that_changes_is_checked_in_every_call(function):
    compiled = torch.compile(function, backend="xla", dynamic=True)
    with on_xla(executions=2):
        for number in (3, 6):
            assert torch.equal(compiled(BYTES, number), function(BYTES, number))
    with pytest.raises(RuntimeError):
        function(BYTES, 7)
    with pytest.raises(RuntimeError):
        compiled(BYTES, 7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, counts: x.repeat_interleave(counts, output_size=9),
        lambda x, counts: x.as_strided((2, 2), (1, 2), 8) + 1,
    ],
)
def test_a_call_that_only_the_true_tensors_allow_is_not_refused(function):
    x, counts = torch.randn(12)[2:5], torch.tensor([2, 3, 4])
    with on_xla(executions=1):
        assert torch.equal(xla(function)(x, counts), function(x, counts))


def test_counts_and_strides_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError):
        xla(lambda x, n: x.repeat_interleave(n, output_size=9))(BYTES, torch.ones(6).long())
    with pytest.raises(RuntimeError, match="out of bounds"):
        xla(lambda x: x.as_strided((2, 2), (1, 2), 8) + 1)(BYTES)
