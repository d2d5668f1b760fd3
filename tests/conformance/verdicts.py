"""The checked-in verdicts, so that an op which starts to fall back fails the run."""

import json
from pathlib import Path

from tests.conformance import judge

FILE = Path(__file__).with_name("verdicts.json")
#: From best to worst.
_RANKS = [
    {judge.LOWERED, judge.VIEW},
    {judge.FELL_BACK},
    {judge.TORCH_FAILS, judge.EXCLUDED},
    {judge.WRONG},
]


def recorded():
    """By entry and dtype."""
    entries = json.loads(FILE.read_text())
    return {
        (name, dtype): verdict
        for name, by_verdict in entries.items()
        for verdict, dtypes in by_verdict.items()
        for dtype in dtypes.split()
    }


def is_worse(verdict, than):
    ranks = [next(i for i, rank in enumerate(_RANKS) if each in rank) for each in (verdict, than)]
    return ranks[0] > ranks[1]


def record(results):
    """One line for each entry, so that a change shows in a diff. A wrong result is never kept."""
    fresh = {case: verdict for case, (verdict, _) in results.items() if verdict != judge.WRONG}
    entries = {}
    for (name, dtype), verdict in sorted((recorded() | fresh).items()):
        entries.setdefault(name, {}).setdefault(verdict, []).append(dtype)
    lines = [
        json.dumps({name: {verdict: " ".join(dtypes) for verdict, dtypes in found.items()}})[1:-1]
        for name, found in entries.items()
    ]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
