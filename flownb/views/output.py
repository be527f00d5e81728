"""The output that tasks printed and displayed, cut down to what a page can hold."""

import re
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import islice
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

from flownb.engine.events import Displayed, Printed
from flownb.flow.progress import Progress, Row
from flownb.views.macros import PARTS, svg_uri

MAX_LINES = 500  # of one task, and of its traceback
MAX_LOG_LINES = 200  # of all tasks together
MAX_LINE_LENGTH = 2_000
MAX_DISPLAYS = 50  # tables and figures of one task
MAX_DISPLAY_BYTES = 8_000_000

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


class Chunk(NamedTuple):
    kind: str  # stdout, stderr, html, math or image
    content: str
    width: object = None


class LogLine(NamedTuple):
    time: float
    task: str
    text: str
    stream: str


def last_lines(text: str, limit: int) -> list[str]:
    """Return the last lines as a terminal would leave them, without colours."""
    lines = text.removesuffix("\n").rsplit("\n", limit)[-limit:]
    return [_tidy(line) for line in lines]


def _tidy(line: str) -> str:
    line = line.rstrip("\r").rpartition("\r")[2]
    return _ESCAPES.sub("", line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "…")


def log(progress: Progress) -> tuple[list[LogLine], bool]:
    """Return the latest printed lines, oldest first, and whether there are earlier ones."""
    rows = [row for row in reversed(progress.tasks()) if row.output]
    newest = merge(*map(_backwards, rows), key=lambda line: line.time, reverse=True)
    lines = list(islice(newest, MAX_LOG_LINES + 1))
    return lines[:MAX_LOG_LINES][::-1], len(lines) > MAX_LOG_LINES


def _backwards(row: Row) -> Iterator[LogLine]:
    for part in _visible_backwards(row):
        if isinstance(part, Printed):
            for text in reversed(last_lines(part.text, MAX_LOG_LINES + 1)):
                yield LogLine(part.time, part.task, text, part.stream)


def _visible_backwards(row: Row) -> Iterator[Printed | Displayed]:
    """Yield a task's output newest first, without the lines that a progress bar overwrote."""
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
    """Return a task's latest output, then its traceback, as HTML.

    Only its `own_cell` runs the scripts in displayed HTML, which expect to be in a page once.
    """
    chunks, cut = _latest(row, lambda event: _rich(event, own_cell))
    return str(PARTS.output(row.node.name, chunks, cut)) if chunks or cut else ""


def plain(row: Row) -> str:
    """Return a task's latest output, then its traceback, as text."""
    return "\n".join(part.content for part in _latest(row, _plain)[0])


def _latest(row: Row, convert: Callable[[Displayed], Chunk]) -> tuple[list[Chunk], bool]:
    chunks: list[Chunk] = []
    lines, displays, budget, cut = MAX_LINES, MAX_DISPLAYS, MAX_DISPLAY_BYTES, False
    for event in _visible_backwards(row):
        if isinstance(event, Printed) and lines > 0:
            shown = last_lines(event.text, lines + 1)
            text = "\n".join(shown[-lines:])
            lines -= len(shown)
            if chunks and chunks[-1].kind == event.stream:
                text += "\n" + chunks.pop().content
            chunks.append(Chunk(event.stream, text))
        elif (
            isinstance(event, Displayed)
            and displays > 0
            and len((part := convert(event)).content) <= budget
        ):
            chunks.append(part)
            displays, budget = displays - 1, budget - len(part.content)
        else:
            cut = True
    chunks.reverse()
    if row.traceback:
        chunks.append(Chunk("stderr", "\n".join(last_lines(row.traceback, MAX_LINES))))
    return chunks, cut or lines < 0


def needs_front_end(data: dict[str, Any]) -> bool:
    """Return whether this is a widget, a Plotly figure or the like, which HTML cannot hold."""
    return any(kind.startswith("application/vnd.") for kind in data) and not any(
        kind == "text/html" or kind.startswith("image/") for kind in data
    )


def _rich(event: Displayed, own_cell: bool) -> Chunk:
    data = event.data
    if own_cell and needs_front_end(data):
        return Chunk("html", "")  # the status line shows it apart
    if "text/html" in data and (own_cell or "<script" not in data["text/html"].lower()):
        return Chunk("html", data["text/html"])
    if "text/markdown" in data:
        markdown = MarkdownIt("js-default")  # tables, and no raw HTML
        return Chunk("html", markdown.render(data["text/markdown"]))
    if "text/latex" in data:
        return Chunk("math", data["text/latex"])
    if "image/svg+xml" in data:
        return Chunk("image", svg_uri(data["image/svg+xml"]))
    for kind in ("image/png", "image/jpeg", "image/gif", "image/webp"):
        if kind in data:
            width = event.metadata.get(kind, {}).get("width")
            return Chunk("image", f"data:{kind};base64,{data[kind].strip()}", width)
    return _plain(event)


def _plain(event: Displayed) -> Chunk:
    return Chunk("stdout", "\n".join(last_lines(event.data.get("text/plain", ""), MAX_LINES)))
