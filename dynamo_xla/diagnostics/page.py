"""An explanation as an HTML page with no scripts and no outside resources."""

from collections.abc import Sequence
from html import escape

from dynamo_xla.diagnostics.report import EagerReport, GraphReport

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem;
       color: #1d2430; background: #fff }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1rem; margin: 0 }
nav { display: flex; flex-wrap: wrap; gap: 4px; margin: 1rem 0 1.5rem }
nav a { padding: .5rem .75rem; border-radius: 4px; color: #fff; text-decoration: none;
        background: var(--tone); white-space: nowrap }
section { border-left: 5px solid var(--tone); background: #f5f7fa; padding: .75rem 1rem;
          margin: .75rem 0; border-radius: 0 4px 4px 0 }
.xla { --tone: #17695a } nav .xla { flex-grow: 1 } .eager { --tone: #b3490f }
p { margin: .25rem 0; overflow-wrap: anywhere } small { color: #556 }
code, pre { font: 13px/1.4 ui-monospace, monospace }
pre { overflow: auto; max-height: 30rem; background: #fff; padding: .5rem }
summary { cursor: pointer }
table { border-collapse: collapse; font-size: 13px } td, th { padding: 0 .5rem; text-align: left }
"""


def render(
    title: str, findings: Sequence[str], reports: Sequence[GraphReport | EagerReport]
) -> str:
    pieces = list(enumerate(reports, 1))
    strip = "".join(
        f'<a class="{_kind(piece)}" href="#piece-{number}">{number}. {_label(piece)}</a>'
        for number, piece in pieces
    )
    sections = "\n".join(
        f'<section class="{_kind(piece)}" id="piece-{number}">'
        f"<h2>{number}. {_label(piece)}</h2>{_source(piece)}{_body(piece)}</section>"
        for number, piece in pieces
    )
    name, paragraphs = escape(title), "".join(f"<p>{escape(text)}</p>" for text in findings)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: what runs where</title><style>{_STYLE}</style></head>
<body><h1>{name}</h1>{paragraphs}
<nav>{strip}</nav>
{sections}
</body></html>
"""


def _kind(piece: GraphReport | EagerReport) -> str:
    return "xla" if isinstance(piece, GraphReport) else "eager"


def _label(piece: GraphReport | EagerReport) -> str:
    if isinstance(piece, GraphReport):
        return f"XLA: {piece.ops} op{'s' * (piece.ops != 1)}"
    return f"Eager: {escape(piece.op or 'graph break')}"


def _source(piece: GraphReport | EagerReport) -> str:
    if piece.where is None:
        return ""
    place = escape(f"{piece.where.file}:{piece.where.line}")
    return f"<p><code>{escape(piece.where.text)}</code> <small>{place}</small></p>"


def _body(piece: GraphReport | EagerReport) -> str:
    if isinstance(piece, EagerReport):
        return f"<p>Why: {escape(piece.reason)}.</p><p>Fix: {escape(piece.fix)}</p>"
    texts = {"ATen": piece.aten, "StableHLO": piece.stablehlo, "Optimised HLO": piece.hlo}
    return (
        f"<p>{piece.flops:,} FLOPs. {piece.argument_bytes:,} bytes in, {piece.output_bytes:,} out, "
        f"{piece.scratch_bytes:,} of scratch. Ends at: {escape(piece.cause)}.</p>"
        + "".join(f"<p>{escape(str(size))}.</p>" for size in piece.sizes)
        + _profile(piece)
    ) + "".join(
        f"<details><summary>{title}</summary><pre>{escape(text)}</pre></details>"
        for title, text in texts.items()
    )


def _profile(graph: GraphReport) -> str:
    def row(tag: str, *cells: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(
        row("td", graph.share(x), f"{1e3 * x.seconds:.3f}", x.op, x.kernel, str(x.where or ""))
        for x in graph.profile
    )
    return rows and (
        f"<details open><summary>Time: {1e3 * graph.seconds:.3f} ms</summary><table>"
        f"{row('th', 'Share', 'ms', 'Op', 'Run by', 'Line')}{rows}</table></details>"
    )
