"""Starting and stopping the server."""

import asyncio
import dataclasses
import gc
import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from dynamo_xla import metrics
from dynamo_xla.gc_tuning import collecting_rarely
from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.http.app import App
from dynamo_xla.serving.http.connections import close_stalled
from dynamo_xla.serving.settings import Settings
from dynamo_xla.serving.telemetry import Telemetry

log = logging.getLogger("dynamo_xla.serving")


def serve(load: Callable[[], Model], settings: Settings, host: str, port: int) -> int:
    """Serve until SIGTERM or Ctrl-C, finish the accepted requests, and return the exit status."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    listener, app = _listen(host, port), App(settings, telemetry := Telemetry())
    config = uvicorn.Config(
        app.app(),
        log_config=None,  # its own would close every handler that the process has
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=math.ceil(settings.timeout) + 1,
    )
    server = uvicorn.Server(config)

    def stop(number: int, frame: object) -> None:
        if not app.ready:
            os._exit(0)  # nothing has been accepted, and an import or a compile cannot be unwound
        server.force_exit = server.should_exit and number == signal.SIGINT
        server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    shown_host = f"[{host}]" if ":" in host else host
    http = threading.Thread(
        target=_answer_requests, args=(server, listener, settings.timeout), name="http"
    )
    http.start()
    log.info("Listening on http://%s:%d", shown_host, listener.getsockname()[1])
    try:
        with collecting_rarely():
            _load_and_compile(load, app, settings, telemetry)
        app.ready = True
        log.info("Waited %s", metrics.snapshot().waits())
        log.info("Ready: serving %s", app.service.name)
        http.join()
    finally:
        server.should_exit = True
        http.join()
        if app.service:
            app.service.stop()
    return 0


def _load_and_compile(
    load: Callable[[], Model], app: App, settings: Settings, telemetry: Telemetry
) -> None:
    model = load()
    # Only now: these import JAX, which takes seconds.
    from dynamo_xla.runtime.memory import allocator
    from dynamo_xla.serving.service import Service

    named = dataclasses.replace(settings, name=settings.name or model.name)
    app.service = Service(model, named, telemetry)
    app.service.warm_up()
    # Or Python would let requests' garbage pile up, and then stall them all to walk the graphs.
    if metrics.total.tracing_seconds:
        gc.collect()
    gc.freeze()
    allocator.trim_heap()


def _answer_requests(server: uvicorn.Server, listener: socket.socket, timeout: float) -> None:
    async def run() -> None:
        watch = asyncio.create_task(close_stalled(server.server_state.connections, timeout))
        await server.serve([listener])
        watch.cancel()

    asyncio.run(run())


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ModelError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port."
        ) from None
    # Headers and body are written apart; Nagle's algorithm would hold the second back.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
