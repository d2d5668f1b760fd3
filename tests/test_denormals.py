"""Denormals are kept on a jaxlib that can keep them, and flushed alike by all threads on others."""

import pytest
import torch

from dynamo_xla.lowering.targets.cpu.target import KEEPS_DENORMALS
from tests.helpers import assert_close, on_xla, xla

TINY = 2.0**-130
#: Large enough that XLA's pool and a kernel's helpers take a share.
LARGE = 512, 1024
FUNCTIONS = {
    "pointwise": lambda x: x * TINY,
    "sum": lambda x: (x * TINY).sum(1),
    "matmul": lambda x: (x * 2.0**-70) @ (x.T * 2.0**-70),
    "softmax": lambda x: (x * torch.arange(x.shape[1]).clamp(max=1) * -88).softmax(1)[:, 1:],
}


@pytest.mark.parametrize("shape", [(2, 3), LARGE])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_denormal_results(name, shape):
    function, x = FUNCTIONS[name], torch.ones(shape)
    expected, compiled = function(x), xla(function)
    assert expected.all()
    with on_xla():
        for _ in range(5):
            wanted = expected if KEEPS_DENORMALS else torch.zeros_like(expected)
            assert_close(compiled(x), wanted, rtol=1e-4, atol=0)


def test_the_logarithm_of_a_denormal_probability():
    with on_xla():
        actual = xla(lambda x: -x.softmax(0).log())(torch.tensor([0.0, -88.0]))
    assert_close(actual, torch.tensor([0, 88 if KEEPS_DENORMALS else torch.inf]).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_approximated_functions_around_the_smallest_normal(dtype):
    def function(x, exponent):
        return x.log(), x.log2(), x.log10(), x.rsqrt(), x.frexp(), exponent.exp()

    powers = torch.arange(-12 if KEEPS_DENORMALS else 1, 40, dtype=dtype)
    x = torch.finfo(dtype).tiny * 2**powers * (1 + torch.rand_like(powers))
    with on_xla():
        assert_close(xla(function)(x, x.log()), function(x, x.log()), rtol=1e-3, atol=0)
