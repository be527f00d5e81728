"""A stored result in a folder that has been moved or copied."""

import os
from pathlib import PurePath
from typing import Any


def moved_here(stored: dict[str, Any], *, is_kept: bool) -> dict[str, Any]:
    """Return a stored trace as the working folder would have it, if its result holds there too."""
    old, relative = stored["folder"], stored.get("movable")
    # What was paid for follows a folder that has gone, where no file of the original is at risk.
    if relative is None and not (is_kept and "snapshot" in stored and not os.path.exists(old)):
        return stored

    def here(path: str) -> str:
        moves = relative.get(path) if relative else PurePath(path).is_relative_to(old)
        return os.path.abspath(os.path.relpath(path, old)) if moves else path

    moved = stored | {"folder": os.getcwd(), "cleared": [*map(here, stored.get("cleared", ()))]}
    moved["reads"] = [[how, here(path), state] for how, path, state in stored.get("reads", ())]
    for name in stored.keys() & {"writes", "appends", "movable"}:
        moved[name] = {here(path): state for path, state in stored[name].items()}
    return moved
