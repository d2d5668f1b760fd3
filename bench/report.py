"""The results as Markdown tables."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

from bench.timing import geometric_mean

Results = dict[str, Any]
_TASKS = "inference", "training"
_ZOO_COLUMNS = (
    *("inference over eager", "over Inductor", "step over eager", "over Inductor"),
    *("peak memory over eager's", "executions"),
)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return (
            f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
            if isinstance(value, float)
            else str(value)
        )

    return "\n".join(
        f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


def speed(result: Results, contender: str, over: str = "eager") -> float:
    return result["times"][over]["median"] / result["times"][contender]["median"]


def _mean_speed(results: Iterable[Results], contender: str, over: str) -> str:
    ratios = [speed(each, contender, over) for each in results if over in each["times"]]
    return f"{geometric_mean(ratios):.2f}x {over}" if ratios else f"no figure for {over}"


def statistics(results: Results) -> str:
    """Every timing in full."""

    def timings(path: list[str], value: Any) -> Iterator[list[Any]]:
        if isinstance(value, dict) and "cv" in value:
            yield [
                " / ".join(path),
                *(f"{value[key]:.4g}" for key in ("mean", "median", "p90", "stdev")),
                f"{value['cv']:.0%}",
            ]
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from timings(path + [key] * (key != "times"), item)

    return _table(
        ["ms", "mean", "median", "90th percentile", "standard deviation", "CV"],
        timings([], results),
    )


def kernels(results: Results) -> Iterator[str]:
    def row(name: str, each: Results) -> list[Any]:
        time = each["times"]["kernel"]["median"]
        rate = each["flops"] / time / 1e6
        share = [rate, f"{rate / results['peak']:.0%}"] if rate else ["", ""]
        return [name, time, speed(each, "kernel"), speed(each, "kernel", "xla's own"), *share]

    header = "ms", "speed over eager", "over `kernels=False`", "GFLOP/s", "of the float32 peak"
    yield _table([results["processor"], *header], (row(*pair) for pair in results["cases"].items()))
    yield f"The float32 peak is {results['peak']:.0f} GFLOP/s."


def _by_model(results: Results, contender: str, peers: dict[str, str], title: str) -> str:
    rows: dict[str, list[Any]] = {
        name: [speed(x, contender, peer) if peer in x["times"] else "fails" for peer in peers]
        for name, x in results.items()
    }
    columns = [[x for x in column if x != "fails"] for column in zip(*rows.values(), strict=True)]
    rows["geometric mean"] = [geometric_mean(column) if column else "" for column in columns]
    processors = " and ".join(dict.fromkeys(x["processor"] for x in results.values()))
    header = [processors, *(f"{title} over {name}" for name in peers.values())]
    return _table(header, ([name, *row] for name, row in rows.items()))


def zoo_peers(results: Results) -> Iterator[str]:
    peers = {"eager": "eager", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
    yield _by_model(results, "xla frozen", peers, "`freeze`")


def zoo_bfloat16(results: Results) -> Iterator[str]:
    if results:
        yield _by_model(results, "xla", {"eager": "eager", "inductor": "Inductor"}, "bfloat16")
    else:
        yield "Not measured: `zoo_bfloat16` needs a processor with bfloat16 dot products."


def zoo(results: Results) -> Iterator[str]:
    for half in ("untouched", "tuned"):
        models = {name: each for name, each in results.items() if each["half"] == half}
        if not models:
            continue
        yield f"**The {half} half.** " + " ".join(_zoo_summary(models, task) for task in _TASKS)
        for processor in dict.fromkeys(each["processor"] for each in models.values()):
            on_it = {name: each for name, each in models.items() if each["processor"] == processor}
            rows = [_zoo_row(*pair) for pair in on_it.items()]
            means = [geometric_mean(row[column] for row in rows) for column in range(1, 6)]
            yield _table([processor, *_ZOO_COLUMNS], [*rows, ["geometric mean", *means, ""]])


def _zoo_row(name: str, each: Results) -> list[Any]:
    speeds = [speed(each[task], "xla", over) for task in _TASKS for over in ("eager", "inductor")]
    peaks, counts = each["peak MB"], ", ".join(str(each[task]["executions"]) for task in _TASKS)
    fallbacks = sorted({op for task in _TASKS for op in each[task]["fallbacks"]})
    return [name, *speeds, peaks["xla"] / peaks["eager"], "; ".join([counts, *fallbacks])]


def _zoo_summary(models: Results, task: str) -> str:
    runs = {name: each[task] for name, each in models.items()}
    worst = min(runs, key=lambda name: speed(runs[name], "xla"))
    noise = median(times["cv"] for run in runs.values() for times in run["times"].values())
    return (
        f"{task.capitalize()} is {_mean_speed(runs.values(), 'xla', 'inductor')} and "
        f"{_mean_speed(runs.values(), 'xla', 'eager')}; the worst is {worst}, at "
        f"{speed(runs[worst], 'xla'):.2f}x eager; a timing typically varies by {noise:.0%}."
    )


def layers(results: Results) -> Iterator[str]:
    speeds = {name: [speed(run, "xla") for run in runs.values()] for name, runs in results.items()}
    yield _table(
        ["speed over eager", *next(iter(results.values()))],
        ([name, *row, *[""] * (4 - len(row))] for name, row in speeds.items()),
    )
    yield " ".join(_layers_summary(results, dtype) for dtype in ("float32", "bfloat16"))


def _layers_summary(results: Results, dtype: str) -> str:
    """One mean for both would hide that eager's bfloat16 is very slow on some processors."""
    runs = (run for runs in results.values() for kind, run in runs.items() if dtype in kind)
    speeds = [speed(run, "xla") for run in runs]
    return (
        f"In {dtype} the geometric mean is {geometric_mean(speeds):.2f}, and "
        f"{sum(ratio < 0.5 for ratio in speeds)} of {len(speeds)} are under half of eager's speed."
    )


