"""A fixed slice of the fuzzer, and proof that it would notice a fault."""

import subprocess
import sys

import jax.numpy as jnp
import pytest
import torch

import dynamo_xla
from dynamo_xla.lowering import registry
from tests import padding_helpers
from tests.fuzz import judge, programs
from tests.helpers import ROOT


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs_equal_eager(first):
    verdicts = {seed: judge.judge(programs.grow(seed)) for seed in range(first, first + 10)}
    assert [
        (seed, v) for seed, v in verdicts.items() if v[0] in (judge.WRONG, judge.FELL_BACK)
    ] == []
    assert sum(verdict == judge.AGREES for verdict, _ in verdicts.values()) >= 7


def test_a_faulty_rule_is_found_and_shrunk_to_its_line(monkeypatch):
    monkeypatch.setattr(registry, "_external", {})
    dynamo_xla.register_lowering(torch.ops.aten.flip)(lambda x, dims: jnp.roll(x, 1, dims[0]))
    inputs = tuple(programs.Input(f"x{n}", (2, 65), "float32", n, "stepped") for n in range(2))
    lines = "t0 = x0 + x1", "x1.mul_(2)", "t1 = x1.flip(1)", "t2 = t0.sum()"
    program = programs.Program(programs.INFERENCE, inputs, lines, ("t1", "t2"))
    assert judge.judge(program)[0] == judge.WRONG
    small = judge.shrink(program)
    assert small.lines == ("t1 = x1.flip(1)",)
    assert [(each.shape, each.layout) for each in small.inputs] == [((2, 3), "dense")]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    ["--kind=spoiled", *(f"--kind=sized --route={each}" for each in padding_helpers.ROUTES[1:])],
)
def test_a_slice_of_the_generated_samples(arguments):
    line = [sys.executable, "-m", "tests.conformance", "--slice=10", *arguments.split()]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert "10 passed, 0 failed" in done.stdout, done.stdout + done.stderr
