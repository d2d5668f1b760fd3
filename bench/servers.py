"""Starting a server as a process of its own, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import openai
import psutil

OURS = sys.executable, "-m", "dynamo_xla", "serve"


class Running(NamedTuple):
    client: openai.OpenAI
    seconds_to_ready: float
    process: psutil.Process
    log: Path


@contextlib.contextmanager
def server(command: Sequence[str], folder: Path) -> Iterator[Running]:
    """Its log, and our disk cache, are in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, url, started = folder / f"{port}.log", f"http://127.0.0.1:{port}", time.perf_counter()
    environment = os.environ | {"DYNAMO_XLA_CACHE_DIR": str(folder / "cache")}
    line = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as file,
        subprocess.Popen(line, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            while not _answers(f"{url}/health"):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text()[-3000:])
                time.sleep(0.1)
            seconds = time.perf_counter() - started
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
            yield Running(client, seconds, psutil.Process(process.pid), log)
        finally:
            process.kill()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url).close()
    except OSError:
        return False
    return True
