"""From a model to its runner: from the disk cache, or else by tracing."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dynamo_xla import devices
from dynamo_xla.serving.generate import plan_cache
from dynamo_xla.serving.generate.model_runner import ModelRunner
from dynamo_xla.serving.settings import Settings

log = logging.getLogger("dynamo_xla.serving")


def start_runner(model: Any, files: Sequence[Path], settings: Settings) -> ModelRunner:
    """`files` are those that the model was loaded from. Raises `UnsupportedModel`."""
    device = devices.own_cpu() if settings.device is None else devices.named(settings.device)
    key = plan_cache.key_for(model, files, settings, device)
    if key and (plan := plan_cache.load(key, device)):
        log.info("The steps came from the disk cache")
        runner = ModelRunner(model, plan, device)
    else:
        from dynamo_xla.serving.generate import planning  # only tracing needs the op table

        runner = planning.planned(model, settings, device)
        if key:
            plan_cache.store(key, runner.plan)
    layout = runner.plan.layout
    log.info("The weights take %.0f MB", runner.weight_bytes / 2**20)
    log.info(
        "%d slots of %d tokens take up to %.0f MB",
        layout.slots,
        layout.context,
        layout.nbytes / 2**20,
    )
    return runner
