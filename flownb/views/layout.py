"""A graph's shape (its nodes and edges), and its layout (where Graphviz puts them).

A layout depends on the shape alone, so a run is laid out once and then only recoloured.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import graphviz

from flownb.flow.progress import Progress
from flownb.views import graphviz_process
from flownb.views.basics import GREY
from flownb.views.graphviz_process import NotDrawn
from flownb.views.labels import one_line
from flownb.views.sampled_progress import unlisted

MAX_NODES, MAX_EDGES = 1_000, 3_000
MAX_LABELLED_EDGES = 200  # labels double the ranks that Graphviz has to order
MAX_LABEL_LENGTH = 32
FONT = "Helvetica,Arial,sans-serif"


Member = tuple[str, tuple[str, ...]]
"""A task, with the clusters that hold it."""


class Edge(NamedTuple):
    tail: str
    head: str
    label: str
    data: bool  # or else order alone


class Shape(NamedTuple):
    groups: tuple[Member, ...]
    edges: tuple[Edge, ...]
    too_large: bool = False


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Curve(NamedTuple):
    edge: Edge
    path: str
    label_at: tuple[float, float] | None


@dataclass
class Layout:
    width: float = 0
    height: float = 0
    nodes: dict[str, Box] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)
    clusters: list[tuple[str, Box]] = field(default_factory=list)
    error: str = ""  # why there is nothing to draw


def shape_of(progress: Progress, *, whole: bool = False) -> Shape:
    """Return the graph's shape. One too large to draw is empty, unless `whole` is set."""
    shown = progress.tasks()
    large = len(shown) > MAX_NODES or bool(unlisted(progress))
    if large and not whole:
        return Shape((), (), too_large=True)
    groups = tuple((row.node.name, row.node.group) for row in shown)
    # A bit for each task takes quadratic room, so a large graph keeps its implied edges.
    bits = {row.node.name: 0 if large else 1 << index for index, row in enumerate(shown)}
    into: dict[str, dict[str, Edge]] = {}  # by task, hidden or not: the edges from shown tasks
    above: dict[str, int] = {}  # by task: the bits of its shown ancestors
    for name, row in progress.rows.items():
        if row.node.parent:
            continue
        edges = into[name] = {}
        for upstream in row.upstream:
            data = upstream in row.node.needs
            if upstream in bits:
                found = [Edge(upstream, name, (row.node.labels or {}).get(upstream, ""), data)]
            else:
                through = into.get(upstream, {}).values()
                found = [Edge(e.tail, name, e.label, e.data and data) for e in through]
            for edge in found:
                known = edges.get(edge.tail)
                if known is None or (edge.data, upstream in bits) > (known.data, False):
                    edges[edge.tail] = edge
        implied = direct = 0
        for tail in edges:
            implied |= above.get(tail, 0)
            direct |= bits[tail]
        above[name] = implied | direct
        # Order that already follows from other edges would only be clutter.
        into[name] = {t: e for t, e in edges.items() if e.data or not bits[t] & implied}
    return Shape(groups, tuple(edge for name in bits for edge in into[name].values()))


def label(text: str) -> str:
    return one_line(text, MAX_LABEL_LENGTH)


def _quoted(*lines: str) -> Any:
    # Graphviz would read a backslash, an entity or enclosing <> as markup.
    escaped = (graphviz.escape(label(line).replace("&", "&amp;")) for line in lines)
    return graphviz.nohtml(r"\n".join(escaped))


