"""The examples in docs/ run, and so do the ways of installing that the docs give."""

import os
import socket
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT, pretrained


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(name, *arguments, **settings):
    return run(sys.executable, ROOT / "docs" / "examples" / f"{name}.py", *arguments, **settings)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("train_digits", "Executions:   176"),
        ("troubleshooting", "after: 1 executables"),
        ("tiny_backend", "match eager: {'compiles': 4, 'executions': 4, 'aten.erf"),
        ("add_an_op", "Fallbacks:    0"),
        ("tensor_parallel", "The loss went from"),
    ],
)
@pytest.mark.slow
def test_example(name, printed):
    assert printed in example(name)


@pytest.mark.slow
def test_data_parallel():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    script, loopback = (
        ROOT / "docs/examples/data_parallel.py",
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (
        run(sys.executable, "-m", "torch.distributed.run", *flags, script, env=loopback).count(
            "the loss went"
        )
        == 2
    )


@pytest.mark.slow
@pytest.mark.download
def test_chat():
    model = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Paris" in example("chat", model, input="What is the capital of France?\n")


@pytest.mark.slow
def test_ray_serve():
    assert "2 replicas answered 64 requests" in example("ray_serve")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_from_another_directory(source, tmp_path):
    """The dependencies come from this environment, whose own dynamo-xla is left out."""
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--no-deps", requirement)
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "dynamo_xla/py.typed").exists() and (
        packages / "dynamo_xla/lowering/ops"
    ).is_dir()
    assert "match eager" in run(tmp_path / "venv/bin/dynamo-xla", "run", cwd=tmp_path)
