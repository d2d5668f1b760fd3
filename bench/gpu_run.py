"""python -m bench.gpu_run FOLDER: the GPU's tests and then its benchmark, within a time limit.

The most important come first, and each result is in FOLDER as soon as it exists. Nothing is
installed or downloaded: wheels of any missing packages can be given, and are unpacked for the run.
"""

import argparse
import configparser
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
#: Of the time: for the tests, and kept back for timing a group of workloads that have compiled.
_TEST_SHARE, _TIMING_SECONDS = 0.35, 30
#: So many workloads compile side by side. They are then timed one at a time.
_GROUP = 3
_PYTEST = sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/test_on_gpu.py"


def _make_importable(scratch: Path, wheels: Sequence[Path]) -> None:
    """For child processes: this checkout with its entry points, and the wheels."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    (info := scratch / "dynamo_xla-0.dist-info").mkdir()
    (info / "METADATA").write_text(
        f"Name: dynamo-xla\nVersion: {settings['metadata']['version']}\n"
    )
    backends = settings["options.entry_points"]["torch_dynamo_backends"]
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]{backends}\n")
    paths = ROOT, scratch, *filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, paths)), PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1"
    )


@contextlib.contextmanager
def _started(command: Sequence[str], log: Path, **pipes: Any) -> Iterator[subprocess.Popen[str]]:
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file} | pipes
        with subprocess.Popen(
            command, cwd=ROOT, text=True, start_new_session=True, **streams
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):  # with its compiling children
                    os.killpg(process.pid, signal.SIGKILL)


def _passes(selection: str, log: Path, deadline: float) -> bool:
    with (
        _started([*_PYTEST, "-k", selection], log) as process,
        contextlib.suppress(subprocess.TimeoutExpired),
    ):
        # Without a GPU all are skipped, which pytest also calls a success.
        return process.wait(deadline - time.monotonic()) == 0 and " PASSED" in log.read_text()
    return False


def _next_result(process: subprocess.Popen[str], deadline: float) -> Any:
    """None if the process ends, or the time does, first."""
    assert process.stdout is not None
    is_there = select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
    return json.loads(process.stdout.readline() or "null") if is_there else None


def _measured(numbers: range, folder: Path, device: str, deadline: float) -> Iterator[Any]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        ready = []
        commands = {
            n: [
                sys.executable,
                "-m",
                __spec__.name,
                str(folder),
                f"--device={device}",
                f"--worker={n}",
            ]
            for n in numbers
        }
        workers = [
            stack.enter_context(_started(x, folder / f"workload-{n}.log", **pipes))
            for n, x in commands.items()
        ]
        for worker in workers:
            if _next_result(worker, deadline - _TIMING_SECONDS):
                ready.append(worker)
            else:  # it must not disturb the timings
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
        for worker in ready:
            print(file=worker.stdin, flush=True)
            yield from filter(None, [_next_result(worker, deadline)])


def _work(number: int, device: str) -> None:
    """Compile one workload, and time it when a line arrives."""
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    import torch

    from bench import accelerator

    for name in [*accelerator.WORKLOADS][number:][:1]:
        result = accelerator.measure(name, device, lambda: print("true", file=channel) or input())
        card = torch.cuda.get_device_name(device) if device != "cpu" else device
        print(json.dumps([card, name, result]), file=channel)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_run", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--wheels", type=Path, nargs="*", default=[], metavar="FILE")
    parser.add_argument("--seconds", type=float, default=520, help="default: %(default)s")
    parser.add_argument(
        "--workloads", type=int, default=9, help="default: %(default)s, which is all"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    given, started = parser.parse_args(), time.monotonic()
    if given.worker is not None:
        _work(given.worker, given.device)
        return 0
    (folder := given.folder.resolve()).mkdir(parents=True, exist_ok=True)
    deadline, results = started + given.seconds, dict[str, Any](workloads={})

    def save(**news: Any) -> None:
        results.update(news)
        (folder / "results.json").write_text(json.dumps({"accelerator": results}, indent=1))

    with tempfile.TemporaryDirectory() as scratch:
        _make_importable(Path(scratch), given.wheels)
        save(
            tests=_passes(
                "not instruments", folder / "tests.log", started + _TEST_SHARE * given.seconds
            )
        )
        for first in range(0, given.workloads, _GROUP):
            group = range(first, min(first + _GROUP, given.workloads))
            for card, name, result in _measured(group, folder, given.device, deadline):
                save(card=card, workloads=results["workloads"] | {name: result})
        save(instruments=_passes("instruments", folder / "instruments.log", deadline))
    print(
        f"Tests {'passed' if results['tests'] else 'did not pass'}. "
        f"Timed {len(results['workloads'])} workloads. See {folder}."
    )
    return 0 if results["tests"] and results["workloads"] else 1


if __name__ == "__main__":
    sys.exit(main())