def to_dot(shape: Shape, styles: Mapping[str, Mapping[str, str]] | None = None) -> str:
    """Return the DOT source. `styles` gives tasks a `caption` and any Graphviz attributes."""
    ids = {name: f"n{index}" for index, (name, _) in enumerate(shape.groups)}
    dot = graphviz.Digraph(
        graph_attr={"rankdir": "LR", "nodesep": "0.16", "ranksep": "0.4", "fontname": "Helvetica"},
        node_attr={"shape": "box", "style": "rounded,filled", "fontname": "Helvetica-Bold"},
        edge_attr={"fontname": "Helvetica", "fontsize": "11", "arrowsize": "0.7", "color": GREY},
    )
    dot.node_attr.update(fontsize="13", width="1.6", height="0.56", margin="0.16,0.04")
    if len(shape.edges) > MAX_LABELLED_EDGES:
        dot.graph_attr.update(nslimit="2", mclimit="0.2")  # less polish, much sooner
    clusters = _clusters(shape)

    def node(graph: Any, name: str) -> None:
        style = dict((styles or {}).get(name, {}))
        graph.node(ids[name], _quoted(name, style.pop("caption", " ")), **style)

    def fill(graph: Any, members: list[Member], depth: int) -> None:
        beside_clusters = any(len(group) > depth for _, group in members)
        for group, alike in groupby(members, lambda member: member[1][: depth + 1]):
            if len(group) > depth:
                with graph.subgraph(name=clusters[group]) as inner:
                    inner.attr(label=_quoted(group[-1]), labeljust="l", fontsize="11", color=GREY)
                    fill(inner, list(alike), depth + 1)
                continue
            for name, _ in alike:
                if beside_clusters:  # it keeps its place among them only in one of its own
                    with graph.subgraph(name=f"cluster_{ids[name]}") as inner:
                        inner.attr(label="", style="invis", margin="0")
                        node(inner, name)
                else:
                    node(graph, name)

    # From left to right, Graphviz stacks clusters and unconnected parts upwards, but the first
    # belongs on top.
    fill(dot, list(reversed(shape.groups)) if clusters else _last_part_first(shape), 0)
    for index, edge in enumerate(shape.edges):
        labelled = edge.label and len(shape.edges) <= MAX_LABELLED_EDGES
        dot.edge(
            ids[edge.tail],
            ids[edge.head],
            _quoted(edge.label) if labelled else None,
            style=None if edge.data else "dashed",
            id=f"e{index}",
        )
    return str(dot.source)


def _last_part_first(shape: Shape) -> list[Member]:
    """Sort the tasks by connected part, the last part first and each in its own order."""
    neighbours = defaultdict(list)
    for edge in shape.edges:
        neighbours[edge.tail].append(edge.head)
        neighbours[edge.head].append(edge.tail)
    parts: dict[str, int] = {}
    for number, (first, _) in enumerate(shape.groups):
        reached = [first]
        for name in reached:  # grows
            if name not in parts:
                parts[name] = number
                reached += neighbours[name]
    return sorted(shape.groups, key=lambda member: -parts[member[0]])


def check_size(shape: Shape) -> Shape:
    if shape.too_large or len(shape.edges) > MAX_EDGES:
        raise NotDrawn(
            f"A graph of over {MAX_NODES:,} tasks or {MAX_EDGES:,} edges is not drawn. "
            "Name some tasks to see their part of it."
        )
    return shape


@lru_cache(maxsize=16)
def lay_out(shape: Shape) -> Layout:
    if not (shape.groups or shape.too_large):
        return Layout()
    try:
        drawn = json.loads(graphviz_process.draw(to_dot(check_size(shape)), "json0"))
    except NotDrawn as error:
        return Layout(error=str(error))
    _, _, width, height = map(float, drawn["bb"].split(","))
    layout = Layout(width, height)

    def point(text: str) -> tuple[float, float]:
        x, y = text.split(",")[-2:]
        return round(float(x), 1), round(height - float(y), 1)  # Graphviz counts upwards

    titles = {name: group[-1] for group, name in _clusters(shape).items()}
    for part in drawn["objects"]:
        if part["name"] in titles:
            left, bottom, right, top = map(float, part["bb"].split(","))
            box = Box(left, height - top, right - left, top - bottom)
            layout.clusters.append((titles[part["name"]], box))
        elif "pos" in part:
            x, y = point(part["pos"])
            across, down = round(float(part["width"]) * 72), round(float(part["height"]) * 72)
            name = shape.groups[int(part["name"][1:])][0]
            layout.nodes[name] = Box(round(x - across / 2), round(y - down / 2), across, down)
    layout.nodes = {name: layout.nodes[name] for name, _ in shape.groups}  # in reading order
    for part in drawn.get("edges", ()):
        if "pos" in part:
            _tip, start, *rest = ("{:g},{:g}".format(*point(p)) for p in part["pos"].split())
            at = point(part["lp"]) if "lp" in part else None
            edge = shape.edges[int(part["id"][1:])]
            layout.curves.append(Curve(edge, f"M{start}C{' '.join(rest)}", at))
    return layout


def _clusters(shape: Shape) -> dict[tuple[str, ...], str]:
    """Return Graphviz's name for each cluster, outer ones first."""
    paths = (group[: depth + 1] for _, group in shape.groups for depth in range(len(group)))
    return {path: f"cluster{index}" for index, path in enumerate(dict.fromkeys(paths))}