def forms(results: Results) -> Iterator[str]:
    gains = sorted((form, gain, layer) for layer, x in results.items() for form, gain in x.items())
    best = {form: [f"`{form}`", gain, layer] for form, gain, layer in gains}
    yield _table(["form", "greatest gain", "on"], best.values())


def narrow(results: Results) -> Iterator[str]:
    forms = [form for form in next(iter(results.values())) if form != "float32"]
    yield _table(
        ["speed over float32, by rows", *results],
        (
            [form, *(speed({"times": t}, form, "float32") for t in results.values())]
            for form in forms
        ),
    )


def inference(results: Results) -> Iterator[str]:
    names = ["inductor", "xla", "inductor frozen", "xla frozen"]
    names += ["onnxruntime", "openvino", "torch-xla2"]

    def row(name: str, each: Results) -> list[Any]:
        limit, floor = max(each["floors"].items(), key=lambda pair: pair[1])
        runs = {n: each["apart"].get(n, each) for n in names}
        speeds = [speed(run, n) if n in run["times"] else "fails" for n, run in runs.items()]
        return [
            name,
            each["times"]["eager"]["median"],
            *speeds,
            f"{floor / each['times']['xla']['median']:.0%} of {limit}",
        ]

    yield "Speed over eager."
    yield _table(
        ["", "eager, ms", *names, "xla's share of the limit"],
        (row(*pair) for pair in results.items()),
    )
    frozen = "inductor frozen", "onnxruntime", "openvino"
    pairs = [("xla", "inductor"), *(("xla frozen", peer) for peer in frozen)]
    means = [f"{a} is {_mean_speed(results.values(), a, b)}" for a, b in pairs]
    yield f"Geometric means: {'; '.join(means)}."


def _first_answers(results: Results) -> Iterator[str]:
    names = {"serve": "`dynamo-xla serve`", "xla": "`compile_generation`", "inductor": "Inductor"}
    eager = geometric_mean([each["eager"]["seconds"] for each in results.values()])
    rows = (
        [
            f"{name}, {state}",
            own["seconds"],
            own["seconds"] / eager,
            re.sub(r"(\.\d)\d+ s", r"\1", own["waits"]),
        ]
        for key, name in names.items()
        for state, own in ((state, each[key]) for state, each in results.items())
    )
    yield _table(
        ["SmolLM2-135M", "seconds", f"over eager's {eager:.1f} s", "of those seconds"], rows
    )


def startup(results: Results) -> Iterator[str]:
    results = dict(results)
    if generation := results.pop("generation", None):
        yield from _first_answers(generation)
    if not results:
        return
    runs = ["inductor cold", "xla cold", "inductor warm", "xla warm"]
    yield "The first call of a fresh process in seconds, with empty caches and with warm ones."
    yield _table(
        ["", *runs, "XLA compiles when warm"],
        (
            [n, *(r[k]["seconds"] for k in runs), r["xla warm"]["compiles"]]
            for n, r in results.items()
        ),
    )
    yield "Memory in MB after warm-up, with its peak, from empty caches."
    runs = ["eager", "inductor cold", "xla cold"]
    yield _table(
        ["", "weights", *runs],
        (
            [
                n,
                r["eager"]["weights"],
                *(f"{r[k]['resident']:.0f} ({r[k]['peak']:.0f})" for k in runs),
            ]
            for n, r in results.items()
        ),
    )


