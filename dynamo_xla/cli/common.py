"""What the subcommands share."""

import argparse
import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from torch import nn

from dynamo_xla.diagnostics import debug_log  # noqa: F401  # it listens from its import on
from dynamo_xla.model import Model, ModelError
from dynamo_xla.models.loader import load_model


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    """A spinner with the time so far, on a terminal only."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        bar.add_task(doing)
        yield


def load_module(arguments: argparse.Namespace) -> Model:
    model = load_model(arguments.model, trust_remote_code=arguments.trust_remote_code)
    if not isinstance(model.function, nn.Module):
        raise ModelError(
            f"{arguments.model} is a bundle, and `{arguments.command}` needs the model itself."
        )
    return model
