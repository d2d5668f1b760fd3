"""Adam and AdamW's update of a parameter and its two moments, in place and in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from dynamo_xla.kernels.language import (
    Pointer,
    Value,
    ceil_div,
    minimum,
    sqrt,
    tasks,
    vectors,
    when,
    where,
)
from dynamo_xla.kernels.launch import Number, Result, launch, require_equal

_TASK_ELEMENTS = 1 << 15
#: An element takes about as long as so many multiply-adds.
_ELEMENT_COST = 32


class Coefficients(NamedTuple):
    #: Zero leaves everything as it is.
    is_wanted: Number
    #: The parameter's factor from decoupled weight decay, and its share in the gradient from L2.
    decay: Number
    l2: Number
    mean_share: Number
    square_keep: Number
    square_share: Number
    #: The bias correction of the second moment's root.
    correction: Number
    eps: Number
    step_size: Number


def _adam(
    grad: Pointer,
    numbers: Pointer,
    size: Value,
    parameter: Pointer,
    means: Pointer,
    squares: Pointer,
) -> None:
    h = Coefficients(*(numbers[at] for at in range(len(Coefficients._fields))))
    is_near = h.mean_share < 0.5  # `torch.lerp` goes from the nearer end
    share = where(is_near, h.mean_share, h.mean_share - 1.0)
    for (task,) in tasks(ceil_div(size, _TASK_ELEMENTS)):
        first = task * _TASK_ELEMENTS
        with when(h.is_wanted != 0.0):
            for offset, tail in vectors(minimum(size - first, _TASK_ELEMENTS)):
                at = first + offset
                p, g, mean, square = (
                    (x + at).load(tail) for x in (parameter, grad, means, squares)
                )
                g = where(h.l2 == 0.0, g, g + h.l2 * p)
                mean = where(is_near, mean, g) + share * (g - mean)
                square = square * h.square_keep + h.square_share * g * g
                p = p * h.decay - h.step_size * mean / (sqrt(square) * h.correction + h.eps)
                for place, value in ((parameter, p), (means, mean), (squares, square)):
                    (place + at).store(value, tail)


def adam(grad: Array, old: Sequence[Array], coefficients: Coefficients) -> list[Array]:
    """The new parameter, mean and mean square, each in the memory of the `old` one."""
    require_equal(*((x.shape, grad.shape) for x in old))
    numbers = jnp.stack([jnp.asarray(each).astype(np.float32) for each in coefficients])
    results = (Result(x.shape, x.dtype, overwrites=x) for x in old)
    return launch(_adam, grad, numbers, grad.size, *results, work=grad.size * _ELEMENT_COST)
