"""Keeps the notebook in step with its front end: the live page, deleted cells and its name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flownb.cache.store import open_store
from flownb.cells import declarations
from flownb.cells.cell import Section
from flownb.cells.notebook import Notebook
from flownb.cells.outline import Entry, Outline, SavedFile
from flownb.db.folder import flow_name
from flownb.ipython import front_end
from flownb.views import kernel, page

RETRY_SECONDS = 0.3
MAX_VERSIONS = 100  # of the page, for the requests that are still queued


class PageFollower:
    def __init__(self, shell: Any, notebook: Notebook, on_edit: Callable[[], None]) -> None:
        self._shell, self._notebook, self._on_edit = shell, notebook, on_edit
        self._outlines: dict[str | None, Outline] = {}  # by version, the latest last
        self._name = ""  # of the notebook, on the live page
        self._is_due = False  # the latest version is about to be shown
        self._deleted: set[str] = set()
        self._searched = -1  # how many cells there were at the last search for the file
        page.readers.append(self._receive)
        loader = front_end.request(shell)
        if not kernel.running() or "load_ext" in kernel.request_text():
            notebook.page.start_pass(has_id=bool(loader.cell_id))
        self._locate(loader)

    def close(self) -> None:
        page.readers.remove(self._receive)

    def outline(self, version: str | None) -> Outline | None:
        return self._outlines.get(version)

    def _receive(self, version: str, name: str, cells: list[list[Any]]) -> None:
        """Take a new version of the live page, on any thread."""
        recent = list(self._outlines.items())[-MAX_VERSIONS:]
        self._outlines = dict([*recent, (version, Outline(Entry(*cell) for cell in cells))])
        self._name = name
        if not self._is_due:
            self._is_due = True
            kernel.when_idle(self._show_latest)

    def _show_latest(self) -> None:
        notebook, self._is_due = self._notebook, False
        if self._receive not in page.readers:
            return
        if notebook.executing or notebook.active:
            self._is_due = kernel.when_idle(self._show_latest, RETRY_SECONDS)
            return
        with notebook.lock:
            self.follow_latest()
        self._on_edit()

    def follow_latest(self) -> None:
        """Take the live page's order. A cell that has gone stays for now, as it may be pasted."""
        notebook = self._notebook
        notebook.page.live = next(reversed(self._outlines.values()), None)
        if notebook.page.follow():
            notebook.reorder()
        self._follow_name()

    def follow(self, request: front_end.Request, live: Outline | None) -> None:
        notebook = self._notebook
        notebook.page.live = live
        # Every request of a Run All repeats the list, with the cells that were pasted back.
        deleted, earlier = set(request.deleted or ()), self._deleted
        self._deleted = deleted
        for cell_id in deleted - earlier - {request.cell_id}:
            if cell_id in notebook.by_id and not (live and cell_id in live.places):
                declarations.remove(notebook, notebook.by_id[cell_id])
        if request.deleted is not None or (request.cell_id is None and kernel.running()):
            notebook.page.top_loads = True  # so no other cell is taken for the top
        if notebook.page.saved.path is None:
            self._locate(request)
        self._follow_name()

    # The notebook's name.

    def _locate(self, request: front_end.Request) -> None:
        notebook = self._notebook
        if request.is_colabs:  # it has no file, but keeps its cells' ids
            if notebook.section.resume is False:
                self._name_flow(f"notebook {request.cell_id}")
        elif request.cell_id:
            self.use_session_name(request.cell_id)

    def use_session_name(self, cell_id: str | None) -> None:
        if path := front_end.notebook_path(self._shell, cell_id):
            self._use(path)

    def find_file(self) -> None:
        """Without ids, a file counts only if it has these cells. A child kernel inherits a name."""
        notebook = self._notebook
        if notebook.section.resume is not False or self._searched == len(notebook.cells):
            return
        self._searched = len(notebook.cells)
        named = front_end.notebook_path(self._shell, None)
        texts = {cell.typed.strip() for cell in notebook.cells} - {""}
        tasks = {cell.typed.strip() for cell in notebook.tasks} - {""}
        if path := front_end.find_notebook(named, texts, tasks):
            with notebook.lock:
                self._use(path)

    def _follow_name(self) -> None:
        notebook = self._notebook
        old, flow = notebook.page.saved.path, notebook.section.flow
        if not self._name or notebook.active or (old and old.name == self._name):
            return
        self._use((old.parent if old else Path.cwd()) / self._name)
        if old and not old.exists() and notebook.folder.exists():
            open_store(notebook.folder).rename_flow(flow, notebook.section.flow)

    def _use(self, path: Path) -> None:
        self._notebook.page.saved = SavedFile(path)
        self._name_flow(flow_name(path, self._notebook.folder))

    def _name_flow(self, name: str) -> None:
        self._notebook.section = Section(name)
        self._notebook.reorder()
