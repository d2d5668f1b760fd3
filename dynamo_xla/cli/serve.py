"""`dynamo-xla serve`."""

import argparse
import os

from dynamo_xla.diagnostics import debug_log  # noqa: F401  # it listens from its import on
from dynamo_xla.model import ModelError
from dynamo_xla.models.loader import load_model


def main(arguments: argparse.Namespace) -> int:
    try:
        from dynamo_xla.serving import server
    except ModuleNotFoundError as error:
        raise ModelError(f"{error}. Install dynamo-xla with its `serve` extra.") from None
    from dynamo_xla.serving.settings import Settings

    model = load_model(arguments.model, trust_remote_code=arguments.trust_remote_code)
    name = arguments.name or model.name
    if "/" in name:
        raise ModelError("--name is part of a URL, so it cannot hold a slash.")
    settings = Settings(
        name=name,
        backend=arguments.backend,
        freeze=not arguments.no_freeze,
        max_batch=arguments.max_batch,
        max_wait=arguments.max_wait_ms / 1000,
        lengths=arguments.lengths,
        max_queue=arguments.max_queue,
        max_body=int(arguments.max_body_mb * 2**20),
        timeout=arguments.timeout,
        api_key=os.environ.get("DYNAMO_XLA_API_KEY") or None,
    )
    return server.serve(model, settings, arguments.host, arguments.port)
