"""Measuring where one executable spends its time, by ATen op and source line."""

import re
import statistics
from collections import defaultdict
from collections.abc import Container, Iterator

import numpy as np

from dynamo_xla.compat import modes, pjrt
from dynamo_xla.diagnostics.report import OpTime
from dynamo_xla.executable import Executable
from dynamo_xla.graph.placement import Placement
from dynamo_xla.graph.segment import Call, Segment
from dynamo_xla.kernels import launch
from dynamo_xla.lowering import nodes
from dynamo_xla.user_code import SourceLine

_RUNS = 3
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?(\S+) = .*? ([a-z][\w-]*)\((.*)$", re.M)
_COMPUTATION = re.compile(r"^%?(\S+) \(.*\{\n((?: .*\n)*)", re.M)
#: Their time is that of the instructions inside them.
_CONTAINERS = "while", "call", "conditional"
_END = "end: "
#: An op's name, as `interpreter.py` scopes it.
_OP = re.compile(r"\b\w+\.\w+\.\w+\b")

Label = tuple[str, SourceLine | None, str]


def measure(segment: Segment, executable: Executable, call: Call, hlo: str) -> tuple[OpTime, ...]:
    """Run the executable a few times on copies of what it updates. The slowest op comes first."""
    if type(segment.placement) is not Placement:
        return ()  # other devices are not timed, and other processes would have to run it too
    source = segment.source(call)
    launcher = segment.placement.launcher_for(source, executable)
    launcher.explain = segment.as_eager_error
    seeds = np.zeros(source.signature.seeds, np.int64) if source.signature.seeds else None
    with modes.plain_torch():
        tensors = [x.clone() if at in segment.updated else x for at, x in enumerate(call.tensors)]
        tensors = call.padded.inputs(tensors) if call.padded else tensors
        scalars = [*call.scalars, *(call.padded.true_sizes if call.padded else ())]
        launcher(tensors, scalars, seeds)  # the first run faults its memory in
        runs = [pjrt.thunk_events(lambda: launcher(tensors, scalars, seeds)) for _ in range(_RUNS)]
    labels = dict(_labels(segment, hlo))
    totals: dict[Label, list[float]] = defaultdict(lambda: [0.0] * _RUNS)
    for number, events in enumerate(runs):
        for name, seconds in _durations(events, labels):
            totals[labels[name]][number] += seconds
    times = (OpTime(*label, statistics.median(each)) for label, each in totals.items())
    return tuple(sorted(times, key=lambda time: -time.seconds))


def _durations(
    events: list[tuple[str, float, float]], labels: Container[str]
) -> Iterator[tuple[str, float]]:
    """Share the time among the instructions that are on a thread.

    One that leaves work to the pool ends later, with an event of its own. It is charged for that
    only while no other runs, as it may be waiting for one.
    """
    running, unfinished, changes = set[str](), set[str](), []
    for name, start, end in events:
        if name in labels:
            changes += [
                (start, running.add, name),
                (start, unfinished.add, name),
                (end, running.discard, name),
            ]
        elif name.startswith(_END):
            changes.append((end, unfinished.discard, name.removeprefix(_END)))
    last = 0.0
    for time, change, name in sorted(changes, key=lambda each: each[0]):
        charged = running or unfinished
        yield from ((each, (time - last) / len(charged)) for each in charged)
        change(name)
        last = time


def _labels(segment: Segment, hlo: str) -> Iterator[tuple[str, Label]]:
    lines = {(x.file, x.line): x for x in map(nodes.line_of, segment.graph.nodes) if x}
    files, locations, frames = (
        _table(hlo, x) for x in ("FileNames", "FileLocations", "StackFrames")
    )
    bodies = dict(_COMPUTATION.findall(hlo))
    for name, opcode, rest in _INSTRUCTION.findall(hlo):
        metadata = _metadata(rest, bodies)
        scope, where = "".join(re.findall(r'op_name="([^"]*)"', metadata)), None
        op = " + ".join(dict.fromkeys(_OP.findall(scope)[::-1])) or opcode
        if frame := re.search(r"stack_frame_id=(\d+)", metadata):
            location = locations[re.findall(r"\d+", frames[frame[1]])[0]]
            file, _, line = re.findall(r"\d+", location)[:3]
            where = lines.get((files[file].strip('"'), int(line)))
        if opcode not in _CONTAINERS:
            yield name, (op, where, _runner(opcode, rest))


def _metadata(rest: str, bodies: dict[str, str]) -> str:
    """A fusion that ends in a copy or a conversion of XLA's own takes its last named op's."""
    called = re.search(r"calls=%?([\w.-]+)", rest)
    if not called or "op_name=" in rest:
        return rest
    return next((x for x in bodies[called[1]].splitlines()[::-1] if "op_name=" in x), rest)


def _table(hlo: str, name: str) -> dict[str, str]:
    section = re.search(rf"^{name}\n((?:\d+ .*\n)*)", hlo, re.M)
    return dict(re.findall(r"^(\d+) (.*)$", section[1], re.M)) if section else {}


def _runner(opcode: str, rest: str) -> str:
    if kernel := re.search(rf'custom_call_target="{re.escape(launch.PREFIX)}(\w+)', rest):
        return f"{kernel[1]} kernel"
    return "YNNPACK" if "__ynn_fusion" in rest else f"XLA {opcode}"