def dispatch(results: Results) -> Iterator[str]:
    rows = (
        [
            name,
            *(1e3 * results[name][c]["median"] for c in ("inductor", "xla")),
            1e3 * results[name]["in the executor"],
        ]
        for name in ("tiny", "300 weights")
    )
    yield _table(["one call, us", "inductor", "xla", "of that, in the executor"], rows)
    cost = speed({"times": results["checks"]}, "unchecked", "checked") - 1
    yield f"The checks on indices change MiniLM 1x16's time by {cost:+.1%}."
    plain, short = (_alternation(results[name]) for name in ("pools", "short spin"))
    yield (
        f"Alternating between XLA and torch takes {plain:.2f} times the sum of the two parts; "
        f"with `GOMP_SPINCOUNT=3000`, {short:.2f}."
    )


def _alternation(pools: Results) -> float:
    return pools["alternating"]["median"] / (pools["xla"]["median"] + pools["torch"]["median"])


def training(results: Results) -> Iterator[str]:
    def row(name: str, each: Results) -> list[Any]:
        rates = [
            1e3 * each["rows"] / each["times"][c]["median"] for c in ("eager", "inductor", "xla")
        ]
        return [name, *rates, speed(each, "xla"), speed(each, "xla", "inductor")]

    yield _table(
        ["rows or images per second", "eager", "inductor", "xla", "xla / eager", "xla / inductor"],
        (row(*pair) for pair in results.items()),
    )
    peaks = {
        n: [m["peak"] - m["before"] for m in r["memory"].values()]
        for n, r in results.items()
        if "memory" in r
    }
    long = results["MLP 128"]["over 1000 steps"]
    yield (
        f"Geometric mean: {_mean_speed(results.values(), 'xla', 'inductor')}. "
        "Peak memory beyond start-up, compiling included: "
        + "; ".join(
            f"{n}, {ours:.0f} MB against eager's {eager:.0f}" for n, (eager, ours) in peaks.items()
        )
        + f". Over 1,000 MLP steps, resident memory went from "
        f"{long['early']:.0f} to {long['resident']:.0f} MB."
    )


def generation(result: Results) -> Iterator[str]:
    rows = (
        [name, 64e3 / times["median"], speed(result, name)]
        for name, times in result["times"].items()
    )
    yield _table(["SmolLM2-135M, greedy, 64 new tokens", "tokens per second", "over eager"], rows)


def scaling(results: Results) -> Iterator[str]:
    rows = (
        [name, 1 / speed(each, "xla"), *each["scratch"]]
        for name, each in results["attention"].items()
    )
    yield _table(
        [
            "attention, 4 heads of 64",
            "time over eager's at 8,192 tokens",
            "scratch MB at 2,048",
            "at 8,192",
        ],
        rows,
    )
    base, keys = results["growth"]["base"], ["first call", "run", "memory"]
    rows = (
        [name, *(each[key] / base[key] for key in keys)]
        for name, each in results["growth"].items()
        if name != "base"
    )
    yield _table(["small GPT, times the base's", *keys], rows)
    few, many = (results["tensors"][count]["median"] for count in ("50", "500"))
    yield (
        f"A whole AdamW step over 50 small tensors takes {few:.2f} ms, and one over 500 takes "
        f"{many / few:.1f} times as long."
    )


def eager_mode(results: Results) -> Iterator[str]:
    norm, decoder = results["batch norm"], results["decoder"]
    rows = (
        [name, times["median"], speed(norm, "one executable", name)]
        for name, times in norm["times"].items()
    )
    yield _table(
        ["BatchNorm2d(16), training, 16x16x1024x1024", "ms", "over one executable's time"], rows
    )
    rows = (
        [name, 1e3 * decoder["tokens"] / times["median"]]
        for name, times in decoder["times"].items()
    )
    yield _table(["small GPT, training", "tokens per second"], rows)


def data_parallel(results: Results) -> Iterator[str]:
    rows = (
        [count, *(t["median"] for t in each["times"].values()), speed(each, "xla", "eager DDP")]
        for count, each in results.items()
    )
    yield _table(["small GPT, processes", "eager DDP, ms", "xla, ms", "xla's speed over DDP"], rows)


