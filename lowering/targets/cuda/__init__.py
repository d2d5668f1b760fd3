"""NVIDIA GPUs. Every op takes its portable rule."""

from dynamo_xla.lowering.target import Target

CUDA = Target("cuda", has_tf32=True)
