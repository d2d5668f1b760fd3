"""Starting and stopping the server."""

import logging
import signal
import socket
import threading

import uvicorn

from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving import protocol
from dynamo_xla.serving.app import Service
from dynamo_xla.serving.settings import Settings

log = logging.getLogger("dynamo_xla.serving")


def serve(model: Model, settings: Settings, host: str, port: int) -> int:
    """Serve until SIGTERM or Ctrl-C, finish the accepted requests, and return the exit status."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    service = Service(model, settings)
    listener = _listen(host, port)
    config = uvicorn.Config(service.app(), log_level="warning", access_log=False, lifespan="off")
    server, failures = uvicorn.Server(config), []

    def run_model() -> None:
        try:
            service.engine.warm_up(lambda: server.should_exit)
            _require_protocol_types(service)
            service.ready = not server.should_exit
            if service.ready:
                log.info("Ready: serving %s", settings.name)
            service.batcher.work()
        except Exception as error:  # raised again below, on the main thread
            failures.append(error)
            server.should_exit = True

    def stop(*signal_and_frame: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has shut down, which would end us with status 143.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    shown_host = f"[{host}]" if ":" in host else host
    log.info("Listening on http://%s:%d", shown_host, listener.getsockname()[1])
    worker = threading.Thread(target=run_model, name="model")
    worker.start()
    try:
        server.run([listener])
    finally:
        service.batcher.stop()
        worker.join()
    if failures:
        raise failures[0]
    return 0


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


def _require_protocol_types(service: Service) -> None:
    for name, spec in (service.engine.inputs | service.engine.outputs).items():
        if spec.dtype not in protocol.DATATYPES:
            raise ModelError(f"{name} is {spec.dtype}, which the protocol cannot carry.")
