import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import dynamo_xla
from dynamo_xla import metrics

ROOT = Path(__file__).parent.parent


def xla(function, **options):
    return torch.compile(function, backend="xla", options=options or None)


def assert_close(actual, expected, **tolerance):
    """Float32 to 1e-4 relative and 1e-5 absolute; other dtypes to torch's defaults."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for ours, eager in zip(actual, expected, strict=True):
        single = getattr(eager, "dtype", None) in (torch.float32, torch.complex64)
        limits = tolerance or ({"rtol": 1e-4, "atol": 1e-5} if single else {})
        torch.testing.assert_close(ours, eager, equal_nan=True, **limits)


@contextlib.contextmanager
def on_xla(executions=None, compiles=None):
    """Assert that XLA ran the block, and that nothing in it fell back."""
    before = metrics.snapshot()
    yield
    after = metrics.snapshot()
    assert after.fallbacks == before.fallbacks
    ran = after.executions - before.executions
    assert ran > 0 if executions is None else ran == executions, f"{ran} executions"
    if compiles is not None:
        compiled = after.compiles - before.compiles
        assert compiled == compiles, f"{compiled} compiles"


def copies(tree):
    return tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), tree
    )


def check(function, *args, **tolerance):
    """One execution gives eager's outputs, strides and writes to the inputs."""
    ours, theirs = copies(args), copies(args)
    expected = function(*theirs)
    with on_xla(executions=1):
        actual = xla(function)(*ours)
    assert_close((actual, ours), (expected, theirs), **tolerance)
    for a, e in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(e, torch.Tensor) and e.numel():
            assert all(
                x == y for x, y, n in zip(a.stride(), e.stride(), e.shape, strict=True) if n > 1
            )
    return actual


def gradients(output, inputs):
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)
    return torch.autograd.grad(output, inputs, weights)


def run_python(code, *, timeout=300, **environment):
    """Run a script in a fresh process, and return what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pretrained(name):
    """The folder of a Hugging Face model. Skips the test when the hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        pytest.skip(f"offline, so {name} cannot be downloaded: {type(error).__name__}")


def hlo(function, *args):
    (graph,) = dynamo_xla.explain(function, *args).graphs
    return graph.hlo
