"""Run benchmark suites, print their tables, and add their results to a JSON file."""

import argparse
import importlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from bench import chart, report
from bench.processes import ROOT

SUITES = [
    "kernels",
    "zoo",
    "zoo_peers",
    "zoo_bfloat16",
    "layers",
    "forms",
    "narrow",
    "inference",
    "startup",
    "dispatch",
    "generation",
    "training",
    "scaling",
    "shapes",
    "eager_mode",
    "data_parallel",
    "serving",
    "chat",
    "padding",
]
_BY_CASE = (
    *("zoo", "zoo_peers", "zoo_bfloat16", "layers", "forms"),
    *("padding", "scaling", "startup", "chat"),
)


def _tables(suite: str, results: dict[str, Any]) -> str:
    return "\n\n".join(getattr(report, suite)(results[suite]))


def _write_docs(results: dict[str, Any]) -> None:
    page = ROOT / "docs" / "performance.md"
    marked = rf"(<!-- ({'|'.join(results)}) -->\n).*?(<!-- end -->)"
    page.write_text(
        re.sub(
            marked,
            lambda m: f"{m[1]}{_tables(m[2], results)}\n{m[3]}",
            page.read_text(),
            flags=re.S,
        )
    )
    chart.draw(results["inference"], ROOT / "docs" / "images" / "inference.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(SUITES)}"
    )
    parser.add_argument("--json", type=Path, default=ROOT / "bench" / "results.json")
    parser.add_argument(
        "--docs", action="store_true", help="run nothing; write the results into docs/"
    )
    parser.add_argument("--device", default="cpu", help="cuda runs the GPU's own suite instead")
    parser.add_argument(
        "--only", help=f"measure again the cases with this in their name, of {', '.join(_BY_CASE)}"
    )
    arguments = parser.parse_args()
    if arguments.only and not (arguments.suites and set(arguments.suites) <= set(_BY_CASE)):
        parser.error(f"--only needs suites among {', '.join(_BY_CASE)}")
    on_gpu = arguments.device != "cpu"
    if on_gpu and (arguments.suites or not torch.cuda.is_available()):
        parser.error("--device takes no suites, and needs a GPU that torch can use")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    results = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    if arguments.docs:
        _write_docs(results)
        return
    for suite in ["accelerator"] if on_gpu else arguments.suites or SUITES:
        run = importlib.import_module(f"bench.{suite}").run
        if arguments.only:
            results[suite] = results.get(suite, {}) | run(arguments.only)
        else:
            results[suite] = run(arguments.device) if on_gpu else run()
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        print(
            f"## {suite}",
            report.statistics(results[suite]),
            _tables(suite, results),
            "",
            sep="\n\n",
            flush=True,
        )


main()
