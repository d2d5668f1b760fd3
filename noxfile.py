"""The supported pairs of torch and JAX. Each gets an installed copy, outside the checkout."""

import shutil
from pathlib import Path

import nox
import platformdirs

nox.options.default_venv_backend = "uv"
nox.options.reuse_existing_virtualenvs = True
nox.options.envdir = str(platformdirs.user_cache_path("dynamo-xla-versions"))
nox.options.sessions = ["versions"]

#: Python, torch and jax. The last is what `pip install .` gives on that Python.
PAIRS = {
    "oldest": ("3.12", "2.11", "0.11"),
    "newest": ("3.13", "2.16", "0.12"),
    "python311": ("3.11", "2.16", "0.10"),
}
_CONTRACT = [
    *("tests/test_compat.py", "tests/test_workarounds.py", "tests/test_architecture.py"),
    "tests/test_control_flow.py::test_a_loop_over_a_few_numbers",
    "tests/test_denormals.py",
    "tests/test_export.py::test_bundles_from_the_oldest_and_the_newest_jax_load_without_its_deserialiser",
    "tests/test_export.py::test_the_checked_in_version_1_bundle_loads",
    "tests/test_kernel_rules.py::test_the_profile_names_op_line_and_kernel",
    "tests/test_kernels.py::test_the_structures_are_those_of_jaxlibs_header",
    "tests/test_memory.py::test_a_result_that_is_a_view_and_the_same_one_detached",
    "tests/test_row_independence.py::test_rows_that_stay_apart",
    "tests/test_training_step.py::test_forms_of_a_step",
    "tests/test_training_step.py::test_state_is_updated_in_place",
]
_PYTEST = "python", "-m", "pytest", "-q", "--numprocesses=2", "--dist=worksteal"


def _on(*names: str) -> list[nox.param]:
    return [nox.param(*PAIRS[name], id=name) for name in names]


def _install(session: nox.Session, torch: str, jax: str, *others: str) -> None:
    """Afterwards the session is in a folder that has the tests and docs, but not the source."""
    pins = f"torch=={torch}.*", f"jax=={jax}.*"
    # uv installs no bytecode. If none may be kept, each of the tests' processes compiles torch.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    shutil.rmtree("build", ignore_errors=True)  # setuptools would ship the stale files in it
    session.install("--reinstall-package=dynamo-xla", ".[quick]", *pins, *others)
    folder = Path(session.create_tmp()).resolve() / "work"
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("tests", "docs"):
        shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "constraints.txt", "README.md"):
        shutil.copy(name, folder)
    session.chdir(folder)


def _run_a_model(session: nox.Session) -> None:
    printed = session.run("dynamo-xla", "run", "microsoft/resnet-50", silent=True) or ""
    session.log(printed)
    if "match eager" not in printed or " 0 fallbacks" not in printed:
        session.error("ResNet-50 did not run wholly on XLA with eager's result")


@nox.session
@nox.parametrize("python,torch,jax", _on(*PAIRS))
def versions(session: nox.Session, torch: str, jax: str) -> None:
    """The quick tests, a slice of the conformance run, and the command line."""
    _install(session, torch, jax)
    _run_a_model(session)
    session.run("python", "-m", "tests.conformance", "--recorded", "--slice=40", "--jobs=2")
    session.run(*_PYTEST, "-m", "not slow", *session.posargs)


@nox.session
@nox.parametrize("python,torch,jax", _on("oldest", "newest"))
def contract(session: nox.Session, torch: str, jax: str) -> None:
    """For CI: what torch and JAX must keep to, a pretrained model, and whole training steps."""
    _install(session, torch, jax)
    _run_a_model(session)
    session.run(*_PYTEST, *_CONTRACT)


@nox.session
@nox.parametrize("python,torch,jax", _on("oldest"))
def h100(session: nox.Session, torch: str, jax: str) -> None:
    """Compiles for an H100 with no GPU at hand."""
    _install(session, torch, jax, f"jax[cuda13]=={jax}.*")
    session.run("python", "-m", "pytest", "-q", "tests/test_h100.py", env={"JAX_PLATFORMS": "cpu"})


@nox.session
@nox.parametrize("python,torch,jax", _on("oldest"))
def gpu(session: nox.Session, torch: str, jax: str) -> None:
    """The tests on CUDA tensors. They skip on a machine with no GPU."""
    _install(session, torch, jax, f"jax[cuda13]=={jax}.*")
    session.run("python", "-m", "pytest", "-q", "tests/test_on_gpu.py", *session.posargs)
