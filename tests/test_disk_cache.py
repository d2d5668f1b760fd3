import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dynamo_xla
from dynamo_xla import metrics
from dynamo_xla.cli import main
from dynamo_xla.compiling import disk_cache as cache
from tests.helpers import ROOT, assert_close, check, on_xla, run_python, xla


def run(factor=2):
    """A compile from scratch. Returns XLA's compiles and the disk's hits."""
    torch._dynamo.reset()
    metrics.reset()
    with on_xla():
        assert_close(xla(lambda x: x * factor)(torch.ones(3)), torch.full((3,), float(factor)))
    return metrics.snapshot().compiles, metrics.snapshot().disk_hits


def test_a_second_compile_hits_and_another_program_does_not(disk_cache):
    assert [run(2), run(2), run(3)] == [(1, 0), (0, 1), (1, 0)]
    assert stat.S_IMODE(os.stat(disk_cache).st_mode) == 0o700


@pytest.mark.slow
def test_linear_algebra_and_checks_work_from_a_warm_cache_in_fresh_processes(disk_cache):
    code = """
        import torch, dynamo_xla
        solve = torch.compile(lambda a: torch.linalg.cholesky(a).sum(), backend="xla")
        assert solve(torch.eye(3) * 4) == 6
        try:
            solve(-torch.eye(3))
        except torch.linalg.LinAlgError:
            print(dynamo_xla.metrics.snapshot().compiles, dynamo_xla.metrics.snapshot().disk_hits)
    """
    assert [run_python(code).split() for _ in range(2)] == [["1", "0"], ["0", "1"]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-100],
        lambda data, other: data[:500] + bytes([data[500] ^ 1]) + data[501:],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["truncated", "corrupt", "empty", "foreign"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(disk_cache, damage):
    run(2), run(3)
    (entry, _), (other, _) = cache.entries(cache.EXECUTABLE)
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert [run(2), run(2)] == [(1, 0), (0, 1)]


def test_nothing_is_loaded_from_a_folder_that_others_can_write(disk_cache):
    run()
    os.chmod(disk_cache, 0o777)
    with pytest.warns(dynamo_xla.XlaWarning, match="other users can write"):
        assert run() == (1, 0)


def test_a_full_disk_is_one_warning(disk_cache, monkeypatch):
    def no_space(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", no_space)
    with pytest.warns(dynamo_xla.XlaWarning, match="No space left") as caught:
        run(2), run(3)
    assert sum(w.category is dynamo_xla.XlaWarning for w in caught) == 1
    assert not os.listdir(disk_cache)


def test_the_least_recently_used_entries_go_at_the_size_limit(disk_cache, monkeypatch):
    monkeypatch.setenv("DYNAMO_XLA_CACHE_SIZE_MB", "1")
    for age, key in enumerate("abc"):
        cache.store(key, {}, bytes(300_000))
        os.utime(Path(disk_cache, f"{key}.xla"), (age, age))
    assert cache.load("a") is not None
    cache.store("d", {}, bytes(300_000))
    assert {path.stem for path, _ in cache.entries(cache.EXECUTABLE)} == set("acd")


@pytest.mark.slow
def test_processes_share_the_folder(disk_cache):
    code = (
        "from dynamo_xla.compiling import disk_cache as c\n"
        "for i in range(300):\n"
        "    c.store('k', i, bytes([i % 256]) * 50000)\n"
        "    number, data = c.load('k')\n"
        "    assert data == bytes([number % 256]) * 50000"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]


def test_the_command_shows_and_clears_only_its_own_files(disk_cache, capsys):
    run()
    Path(disk_cache, "notes.txt").write_text("mine")
    assert main(["cache"]) == 0 and "Executables: 1" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and os.listdir(disk_cache) == ["notes.txt"]


@pytest.mark.slow
def test_threads_follow_torchs_setting():
    code = """
        import os, torch
        torch.set_num_threads(1)
        torch.compile(lambda x: x @ x, backend="xla")(torch.ones(64, 64))
        names = [open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")]
        print(sum("XLAEigen" in name for name in names))
    """
    assert run_python(code).strip() == "1"


def test_a_warm_cache_follows_a_patch_to_what_torchs_own_python_calls(disk_cache, monkeypatch):
    def normalise(x):
        return torch.nn.functional.layer_norm(x, (8,))

    x = torch.randn(4, 8)
    before = check(normalise, x)
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "layer_norm", lambda x, *settings: x * 3)
    assert not torch.allclose(check(normalise, x), before)
