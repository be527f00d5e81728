"""The graph of a run or a preview, as SVG, PNG or DOT."""

from itertools import zip_longest
from typing import NamedTuple

from flownb.flow.progress import Progress, Row
from flownb.views import graphviz_process, labels
from flownb.views.basics import duration
from flownb.views.graphviz_process import NotDrawn
from flownb.views.labels import StateStyle, one_line, style_of
from flownb.views.layout import FONT, Box, Layout, check_size, label, lay_out, shape_of, to_dot
from flownb.views.macros import GRAPH, PARTS, svg_uri

MARGIN = 4
MIN_SCALE = 0.7  # a wider graph scrolls, so that it can still be read


class Vertex(NamedTuple):
    name: str
    box: Box
    style: StateStyle
    caption: str
    tooltip: str
    fraction: float


def svg(progress: Progress, layout: Layout | None = None) -> str:
    """Return a complete SVG document. Raise `NotDrawn` past the limits in `layout.py`."""
    layout = layout or lay_out(shape_of(progress))
    if layout.error:
        raise NotDrawn(layout.error)
    rows = progress.rows
    vertices = [_vertex(rows[n], box, progress) for n, box in layout.nodes.items() if n in rows]
    path = progress.critical_path()
    critical = dict(zip_longest(path, path[1:]))  # each task on it, and the next
    return str(GRAPH.graph(layout, vertices, critical, label, FONT, MARGIN))


def html(progress: Progress, layout: Layout | None = None, *, inline: bool = False) -> str:
    """Return the graph in a scrolling box. Only an image is saved; inline SVG takes clicks."""
    layout = layout or lay_out(shape_of(progress))
    if layout.error or not layout.nodes:
        return str(PARTS.muted(layout.error))
    picture, width = svg(progress, layout), layout.width + 2 * MARGIN
    source = "" if inline else svg_uri(picture)
    return str(PARTS.picture(picture, source, round(width), round(width * MIN_SCALE)))


def dot(progress: Progress) -> str:
    """Return the DOT source, with each task's state."""
    return to_dot(shape_of(progress, whole=True), _styles(progress))


def png(progress: Progress) -> bytes:
    """Return a PNG image. Raise `NotDrawn` past the limits in `layout.py`."""
    return graphviz_process.draw(to_dot(check_size(shape_of(progress)), _styles(progress)), "png")


def _vertex(row: Row, box: Box, progress: Progress) -> Vertex:
    name, style = row.node.name, style_of(row, progress)
    tooltip = one_line(f"{name}: {labels.reason_text(row, progress) or style.word}")
    return Vertex(name, box, style, _caption(row, progress), tooltip, labels.fraction_done(row))


def _styles(progress: Progress) -> dict[str, dict[str, str]]:
    styles = {}
    for row in progress.tasks():
        style = style_of(row, progress)
        caption = _caption(row, progress)
        styles[row.node.name] = {"caption": caption, "color": style.colour, "fillcolor": style.fill}
    return styles


def _caption(row: Row, progress: Progress) -> str:
    style = style_of(row, progress)
    if row.count and row.state == "running":
        return f"{style.icon} {labels.item_counts(row, progress, brief=True)}"
    return str(style) if row.start is None else f"{style} {duration(progress.wall(row))}"
