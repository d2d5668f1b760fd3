"""What `explain` returns."""

from dataclasses import dataclass

from dynamo_xla.diagnostics import page
from dynamo_xla.diagnostics.report import Divergence, EagerReport, GraphReport


@dataclass(frozen=True)
class Explanation:
    name: str
    #: Everything below, in the order in which it first ran.
    pieces: list[GraphReport | EagerReport]
    graphs: list[GraphReport]
    breaks: list[EagerReport]
    fallbacks: list[EagerReport]
    #: Whether the accuracy check ran, and what it found.
    checked: bool = False
    divergence: Divergence | None = None

    def summary(self) -> str:
        counts = (self.graphs, "XLA graph"), (self.breaks, "break"), (self.fallbacks, "fallback")
        return ", ".join(f"{len(found)} {noun}{'s' * (len(found) != 1)}" for found, noun in counts)

    def verdict(self) -> str:
        return str(self.divergence or "Every op agrees with eager.") if self.checked else ""

    def __str__(self) -> str:
        numbered = [f"{number}. {piece}" for number, piece in enumerate(self.pieces, 1)]
        return "\n\n".join([f"{self.name}: {self.summary()}", *numbered, self.verdict()]).rstrip()

    def to_html(self) -> str:
        """One self-contained page that draws the XLA and eager pieces in order."""
        return page.render(self.name, [self.summary(), self.verdict()], self.pieces)
