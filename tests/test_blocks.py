"""GGUF's quantised blocks: their packing, their kernel and their ops, against the gguf library."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from dynamo_xla import block_formats
from dynamo_xla.block_formats import FORMATS
from dynamo_xla.kernels import codegen, isa, launch
from dynamo_xla.kernels.block_matmul import block_matmul
from dynamo_xla.lowering.ops.blocks import block_embedding, block_linear
from tests.helpers import assert_close, on_xla, xla
from tests.kernel_harness import SETS, guarded_launches
from tests.tiny_models import random_blocks


def weight_of(name, outputs, blocks, generator):
    """Packed, and as the library dequantises it."""
    rows = random_blocks(name, outputs, blocks, generator)
    wide = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    return block_formats.packed(rows, FORMATS[name]), wide


@pytest.mark.parametrize("name", FORMATS)
def test_packing_keeps_the_values_and_the_size(name):
    packed, wide = weight_of(name, 48, 3, np.random.default_rng(0))
    assert packed.nbytes == 48 * 3 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    np.testing.assert_allclose(block_formats.dequantized(packed, FORMATS[name]), wide, 1e-6, 1e-7)


@pytest.mark.parametrize("instruction_set", SETS, ids=lambda each: each.name)
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel(name, instruction_set):
    generator, form = np.random.default_rng(len(name) + instruction_set.lanes), FORMATS[name]
    with guarded_launches(instruction_set, generator):
        for rows in (1, *generator.integers(2, [9, 140])):
            outputs, blocks = map(int, generator.integers(1, [500, 6]))
            packed, wide = weight_of(name, outputs, blocks, generator)
            x = generator.standard_normal((rows, blocks * form.size), np.float32)
            x[0, : form.group] = generator.choice([-1, 1])  # the largest sums of integers
            if rows > 2:
                x[1, -1], x[2, : form.group] = generator.choice([np.nan, np.inf]), 0
            with np.errstate(invalid="ignore"):
                expected = block_formats.rounded_activations(x, form).astype(float) @ wide.T
            actual = block_matmul(jnp.asarray(x), jnp.asarray(packed), name, outputs, np.float32)
            np.testing.assert_allclose(actual, expected, atol=2e-5 * np.nanmax(abs(expected)))


@pytest.mark.parametrize(
    ("instruction_set", "instruction"),
    [(isa.AVX512_VNNI, "vpdpbusd"), (isa.AVX512, "pmaddubs.w.512"), (isa.NEON, "mul")],
    ids=lambda each: getattr(each, "name", ""),
)
def test_the_kernel_compiles_for_other_processors(monkeypatch, instruction_set, instruction):
    variants = []
    monkeypatch.setattr(isa, "current", lambda: instruction_set)
    monkeypatch.setattr(launch, "custom_call", lambda variant, *_: variants.append(variant) or [0])
    packed, _ = weight_of("Q8_0", 16, 1, np.random.default_rng(0))
    block_matmul(jnp.ones((2, 32), np.float32), jnp.asarray(packed), "Q8_0", 16, np.float32)
    assert instruction in str(module := variants[0].module())
    assert codegen.object_file(module, instruction_set).startswith(b"\x7fELF")


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K"])
def test_the_ops(monkeypatch, name, kernels):
    monkeypatch.setattr(launch, "variants", {})
    packed, wide = map(torch.tensor, weight_of(name, 37, 2, np.random.default_rng(1)))
    bias = torch.randn(37)

    def model(ids, x):
        return block_embedding(ids, packed, name, 37), block_linear(
            x, packed, bias, name, 37
        ).relu()

    compiled = xla(model, kernels=kernels)
    for length in (5, 6, 7):  # the last is padded
        ids, x = torch.randint(37, (2, length)), torch.randn(2, length, wide.shape[1])
        rows, y = model(ids, x)
        assert_close(rows, wide[ids])
        assert (y - (x @ wide.T + bias).relu()).norm() < 0.02 * y.norm()
        with on_xla(executions=1):
            assert_close(compiled(ids, x), (rows, y), rtol=0, atol=2e-5 * float(y.max()))
    assert any("block_matmul" in each for each in launch.variants) == kernels
    for run in (model, compiled):
        with pytest.raises(IndexError):
            run(ids + 37, x)
