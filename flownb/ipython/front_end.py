"""What each front end tells the kernel about the cell that it sends, and about its notebook."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from flownb.cells.outline import SavedFile

_REMOTE_SUFFIX = re.compile(r"(-jvsc)?(-?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})+(?=\.ipynb$)")


class Request(NamedTuple):
    cell_id: str | None = None
    deleted: Sequence[str] | None = None  # only JupyterLab and its kin send this
    page: str | None = None  # the version of the live page that it was sent from
    is_colabs: bool = False


def request(shell: Any, cell_id: str | None = None) -> Request:
    """Return what came with the request that is being executed."""
    kernel = getattr(shell, "kernel", None)
    return request_in(kernel.get_parent("shell") if kernel else {}, cell_id)


def request_in(message: dict[str, Any], cell_id: str | None = None) -> Request:
    sent = message.get("metadata", {})
    colabs = sent.get("colab", {}).get("cell_id")
    cell_id = cell_id or sent.get("cellId") or colabs
    return Request(cell_id, sent.get("deletedCells"), sent.get("flownbPage"), bool(colabs))


def notebook_path(shell: Any, cell_id: str | None) -> Path | None:
    """Return the notebook's path as the front end gives it. It may be another machine's."""
    name = shell.user_ns.get("__vsc_ipynb_file__")
    if not name and (cell_id or "").startswith("vscode-notebook-cell:"):
        name = unquote(urlsplit(cell_id or "").path)
    name = name or _REMOTE_SUFFIX.sub("", os.environ.get("JPY_SESSION_NAME", ""))
    if not Path(name).suffix or os.path.isdir(name):  # a console's session has none
        return None
    # A kernel starts in its notebook's folder, whatever the server or the editor calls that.
    path = Path(name)
    folder = path.parent if path.is_absolute() and path.parent.is_dir() else Path()
    return folder.resolve() / re.split(r"[/\\]", name)[-1]


def find_notebook(named: Path | None, texts: set[str], tasks: set[str]) -> Path | None:
    """Return the one notebook that shares most of these cells. nbclassic names only the folder."""
    if named and not named.exists():
        return named
    folder, shared = os.environ.get("JPY_SESSION_NAME", ""), {}
    beside = Path(folder).resolve().glob("*.ipynb") if os.path.isdir(folder) else ()
    for path in [named] if named else beside:
        (saved := SavedFile(path)).refresh()
        cells = saved.outline.by_text.keys()
        if cells & tasks if tasks else cells >= texts:
            shared[path] = len(cells & texts), -len(cells)
    best = [path for path, score in shared.items() if score == max(shared.values())]
    return best[0] if len(best) == 1 else None
