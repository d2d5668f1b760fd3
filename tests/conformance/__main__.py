"""python -m tests.conformance: run, resume or report."""

import argparse
import functools
import json
import logging
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests import hardware, padding_helpers, workers
from tests.conformance import cases, errors, judge, optimizers, report, verdicts
from tests.helpers import ROOT


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("--op", action="append", help="one entry, such as div.floor_rounding")
    parser.add_argument("--dtype", action="append", choices=cases.DTYPES)
    parser.add_argument("--slice", type=int, metavar="N", help="N cases, chosen by --seed")
    parser.add_argument("--seed", default="0", help="any text, such as a commit's hash")
    parser.add_argument("--kind", action="append", choices=report.KINDS)
    parser.add_argument("--recorded", action="store_true", help="only cases in verdicts.json")
    parser.add_argument("--record", action="store_true", help="write the verdicts to that file")
    parser.add_argument("--jobs", type=int, default=1, help="processes that judge at once")
    parser.add_argument("--samples", type=int, help="per entry (default: 12 in float32, else 3)")
    parser.add_argument("--results", type=Path, help="a JSON Lines file to resume and add to")
    parser.add_argument("--retry", action="append", default=[], help="rerun cases with a verdict")
    parser.add_argument(
        "--table", choices=["own", "portable", "xla2"], default="own", help="whose rules"
    )
    parser.add_argument("--warm", action="store_true", help="judge again from the disk cache")
    parser.add_argument(
        "--route",
        choices=padding_helpers.ROUTES,
        default=padding_helpers.STATIC,
        help="of the sizes",
    )
    parser.add_argument("--page", type=Path, help="write the op-support page here")
    parser.add_argument("--device", default="cpu", help="of the tensors, such as cuda")
    parser.add_argument("--kernels", action="store_true", help="use them for ops of any size")
    arguments = parser.parse_args()
    if arguments.kernels:
        hardware.use_kernels_at_any_size()
    hardware.use(arguments.device)
    if unknown := set(arguments.op or ()) - cases.entries().keys():
        parser.error(f"no such entry: {', '.join(sorted(unknown))}")
    return arguments


def _choose_table(table):
    if table == "xla2":
        import dynamo_xla

        dynamo_xla.use_torch_xla2(prefer=True)
    if table == "portable":
        from dynamo_xla.lowering import targets

        del targets.BY_PLATFORM["cpu"]


def _verdict(arguments, case):
    samples = arguments.samples or (12 if case[1] == "float32" else 3)
    if arguments.route != padding_helpers.STATIC:
        return judge.judge(*case, arguments.samples or 3, arguments.route)
    return (_judge_twice if arguments.warm else _judge)(*case, samples)


def _judge(name, dtype, samples):
    judges = {
        "errors": errors.judge_errors,
        "spoiled": errors.judge_spoiled,
        "optimizer": optimizers.judge_optimizer,
    }
    return judges.get(cases.kind_of(name), judge.judge)(name, dtype, samples)


def _judge_twice(*case):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DYNAMO_XLA_CACHE_DIR=folder, DYNAMO_XLA_CACHE_SIZE_MB="100")
        cold, warm = _judge(*case), _judge(*case)
    return cold if cold[0] == warm[0] else (judge.WRONG, f"{cold}, but when warm {warm}")


def main():
    arguments = _arguments()
    os.environ["DYNAMO_XLA_CACHE_SIZE_MB"] = "0"
    logging.disable(logging.ERROR)
    recorded = verdicts.recorded()
    usual = [kind for kind in report.KINDS if arguments.op or kind not in cases.GENERATED]
    kinds = arguments.kind or (
        usual if arguments.op or arguments.route == padding_helpers.STATIC else ["op", "module"]
    )
    selected = [
        (name, dtype)
        for name, dtype in cases.all_cases()
        if name in (arguments.op or [name]) and dtype in (arguments.dtype or [dtype])
        if cases.kind_of(name) in kinds
        if not arguments.recorded or (name, dtype) in recorded
    ]
    if arguments.slice:
        selected = random.Random(arguments.seed).sample(
            selected, min(arguments.slice, len(selected))
        )
    results = report.read(arguments.results)
    todo = [c for c in selected if c not in results or results[c][0] in arguments.retry]
    started = time.monotonic()
    judge_one = functools.partial(_verdict, arguments)
    start = functools.partial(_choose_table, arguments.table)
    for case, verdict in workers.in_forks(judge_one, todo, arguments.jobs, start):
        verdict = verdict or (judge.WRONG, "the process crashed or hung")
        results[case] = verdict
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps([*case, *verdict, round(time.monotonic() - started)]), file=file)
        if verdict[0] == judge.WRONG or arguments.op:
            print(*case, *verdict, sep="  ", flush=True)
    results = {case: results[case] for case in selected}
    print(report.summary(results))
    if arguments.page:
        arguments.page.write_text(report.page(results))
    if arguments.record:
        verdicts.record(results)
    failed = {case for case, (verdict, _) in results.items() if verdict == judge.WRONG}
    # Another torch traces and decomposes other ops, and another table has other rules.
    is_usual = (
        arguments.table == "own"
        and arguments.route == padding_helpers.STATIC
        and arguments.device == "cpu"
    )
    if is_usual and not arguments.record and _is_the_pinned_torch():
        for case in results.keys() & recorded.keys() - failed:
            if verdicts.is_worse(results[case][0], than=recorded[case]):
                print(*case, f"was {recorded[case]}, and is now", *results[case], sep="  ")
                failed.add(case)
    print(f"conformance: {len(results) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


def _is_the_pinned_torch():
    pins = (ROOT / "constraints.txt").read_text().split()
    return f"torch=={torch.__version__.partition('+')[0]}" in pins


if __name__ == "__main__":
    sys.exit(main())
