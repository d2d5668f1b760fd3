"""The command line's flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}")
        return value

    return number


def _sizes(text: str) -> list[int]:
    try:
        return sorted({_number(int, 1)(part) for part in text.split(",")})
    except ValueError:
        raise argparse.ArgumentTypeError("must be whole numbers with commas: 16,64,256") from None


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="dynamo-xla", description="Run PyTorch models on XLA.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *, needs_model: bool = True) -> Callable[..., Any]:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        forms = "a Hugging Face id, a model folder, or file.py:factory"
        forms += ", a GGUF file, a LoRA adapter or a bundle" if name == "serve" else ""
        forms += "" if needs_model else " (default: a small built-in GPT)"
        add("model", metavar="MODEL", nargs=None if needs_model else "?", help=forms)
        add("--trust-remote-code", action="store_true", help="run code that comes with the model")
        return add

    add = command(
        "run", "Compile a model, check it against eager, and time both.", needs_model=False
    )
    add("--freeze", action="store_true", help="fold and repack the weights")

    add = command("explain", "Report a model's graphs, breaks and fallbacks.", needs_model=False)
    add("--html", type=Path, metavar="FILE", help="also write the report as one page")
    add("--check", action="store_true", help="name the first op that differs from eager")

    add = command("export", "Write a model as a StableHLO bundle.")
    add("path", type=Path, metavar="PATH", help="a folder, or FILE.mlir for plain StableHLO")
    add("--static", action="store_true", help="fix the batch size and length at the example's")
    add("--platform", action="append", choices=["cpu", "cuda", "rocm", "tpu"], help="may repeat")

    add = command("serve", "Serve a model over HTTP. DYNAMO_XLA_API_KEY sets a bearer token.")
    default = " (default: %(default)s)"
    add("--name", help="the model's name in URLs (default: from MODEL)")
    add("--host", default="127.0.0.1", help=default)
    add("--port", type=_number(int, 0, 65535), default=8000, help=f"0 picks a free one{default}")
    add("--backend", choices=["xla", "eager", "inductor"], default="xla", help=default)
    add("--device", help="one of JAX's, such as cuda, cuda:1 or tpu (default: the CPU)")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, help="auto is the checkpoint's (default: float32)")
    add("--quantize", choices=["int8", "int4"], help="of linear layers and embeddings")
    add("--slots", type=_number(int, 1), default=8, help=f"texts generated at a time{default}")
    add("--context", type=_number(int, 8), help="tokens per slot (default: all that fit)")
    add("--cache-mb", type=_number(float, 0.001), default=2048, help=f"for all slots{default}")
    add("--share-prefixes", action="store_true", help="let all clients reuse each other's prompts")
    add("--no-speculation", action="store_true", help="never guess tokens from the text so far")
    ways = ["check", "trust", "refuse"]
    add("--token-ids", choices=ways, default="check", help=f"as input to embeddings{default}")
    add("--max-batch", type=_number(int, 1), default=16, help=f"rows per execution{default}")
    add("--max-wait-ms", type=_number(float, 0), default=0, help=f"to fill a batch{default}")
    add("--lengths", type=_sizes, help="sequence buckets (default: 16,32,... to the model's limit)")
    add("--max-queue", type=_number(int, 1), default=256, help=f"requests at a time{default}")
    add("--max-body-mb", type=_number(float, 0.001), default=64, help=default)
    add("--timeout", type=_number(float, 0.001), default=60, help=f"seconds per request{default}")
    add("--no-freeze", action="store_true", help="do not keep repacked copies of the weights")

    cache = commands.add_parser("cache", help="Show or clear the disk cache.")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    return top
