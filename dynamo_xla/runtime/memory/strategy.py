"""What the launcher asks of a memory strategy. One is made for each executable."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from torch import Tensor

from dynamo_xla.devices import Device
from dynamo_xla.executable import Executable, Output, Signature
from dynamo_xla.layout import Layout


class Strategy(abc.ABC):
    def __init__(self, device: Device, executable: Executable, signature: Signature) -> None:
        self.device, self.executable, self.signature = device, executable, signature
        #: Whether a call holds the device's `state_lock`, and signals, from start to end.
        self.takes_turns = bool(signature.updated)

    @abc.abstractmethod
    def bind(self, tensors: Sequence[Tensor]) -> list[jax.Array]:
        """An array for each tensor. XLA consumes those of the updated ones."""

    @abc.abstractmethod
    def bind_scalars(self, values: Sequence[Any]) -> list[jax.Array]: ...

    @abc.abstractmethod
    def bind_seed(self, seed: int) -> jax.Array: ...

    def wait_for(self, results: Sequence[jax.Array]) -> None:
        jax.block_until_ready(results)

    @abc.abstractmethod
    def write_back(
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], results: Sequence[jax.Array]
    ) -> None:
        """Give the updated tensors their new values, which lead the results."""

    def abandon(  # noqa: B027  # nothing is lost where torch has the memory
        self, tensors: Sequence[Tensor], arrays: Sequence[jax.Array], error: Exception
    ) -> None:
        """XLA has failed, and may have freed the arrays of the updated tensors."""

    def failure(self, result: jax.Array) -> Sequence[int]:
        """`[code, value]`."""
        return np.asarray(result).tolist()

    @abc.abstractmethod
    def wrap(self, results: Sequence[jax.Array]) -> list[Tensor]:
        """The outputs, which lead the results."""


def with_strides(stored: Tensor, output: Output, layout: Layout) -> Tensor:
    """Give a dense result the shape and strides that eager's has."""
    if layout.dense:
        return stored.as_strided_(output.shape, output.strides)
    spread = stored.new_empty_strided(output.shape, output.strides)
    layout.stored_view(spread).copy_(stored)
    return spread
