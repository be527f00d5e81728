"""A notebook's cells as a page or a file has them, whether or not they have been executed."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

TASK_LINE = re.compile(r"\A(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*%%task\b[ \t]*([^\s#-]\S*)?.*")


class Entry(NamedTuple):
    id: str
    text: str  # empty unless it is a code cell
    tags: Iterable[str] = ()

    @property
    def task(self) -> str | None:
        """The name on its `%%task` line, which may be empty. None for a plain cell."""
        line = TASK_LINE.match(self.text)
        return line and (line[1] or "")


class Outline:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        self.places = {entry.id: place for place, entry in enumerate(self.entries) if entry.id}
        self.by_text: dict[str, list[int]] = {}
        for place, entry in enumerate(self.entries):
            self.by_text.setdefault(entry.text.strip(), []).append(place)
        self.tasks = [entry for entry in self.entries if entry.task is not None]

    def entry(self, cell_id: str) -> Entry | None:
        return self.entries[self.places[cell_id]] if cell_id in self.places else None

    def place_of(self, cell_id: str, text: str) -> int | None:
        """Find a cell by its id, or else by its text if only one cell has that."""
        if cell_id in self.places:
            return self.places[cell_id]
        places = self.by_text.get(text.strip(), []) if text else []
        return places[0] if len(places) == 1 else None


class SavedFile:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.outline = Outline()
        self.time = 0.0
        self._stamp: object = None

    def refresh(self) -> bool:
        """Read the file if it has changed. One that is missing or half-written changes nothing."""
        if self.path is None:
            return False
        try:
            status = self.path.stat()
            if (status.st_mtime_ns, status.st_size) == self._stamp:
                return False
            self._stamp = (status.st_mtime_ns, status.st_size)
            self.outline = Outline(map(_entry, json.loads(self.path.read_bytes())["cells"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return False
        self.time = status.st_mtime
        return True


def _entry(cell: dict[str, Any]) -> Entry:
    text = "".join(cell.get("source", "")) if cell["cell_type"] == "code" else ""
    return Entry(cell.get("id", ""), text, cell.get("metadata", {}).get("tags", ()))
