"""What each form of the CPU's target gains: the layers that use it, with it and without it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from bench import layers
from bench.layer_cases import LAYERS
from bench.processes import isolated
from bench.report import speed
from dynamo_xla.lowering.targets.cpu import CPU

#: These keep results exact, or serve the other forms and the kernels, so they cannot be left out.
_NEEDED = "workarounds", "simplifier", "casts", "pipeline", "layout", "permuted", "operand"
_LAYERS_PER_PROCESS = 12


def run(only: str = "") -> dict[str, Any]:
    names, results = [name for name in LAYERS if only in name], {}
    for start in range(0, len(names), _LAYERS_PER_PROCESS):
        own = names[start : start + _LAYERS_PER_PROCESS]
        results |= isolated(measure_all, own, DYNAMO_XLA_CACHE_SIZE_MB="0")
    return results


def measure_all(names: Sequence[str]) -> dict[str, Any]:
    return {name: dict(_gains(name)) for name in names}


def _name(form: Callable[..., Any]) -> str:
    return f"{form.__module__.partition('.targets.')[2].removeprefix('cpu.')}.{form.__name__}"


def _speed(layer: str, replacements: dict[Any, Any]) -> float:
    """Over eager, with backward. Dynamo would hand two variants one graph, so each runs alone."""
    with mock.patch.dict(CPU.replacements, replacements, clear=True):
        return speed(layers.measure(layer, "float32", backward=True), "xla")


def _gains(layer: str) -> Iterator[tuple[str, float]]:
    forms = dict(CPU.replacements)
    spies = {block: mock.Mock(wraps=form) for block, form in forms.items()}
    with_all = _speed(layer, spies)
    for block, form in forms.items():
        if spies[block].called and not {*_name(form).split(".")} & {*_NEEDED}:
            others = {key: own for key, own in forms.items() if key != block}
            yield _name(form), with_all / _speed(layer, others)
