"""A volume as a batch of images. XLA:CPU's own convolution of three axes is four times slower."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from dynamo_xla.lowering.ops.convolution import Window
from dynamo_xla.lowering.targets.cpu.layouts import materialize


def images(x: Array, kernel: Sequence[int], window: Window) -> Array:
    """For each plane of the result, the planes that it reads, side by side as channels."""
    stride, pad, dilation = window.stride[0], window.padding[0], window.dilation[0]
    count = window.counts(x.shape[1:-1], kernel)[0]
    x = materialize(jnp.pad(x, [(0, 0), (pad, pad), (0, 0), (0, 0), (0, 0)]))
    planes = [x[:, tap * dilation :: stride][:, :count] for tap in range(kernel[0])]
    return merged(materialize(jnp.concatenate(planes, -1)))


def merged(volumes: Array) -> Array:
    return volumes.reshape(-1, *volumes.shape[2:])


def flat_weight(weight: Array) -> Array:
    return weight.swapaxes(1, 2).reshape(len(weight), -1, *weight.shape[3:])


def deep_weight(flat: Array, depth: int) -> Array:
    return flat.reshape(len(flat), depth, -1, *flat.shape[2:]).swapaxes(1, 2)


def flat_window(window: Window) -> Window:
    by_axis = "stride", "padding", "dilation", "output_padding"
    return dataclasses.replace(window, **{name: getattr(window, name)[1:] for name in by_axis})
