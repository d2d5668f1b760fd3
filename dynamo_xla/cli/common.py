"""What the subcommands share."""

import argparse

from torch import nn

from dynamo_xla.diagnostics import debug_log  # noqa: F401  # it listens from its import on
from dynamo_xla.model import Model, ModelError
from dynamo_xla.models.loader import load_model


def load_module(arguments: argparse.Namespace) -> Model:
    model = load_model(arguments.model, trust_remote_code=arguments.trust_remote_code)
    if not isinstance(model.function, nn.Module):
        raise ModelError(
            f"{arguments.model} is a bundle, and `{arguments.command}` needs the model itself."
        )
    return model
