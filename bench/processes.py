"""Running one measurement in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
_MARK = "RESULT "


def isolated(function: Callable[..., Any], *args: Any, **environment: str) -> Any:
    """Arguments and result pass as JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f; "
        f"print('\\n{_MARK}' + json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(args)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment
    )
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{args} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.rpartition(_MARK)[2])


def processor() -> str:
    """A virtual machine may give two generations one name, so the instruction set is added."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {torch.backends.cpu.get_cpu_capability()}"


def memory_mb() -> dict[str, float]:
    """This process's resident memory, now and at its peak."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        name: int(fields[key].split()[0]) / 1024
        for name, key in (("resident", "VmRSS"), ("peak", "VmHWM"))
    }
