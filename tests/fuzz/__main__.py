"""python -m tests.fuzz: judge the programs of a range of seeds."""

import argparse
import functools
import logging
import os
import sys
import time
from collections import Counter

import torch._dynamo  # noqa: F401  # imported once, ahead of the forks

import dynamo_xla.backend  # noqa: F401
from tests import hardware, padding_helpers, workers
from tests.fuzz import judge, programs


def _verdict(routes, seed):
    route = routes[seed % len(routes)]
    program = programs.grow(seed)
    verdict, detail = judge.judge(program, route)
    if verdict == judge.WRONG:
        program = judge.shrink(program, lambda each: judge.judge(each, route)[0] == judge.WRONG)
        detail = f"{route}: {judge.judge(program, route)[1]}\n{program}"
    return verdict, detail


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="processes that judge at once")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--verbose", action="store_true", help="show all that do not simply agree")
    parser.add_argument(
        "--route", action="append", choices=padding_helpers.ROUTES, help="default: all in turn"
    )
    parser.add_argument("--device", default="cpu", help="of the tensors, such as cuda")
    parser.add_argument("--kernels", action="store_true", help="use them for ops of any size")
    arguments = parser.parse_args()
    if arguments.kernels:
        hardware.use_kernels_at_any_size()
    hardware.use(arguments.device)
    os.environ["DYNAMO_XLA_CACHE_SIZE_MB"] = "0"
    logging.disable(logging.ERROR)
    counts, started = Counter(), time.monotonic()
    seeds = range(arguments.first, arguments.first + arguments.count)
    verdict_on = functools.partial(_verdict, arguments.route or padding_helpers.ROUTES)
    for seed, result in workers.in_forks(verdict_on, seeds, arguments.jobs, cases_per_worker=500):
        verdict, detail = result or (judge.WRONG, "the process crashed or hung")
        counts[verdict] += 1
        differs = verdict in (judge.WRONG, judge.TORCH_DIFFERS)
        if differs or (arguments.verbose and verdict != judge.AGREES):
            print(f"seed {seed}: {verdict}: {detail}\n", flush=True)
        if time.monotonic() - started > arguments.minutes * 60:
            break
    print(f"{dict(counts)} in {time.monotonic() - started:.0f} s")
    print(f"fuzz: {counts.total() - counts[judge.WRONG]} passed, {counts[judge.WRONG]} failed")
    return 1 if counts[judge.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
