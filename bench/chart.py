"""The README's chart, drawn from the results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.report import speed

_PANELS = {
    "Live weights": {"inductor": "#9aa3ad", "xla": "#17695a"},
    "Frozen weights": {
        "inductor frozen": "#9aa3ad",
        "onnxruntime": "#d9a441",
        "openvino": "#5b8fc7",
        "xla frozen": "#17695a",
    },
}


def draw(inference: dict[str, Any], path: Path) -> None:
    measured = {name for each in inference.values() for name in each["times"]}
    figure = Figure((9, 1.2 + 0.4 * len(inference)), layout="constrained")
    for axes, (title, colours) in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), _PANELS.items(), strict=True
    ):
        colours = {name: colour for name, colour in colours.items() if name in measured}
        height = 0.8 / len(colours)
        for index, (name, colour) in enumerate(colours.items()):
            speeds = [
                speed(each, name) if name in each["times"] else 0 for each in inference.values()
            ]
            rows = [row - 0.4 + height * (index + 0.5) for row in range(len(speeds))]
            axes.barh(rows, speeds, height, color=colour, label=name.removesuffix(" frozen"))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlabel="speed over eager", ylim=(len(inference) - 0.5, -0.5))
        axes.set_yticks(range(len(inference)), list(inference))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
