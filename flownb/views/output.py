"""What tasks printed and displayed, cut down to what a page can hold."""

import re
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import islice
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from flownb.engine.events import Displayed, Printed
from flownb.flow.progress import Progress, Row
from flownb.views.templating import PARTS, svg_uri

MOST_LINES = 500  # of one task, and of its traceback
MOST_LOG_LINES = 200  # of all tasks together
LONGEST_LINE = 2_000
MOST_DISPLAYS = 50  # tables and figures of one task
MOST_DISPLAY_BYTES = 8_000_000

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class Part(NamedTuple):
    kind: str  # stdout, stderr, html, math or image
    content: str
    width: object = None


class Line(NamedTuple):
    time: float
    task: str
    text: str
    stream: str


def last_lines(text: str, most: int) -> list[str]:
    """As a terminal would leave them, without colours."""
    lines = text.removesuffix("\n").rsplit("\n", most)[-most:]
    return [_tidy(line) for line in lines]


def _tidy(line: str) -> str:
    line = line.rstrip("\r").rpartition("\r")[2]
    return _ESCAPES.sub("", line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + "…")


def log(progress: Progress) -> tuple[list[Line], bool]:
    """The latest printed lines in the order they happened, and whether there are earlier ones."""
    rows = [row for row in reversed(progress.tasks()) if row.output]
    newest = merge(*map(_backwards, rows), key=lambda line: line.time, reverse=True)
    lines = list(islice(newest, MOST_LOG_LINES + 1))
    return lines[:MOST_LOG_LINES][::-1], len(lines) > MOST_LOG_LINES


def _backwards(row: Row) -> Iterator[Line]:
    for part in _visible_backwards(row):
        if isinstance(part, Printed):
            for text in reversed(last_lines(part.text, MOST_LOG_LINES + 1)):
                yield Line(part.time, part.task, text, part.stream)


def _visible_backwards(row: Row) -> Iterator[Printed | Displayed]:
    """Newest first, without the lines that a progress bar has since written over."""
    later = ""
    for part in reversed(row.output):
        if isinstance(part, Printed):
            bar = "\r" in part.text and "\n" not in part.text
            over = later.startswith("\r") or (later and part.text.endswith("\r"))
            later = part.text
            if bar and over:
                continue
        yield part


def html(row: Row, *, own_cell: bool = False) -> str:
    """A task's latest output, then its traceback.

    Only its `own_cell` runs the scripts in displayed HTML, which expect to be in a page once.
    """
    parts, cut = _latest(row, lambda event: _rich(event, own_cell))
    return str(PARTS.output(row.node.name, parts, cut)) if parts or cut else ""


def plain(row: Row) -> str:
    """The same as text."""
    return "\n".join(part.content for part in _latest(row, _plain)[0])


def _latest(row: Row, convert: Callable[[Displayed], Part]) -> tuple[list[Part], bool]:
    parts: list[Part] = []
    lines, displays, room, cut = MOST_LINES, MOST_DISPLAYS, MOST_DISPLAY_BYTES, False
    for event in _visible_backwards(row):
        if isinstance(event, Printed) and lines > 0:
            shown = last_lines(event.text, lines + 1)
            text = "\n".join(shown[-lines:])
            lines -= len(shown)
            if parts and parts[-1].kind == event.stream:
                text += "\n" + parts.pop().content
            parts.append(Part(event.stream, text))
        elif (
            isinstance(event, Displayed)
            and displays > 0
            and len((part := convert(event)).content) <= room
        ):
            parts.append(part)
            displays, room = displays - 1, room - len(part.content)
        else:
            cut = True
    parts.reverse()
    if row.traceback:
        parts.append(Part("stderr", "\n".join(last_lines(row.traceback, MOST_LINES))))
    return parts, cut or lines < 0


def needs_front_end(data: dict[str, Any]) -> bool:
    """Whether this is a widget, a Plotly figure or the like, which HTML cannot hold."""
    return any(kind.startswith("application/vnd.") for kind in data) and not any(
        kind == "text/html" or kind.startswith("image/") for kind in data
    )


def _rich(event: Displayed, own_cell: bool) -> Part:
    data = event.data
    if own_cell and needs_front_end(data):
        return Part("html", "")  # the status line shows it apart
    if "text/html" in data and (own_cell or "<script" not in data["text/html"].lower()):
        return Part("html", data["text/html"])
    if "text/markdown" in data:
        markdown = MarkdownIt("js-default")  # tables, and no raw HTML
        return Part("html", markdown.render(data["text/markdown"]))
    if "text/latex" in data:
        return Part("math", data["text/latex"])
    if "image/svg+xml" in data:
        return Part("image", svg_uri(data["image/svg+xml"]))
    for kind in ("image/png", "image/jpeg", "image/gif", "image/webp"):
        if kind in data:
            width = event.metadata.get(kind, {}).get("width")
            return Part("image", f"data:{kind};base64,{data[kind].strip()}", width)
    return _plain(event)


def _plain(event: Displayed) -> Part:
    return Part("stdout", "\n".join(last_lines(event.data.get("text/plain", ""), MOST_LINES)))
