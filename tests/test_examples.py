"""The examples in docs/ run, and so do the ways of installing that the docs give."""

import inspect
import os
import re
import socket
import subprocess
import sys
import sysconfig

import pytest
import torch

import dynamo_xla
from tests import padding_helpers
from tests.helpers import ROOT, assert_close, on_xla, pretrained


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
        ("jax_solver", "agrees with plain torch: True"),
        ("optax_finetune", "agrees with plain torch: True"),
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


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_reference_has_every_public_name_with_its_arguments_and_an_example():
    page = (ROOT / "docs/api.md").read_text()
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## )", page, re.S | re.M))
    for name in dynamo_xla.__all__:
        value = getattr(dynamo_xla, name)
        if isinstance(value, type) and issubclass(value, Exception):
            assert f"| `{name}` |" in page
            continue
        assert f"dynamo_xla.{name}" in sections[name].partition("```python")[2]
        for argument in inspect.signature(value).parameters if callable(value) else ():
            assert re.search(rf"^\|[^|]*`{argument}[`=]", sections[name], re.M), (name, argument)


@pytest.mark.slow
def test_the_references_examples(tmp_path):
    setup, *examples, distributed = code_blocks("docs/api.md")
    (tmp_path / "examples.py").write_text("\n".join([setup, *examples]))
    run(sys.executable, "examples.py", cwd=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = os.environ | rank | {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "-c", setup + distributed, env=environment)


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_shows():
    (shown,) = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert run(sys.executable, "-c", code_blocks("README.md")[0]) == shown


def test_a_new_op_and_its_padding_rule_take_one_file():
    namespace = {}
    exec(code_blocks("docs/adding-an-op.md")[-1], namespace)
    x, op = torch.randn(3, 5), namespace["peak_gap"]
    with padding_helpers.poisoned() as sizes, on_xla(executions=1):
        assert_close(padding_helpers.compile_padded(lambda x: op(x, 1))(x), op(x, 1))
    assert [(size.bucket, size.static_reason) for size in sizes] == [(7, None)] * 2
