"""`dynamo-xla serve`: from the flags to a loaded model and the server's settings."""

import argparse
import functools
import os

from dynamo_xla.model import Model, ModelError
from dynamo_xla.serving.settings import Settings


def main(arguments: argparse.Namespace) -> int:
    try:
        from dynamo_xla.serving import server
    except ModuleNotFoundError as error:
        raise ModelError(f"{error}. Install dynamo-xla with its `serve` extra.") from None
    load = functools.partial(load_model, arguments)
    return server.serve(load, settings_of(arguments), arguments.host, arguments.port)


def settings_of(arguments: argparse.Namespace) -> Settings:
    if "/" in (arguments.name or ""):
        raise ModelError("--name is part of a URL, so it cannot hold a slash.")
    if arguments.device is not None and arguments.backend != "xla":
        raise ModelError("--device is for --backend xla.")
    return Settings(
        name=arguments.name or "",
        backend=arguments.backend,
        device=None if arguments.device == "cpu" else arguments.device,
        freeze=not arguments.no_freeze,
        max_batch=arguments.max_batch,
        max_wait=arguments.max_wait_ms / 1000,
        lengths=arguments.lengths,
        slots=arguments.slots,
        context=arguments.context,
        cache_bytes=arguments.cache_mb * 2**20,
        share_prefixes=arguments.share_prefixes,
        speculates=not arguments.no_speculation,
        token_ids=arguments.token_ids,
        max_queue=arguments.max_queue,
        max_body=int(arguments.max_body_mb * 2**20),
        timeout=arguments.timeout,
        api_key=os.environ.get("DYNAMO_XLA_API_KEY") or None,
    )


def load_model(arguments: argparse.Namespace) -> Model:
    # Imported only now, when the port is open: they take seconds.
    from dynamo_xla import devices
    from dynamo_xla.models.loader import load_for_serving

    device = settings_of(arguments).device
    try:
        if device is not None:
            devices.named(device)
    except RuntimeError as error:
        raise ModelError(str(error)) from None
    return load_for_serving(
        arguments.model,
        trust_remote_code=arguments.trust_remote_code,
        dtype=arguments.dtype,
        quantize=arguments.quantize,
        device=device,
    )
