"""Whether XLA still has each fault, in plain JAX. When one is fixed, record `fixed_in`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dynamo_xla import devices
from dynamo_xla.compiling import xla_options
from dynamo_xla.lowering.targets.cpu.target import REORDERING
from dynamo_xla.lowering.workaround import WORKAROUNDS
from tests.helpers import ROOT

F32 = np.float32


def run(function, *args):
    with jax.enable_x64(True):
        compiled = jax.jit(function).lower(*args).compile(xla_options.accepted(devices.own_cpu()))
        return np.asarray(compiled(*args))


def with_nan():
    x = np.ones((8, 8192), F32)
    x[0, 0] = np.nan
    return x


def shifted_write(x):
    y = x + 1
    return y.at[1:].set(y[:-1])[None]


def angle_of_zeros(x):
    zero = ((x > 0) ^ (x > 0)).astype(F32)
    return jnp.arctan2(zero, zero)


def long_product_is_wrong():
    turn, points = (
        np.stack([np.eye(3, dtype=F32)] * 2),
        np.arange(6 * 33_000, dtype=F32).reshape(2, -1, 3) % 7,
    )
    return (run(lambda a, b: ((a @ b.mT) ** 2).sum(1), turn, points) != (points**2).sum(2)).any()


def bytes_saturate():
    return (
        run(lambda x: x.max(0) + np.uint8(77), np.full((3, 16385, 2), 200, np.uint8)) != 21
    ).any()


def high_rank_crashes():
    code = (
        "import numpy as np; from tests.test_workarounds import run\n"
        "x = np.ones((2, 1, 3, 2, 8, 8, 8), np.float32)\n"
        "print('ready', flush=True); run(lambda a, b: (a * b).sum(3), x, x)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, timeout=300)
    assert b"ready" in done.stdout, done.stderr
    return done.returncode < 0


def loop_reads_too_late():
    def overwrite(x):
        return x * 0 + 2, lax.scan(lambda total, row: (total * row,) * 2, jnp.ones(3), x)[1]

    x = jnp.full((2, 3), 3.0)
    return (
        jax.jit(overwrite, donate_argnums=0).lower(x).compile({REORDERING: True})(x)[1][0, 0] != 3
    )


def barrier_in_a_loop_fails():
    def step(_, x):
        return lax.optimization_barrier(x * x) + 1

    try:
        run(lambda x: lax.fori_loop(0, 3, step, x), F32([1, 2]))
    except jax.errors.JaxRuntimeError as error:
        assert "opt-barrier" in str(error)
        return True
    return False


def bits_change():
    """Whether a broadcast changes them too depends on the processor."""
    bits = np.array([-1, -100, 32700], np.int16)
    joined = run(lambda x: jnp.concatenate([x, x]), bits.view(jnp.bfloat16))
    return (joined.view(np.int16)[:3] != bits).any()


RAMP = np.arange(5000, dtype=F32)
SHOWS_FAULT = {
    "reduce_minmax_keeping_nan": lambda: run(lambda x: x.max(1), with_nan())[0] == 1,
    "maximum_keeping_nan": lambda: run(lambda x: jnp.maximum(x, 0).sum(1), with_nan())[0] > 0,
    "max_pool_keeping_nan": lambda: (
        run(
            lambda x: lax.reduce_window(x, F32(-np.inf), lax.max, (2, 2), (2, 2), "VALID"),
            with_nan(),
        )[0, 0]
        == 1
    ),
    "rounded_to_bfloat16": lambda: (
        run(
            lambda x: (x * 1.01).astype(jnp.bfloat16).astype(F32).sum(1),
            np.full((8, 4096), 89, F32),
        )[0]
        != 90 * 4096
    ),
    "values_apart_from_their_target": lambda: (
        run(shifted_write, RAMP[:128].reshape(8, 16))[0, 1:] != RAMP[1:113].reshape(7, 16)
    ).any(),
    "atan2_of_zeros": lambda: np.isnan(run(angle_of_zeros, RAMP[:3])).any(),
    "operands_hidden_from_algebra": lambda: (
        run(lambda x: (x + 2.0**23) - 2.0**23, F32(0.3)) != 0
        or np.isfinite(run(lambda x: jnp.log(jnp.exp(x)), F32(130)))
        or np.isfinite(run(lambda x: jnp.sqrt(x * x), F32(1e30)))
    ),
    "zero_that_is_added": lambda: np.signbit(run(lambda x: x + 0.0, F32(-0.0))),
    "mask_that_multiplies": lambda: (
        run(lambda x, m: x * m.astype(F32), F32([np.nan] * 2), np.array([False] * 2))[0] == 0
    ),
    "multiply_with_wraparound": lambda: not run(lambda x: x * x < 0, np.int32([50_000] * 2))[0],
    "abs_with_wraparound": lambda: not run(lambda x: jnp.abs(x) < 0, np.int8([-128] * 2))[0],
    "division_without_reciprocal": lambda: (run(lambda x: x / 41, RAMP) != RAMP / F32(41)).any(),
    "no_ynnpack_at_high_rank": high_rank_crashes,
    "matmul_apart_from_reduction": long_product_is_wrong,
    "bytes_that_wrap_around": bytes_saturate,
    "copies_around_small_loops": loop_reads_too_late,
    "loops_with_barriers_stay_loops": barrier_in_a_loop_fails,
    "bfloat16_moved_as_bits": bits_change,
}


@pytest.mark.parametrize("name", WORKAROUNDS)
def test_xla_has_the_fault_just_where_it_is_said_to(name):
    assert bool(SHOWS_FAULT[name]()) == WORKAROUNDS[name].is_needed


def test_the_docs_list_each_with_its_report_and_versions():
    page = (ROOT / "docs/xla-workarounds.md").read_text()
    rows = {line.split("`")[1]: line for line in page.splitlines() if line.startswith("| `")}
    assert rows.keys() == WORKAROUNDS.keys()
    for name, each in WORKAROUNDS.items():
        versions = f"before {'.'.join(map(str, each.fixed_in))}" if each.fixed_in else "all"
        assert f"| {versions} |" in rows[name] and (each.report or "") in rows[name]