def serving(results: Results) -> Iterator[str]:
    rows = (
        [
            name,
            *(
                f"{c['per second']:.0f} ({c['median']:.1f}, {c['p99']:.0f})"
                for c in by_clients.values()
            ),
        ]
        for name, by_clients in results["load"].items()
    )
    yield "Requests per second, with the median and the 99th percentile of latency in ms."
    yield _table(["", "1 client", "8 clients", "64 clients"], rows)
    count, gauges = results["soak"]["requests"], results["soak"]["gauges"]
    compiles = gauges[-1]["executables"] - gauges[0]["executables"]
    yield (
        f"{count:,} further requests from 64 clients all had the right answer, with "
        f"{compiles:.0f} compiles. Resident memory in MB, before them and after each quarter: "
        + ", ".join(f"{each['resident']:.0f}" for each in gauges)
        + "."
    )


def shapes(results: Results) -> Iterator[str]:
    readings = results["readings"]
    yield _table(list(readings[0]), [list(reading.values()) for reading in readings])


def chat(results: Results) -> Iterator[str]:
    def compared(name: str, own: Results) -> list[Any]:
        return [name, own["llama.cpp"], own["ours"], own["ours"] / own["llama.cpp"]]

    cases = [
        (f"{name}, {kind}", x[kind]) for name, x in results.items() for kind in ("Q4_0", "float32")
    ]
    columns = "llama.cpp", "ours", "ratio"
    rates = (
        compared(f"{name}: {load}", x)
        for name, own in cases
        for load, x in own["per second"].items()
    )
    yield _table(["tokens per second", *columns], rates)
    yield _table(["resident MB", *columns], (compared(name, x["resident MB"]) for name, x in cases))
    for name, own in results.items():
        if "perplexity" in own:
            yield _table(
                [f"perplexity of {name}", *columns],
                (compared(*x) for x in own["perplexity"].items()),
            )
            rows = (
                [load, x["without"], x["with"], x["with"] / x["without"]]
                for load, x in own["speculation"].items()
            )
            yield _table(
                [f"{name}, Q4_0, tokens per second", "no speculation", "speculation", "ratio"], rows
            )


def padding(results: Results) -> Iterator[str]:
    sentences, trainer, cache = (results[n] for n in ("sentences", "trainer", "growing cache"))
    yield _table(
        ["", "compiles", "speed once warm"],
        [
            [
                f"MiniLM, 200 sentences of {sentences['lengths']} lengths",
                sentences["compiles"],
                f"{speed(sentences, 'xla'):.2f}x eager, "
                f"{speed(sentences, 'xla', 'inductor'):.2f}x Inductor with `dynamic=True`",
            ],
            ["Trainer, an epoch", trainer["compiles"], f"{speed(trainer, 'xla'):.2f}x eager"],
            ["`generate`, 40 tokens", cache["compiles"], f"{speed(cache, 'xla'):.2f}x eager"],
        ],
    )
    first, losses = sentences["first"], trainer["losses"]
    yield (
        f"The first pass over the sentences takes {first['xla']:.0f} s, and Inductor's "
        f"{first['inductor']:.0f} s. Trainer's loss is {losses['xla']:.5f}, and eager's "
        f"{losses['eager']:.5f}."
    )
    if answers := results.get("first answer"):
        waits = " and ".join(f"{s:.0f} s with {state} caches" for state, s in answers.items())
        yield f"SmolLM2-135M's first answer takes {waits}."
    if steps := results.get("first step"):
        waits = " and ".join(f"{s:.1f} s for {count} layers" for count, s in steps.items())
        yield f"A whole step's first call takes {waits}."


def accelerator(results: Results) -> Iterator[str]:
    runs, peers = results["workloads"], ("eager", "inductor", "reduce-overhead")
    rows = (
        [
            name,
            each["times"]["xla"]["median"],
            *(speed(each, "xla", peer) for peer in peers),
            each["peak MB"]["xla"] / each["peak MB"]["inductor"] if "peak MB" in each else "",
        ]
        for name, each in runs.items()
    )
    overs = (f"speed over {peer}" for peer in peers)
    yield _table([results["card"], "xla, ms", *overs, "memory over inductor's"], rows)
    best = geometric_mean(min(speed(x, "xla", peer) for peer in peers[1:]) for x in runs.values())
    yield (
        f"Geometric means: {_mean_speed(runs.values(), 'xla', 'inductor')}, and {best:.2f}x the "
        "better of its two modes."
    )
