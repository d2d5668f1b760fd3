"""`dynamo-xla export`: writing a model as a bundle."""

import argparse
from typing import Any

import torch

from dynamo_xla import progress
from dynamo_xla.bundle.plain import export_stablehlo
from dynamo_xla.bundle.writing import export_with_task
from dynamo_xla.cli.common import load_module
from dynamo_xla.compat import dynamo
from dynamo_xla.integrations import tasks
from dynamo_xla.model import Model, ModelError


def main(arguments: argparse.Namespace) -> int:
    model = tasks.with_task(load_module(arguments), arguments.trust_remote_code)
    is_plain = arguments.path.suffix == ".mlir"
    if is_plain and arguments.platform:
        raise ModelError("Plain StableHLO is for no one platform. Leave out --platform.")
    platforms, task = arguments.platform or ["cpu"], model.task and tasks.packed(model)
    inputs, shapes = (
        (model.inputs, None) if arguments.static or is_plain else _with_free_sizes(model)
    )
    try:
        with progress.stage(f"exporting {model.name}"):
            if is_plain:
                export_stablehlo(model.function, inputs, arguments.path)
            else:
                export_with_task(model.function, inputs, arguments.path, shapes, platforms, task)
    except (dynamo.UserError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        fix = "" if shapes is None else " If its sizes are fixed, pass --static."
        raise ModelError(f"Cannot export {model.name}: {reason}{fix}") from None
    print(f"Wrote {arguments.path}")
    return 0


def _with_free_sizes(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """Example inputs and `dynamic_shapes` with a symbolic batch, and a symbolic length for text."""
    inputs, shapes = dict(model.inputs), dict.fromkeys(model.inputs)
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=model.max_length)
    for name, tensor in model.tensors.items():
        if tensor.dim():
            inputs[name] = (
                torch.cat([tensor, tensor]) if len(tensor) == 1 else tensor
            )  # 1 stays fixed
            is_text = model.tokenizer is not None and not name.startswith("decoder_")
            shapes[name] = {0: batch, 1: length} if is_text else {0: batch}
    return inputs, shapes
