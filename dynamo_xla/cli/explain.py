"""`dynamo-xla explain`: reporting a model's graphs, breaks and fallbacks."""

import argparse

import torch

from dynamo_xla import progress
from dynamo_xla.cli.common import load_module
from dynamo_xla.diagnostics.explaining import explain_call


def main(arguments: argparse.Namespace) -> int:
    model = load_module(arguments)
    with torch.no_grad(), progress.stage(f"compiling {model.name}"):
        explanation = explain_call(model.function, (), model.inputs, check=arguments.check)
    print(explanation)
    if arguments.html:
        arguments.html.write_text(explanation.to_html(), encoding="utf-8")
        print(f"\nWrote {arguments.html}")
    return 0 if explanation.divergence is None else 1
