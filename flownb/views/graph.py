"""The graph of a run or a preview, as SVG, PNG or DOT."""

from itertools import zip_longest
from typing import NamedTuple

from flownb.flow.progress import Progress, Row
from flownb.views import graphviz_process
from flownb.views.graphviz_process import NotDrawn
from flownb.views.layout import FONT, Box, Layout, check_size, label, lay_out, shape_of, to_dot
from flownb.views.look import Look, duration, items, look, one_line, remark, share_done
from flownb.views.templating import GRAPH, PARTS, svg_uri

MARGIN = 4
SMALLEST_SCALE = 0.7  # a wider graph scrolls, so that it can still be read


class Vertex(NamedTuple):
    name: str
    box: Box
    look: Look
    caption: str
    tip: str
    share: float


def svg(progress: Progress, layout: Layout | None = None) -> str:
    """A complete SVG document. Raises `NotDrawn` past the limits in `layout`."""
    layout = layout or lay_out(shape_of(progress))
    if layout.refusal:
        raise NotDrawn(layout.refusal)
    vertices = [
        Vertex(
            name,
            box,
            look(row, progress),
            _caption(row, progress),
            one_line(f"{name}: {remark(row, progress) or look(row, progress).word}"),
            share_done(row) if row.end is None else 0.0,
        )
        for name, box in layout.nodes.items()
        if (row := progress.rows.get(name))
    ]
    path = progress.critical_path()
    critical = dict(zip_longest(path, path[1:]))  # each task on it, and the next
    return str(GRAPH.graph(layout, vertices, critical, label, FONT, MARGIN))


def html(progress: Progress, layout: Layout | None = None, *, inline: bool = False) -> str:
    """The graph in a box that scrolls. Only an image survives saving; inline SVG takes clicks."""
    layout = layout or lay_out(shape_of(progress))
    if layout.refusal or not layout.nodes:
        return str(PARTS.faint(layout.refusal))
    picture, width = svg(progress, layout), layout.width + 2 * MARGIN
    source = "" if inline else svg_uri(picture)
    return str(PARTS.picture(picture, source, round(width), round(width * SMALLEST_SCALE)))


def dot(progress: Progress) -> str:
    """DOT source, with each task's state."""
    return to_dot(shape_of(progress, whole=True), _styles(progress))


def png(progress: Progress) -> bytes:
    """Raises `NotDrawn` past the limits in `layout`."""
    return graphviz_process.draw(to_dot(check_size(shape_of(progress)), _styles(progress)), "png")


def _styles(progress: Progress) -> dict[str, dict[str, str]]:
    styles = {}
    for row in progress.tasks():
        seen = look(row, progress)
        caption = _caption(row, progress)
        styles[row.node.name] = {"caption": caption, "color": seen.ink, "fillcolor": seen.fill}
    return styles


def _caption(row: Row, progress: Progress) -> str:
    seen = look(row, progress)
    if row.count and row.state == "running":
        return f"{seen.icon} {items(row, progress, brief=True)}"
    return str(seen) if row.start is None else f"{seen} {duration(progress.wall(row))}"
