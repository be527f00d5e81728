"""Under Run All, a cell's figures are drawn by another process while the next cells run.

The cell shows a figure's text at once, and the picture takes its place. Its result cannot be reused
until then, and the last cell waits for all of them.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import lru_cache
from traceback import walk_stack
from typing import Any

from flownb.cache.entry import UNDRAWN, output_to_json
from flownb.cache.store import open_store
from flownb.cells.cell import Cell
from flownb.cells.notebook import Notebook
from flownb.cells.prediction import predict
from flownb.engine.context import current, unobserved
from flownb.engine.events import Displayed
from flownb.flow import interrupts
from flownb.lanes.helper import HelperProcess
from flownb.lanes.job import summary
from flownb.lanes.load import cpus
from flownb.tracing import figure_helper, figures, patches
from flownb.tracing.output import show
from flownb.tracing.pyplot import pyplot_lock
from flownb.tracing.state import PATCHED
from flownb.values.libraries import unknown_among
from flownb.views import kernel

MAX_WAITING = 2  # figures; with more, the last cell would wait for them
_PLOTS = re.compile(r"(?m)^(?!\s*(#|%|import |from )).*(plot\w*|plt\.\w+|sns\.\w+)\(")
_INLINE = "matplotlib_inline.backend_inline"
_RUNS_NO_CODE = re.compile(r"\s*(!|%(config|env|cd|pwd|ls|pip|precision)\b)")


@dataclass
class _Drawing:
    cell: Cell
    figure: Any
    style: figures.Style
    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str = field(default_factory=lambda: os.urandom(16).hex())

    def fill_in(self, picture: Any) -> None:
        png, about = picture if isinstance(picture, tuple) else (picture, None)
        self.data = self.data | {"image/png": png}
        self.metadata = self.metadata | ({"image/png": about} if about else {})
        self._update()

    def draw_here(self) -> None:
        try:
            self.fill_in(figures.draw_here(self.figure, self.style))
        except Exception as error:
            self.data = {"text/plain": f"{self.data['text/plain']}\n{summary(error)}"}
            self._update()

    def _update(self) -> None:
        transient = {"display_id": self.display_id}
        content = {"data": self.data, "metadata": self.metadata, "transient": transient}
        kernel.broadcast("update_display_data", content)


class FigureDrawer:
    def __init__(self, notebook: Notebook, shell: Any) -> None:
        self._notebook, self._shell = notebook, shell
        self._thread = ThreadPoolExecutor(1, "flownb figures")
        # No task can have changed matplotlib in it.
        self._helper = HelperProcess(figure_helper.__file__)
        self._warming: Future[None] | None = None
        self._packages: set[str] = set()  # that the helper has, once it is warm
        self._pending: dict[Future[None], _Drawing] = {}
        self._is_off = cpus() < 2

    @contextmanager
    def around(self, cell: Cell, task: str, queued: list[str]) -> Iterator[None]:
        """Run a cell, behind which these wait."""
        if self._is_off or not queued:
            yield
            return
        texts = (cell.typed, *queued[:-1])
        if not self._warming and any(map(_looks_like_a_plot, texts)):
            self._warm({"matplotlib.pyplot"})
        formatter = self._shell.display_formatter
        format_here = formatter.format

        def format_value(value: Any, *args: Any, **options: Any) -> Any:
            kind = getattr(sys.modules.get("matplotlib.figure"), "Figure", None)
            if type(value) is kind and self._has_room() and _is_last_look(cell, task):
                with unobserved():
                    if self._send(cell, value, format_here):
                        return {}, {}
            return format_here(value, *args, **options)

        patch = patches.around_formatting(formatter, format_value)
        try:
            yield
        finally:
            patch.undo()

    def _warm(self, packages: set[str]) -> None:
        self._packages |= packages
        self._warming = self._submit(self._helper.call, sorted(packages))

    def _submit(self, function: Any, *arguments: Any) -> Future[None]:
        # In a task's context the call would count as that task's.
        return Context().run(lambda: self._thread.submit(function, *arguments))

    def _has_room(self) -> bool:
        waiting = sum(not future.done() for future in self._pending)
        return bool(self._warming and self._warming.done()) and waiting < MAX_WAITING

    def _send(self, cell: Cell, figure: Any, format_here: Any) -> bool:
        formatters = self._shell.display_formatter.formatters
        kinds = [name for name, each in formatters.items() if type(figure) in each.type_printers]
        if kinds != ["image/png"] or not figure.axes or not self._is_as_installed(cell):
            return False
        style = figures.style_now(formatters["image/png"].type_printers[type(figure)])
        metadata = sys.modules[_INLINE]._fetch_figure_metadata(figure) or {}
        if not (copy := figures.copy_of(figure, style)):
            return False
        if "pandas" in copy.packages - self._packages:
            self._warm({"pandas"})
            return False
        data, _ = format_here(figure, exclude=kinds)
        drawing = _Drawing(cell, figure, style, data, metadata)
        show(data, metadata | UNDRAWN, drawing.display_id)
        sys.stdout.flush()  # so that the picture cannot come before its place does
        figures.leave_undrawn(figure, style)
        self._pending[self._submit(self._draw, drawing, copy)] = drawing
        return True

    def _draw(self, drawing: _Drawing, copy: figures.Copy) -> None:
        drawing.fill_in(figures.draw_copy(copy, drawing.style, self._helper.call))

    def _is_as_installed(self, cell: Cell) -> bool:
        """Whether no cell down to this one can have changed matplotlib's own code."""
        notebook = self._notebook
        with notebook.lock:
            for other in notebook.cells[: cell.position + 1]:
                prediction, source = predict(other, notebook), other.source
                if source.opaque and not all(map(_RUNS_NO_CODE.match, _magics_in(source.text))):
                    return False
                if prediction.patches or unknown_among(prediction.libraries):
                    return False
                if other.result and (other.result.modules or PATCHED in other.result.outputs):
                    return False
        return True

    def collect(self, *, wait: bool) -> None:
        """Give the cells' results the pictures that have come, or all of them."""
        if wait and self._pending:
            self._wait()
        for future in [f for f in self._pending if f.done()]:
            error, drawing = future.exception(), self._pending.pop(future)
            if error:
                self._is_off = True  # so that further warnings come below their own cells
                drawing.draw_here()
            self._store(drawing)

    def _wait(self) -> None:
        try:
            interrupts.wait_until(lambda: all(future.done() for future in self._pending))
        except KeyboardInterrupt:
            with self._notebook.lock:
                for future in [f for f in self._pending if not f.done()]:
                    self._notebook.set_result(self._pending.pop(future).cell, None)
            self.close()

    def close(self) -> None:
        self._is_off = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._helper.kill()

    def _store(self, drawing: _Drawing) -> None:
        with self._notebook.lock:
            result = drawing.cell.result
            for place, event in enumerate(result.output if result else ()):
                if result and type(event) is Displayed and event.display_id == drawing.display_id:
                    event.data, event.metadata = drawing.data, drawing.metadata
                    store = open_store(self._notebook.folder)
                    store.commit()
                    if entry := store.by_id(result.stored.get("row", 0)):
                        entry.info["output"][place] = output_to_json(event)
                        store.rewrite(entry, entry.key, entry.info)


@lru_cache(maxsize=kernel.MAX_QUEUED)
def _looks_like_a_plot(text: str) -> bool:
    return bool(_PLOTS.search(text))


def _magics_in(text: str) -> list[str]:
    return re.findall(r"(?m)^\s*[%!].*|get_ipython", text)


def _is_last_look(cell: Cell, task: str) -> bool:
    """Whether the inline backend is showing a figure and closing it, as a cell's last act."""
    frames = [frame for frame, _ in walk_stack(sys._getframe())]
    inline = [f for f in frames if f.f_globals.get("__name__") == _INLINE]
    attempt, last = current.get(), cell.source.body[-1]
    is_closing = inline and inline[0].f_locals.get("close")
    if not (attempt and attempt.task == task and cell.is_implicit and is_closing):
        return False
    if pyplot_lock.ending is attempt:
        return True
    above = frames[frames.index(inline[-1]) :]
    caller = next(f for f in above if not f.f_globals.get("__name__", "").startswith("matplotlib"))
    match last:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "show"), [], [])) if not last.col_offset:
            code = caller.f_code
            place = (code.co_filename, code.co_name, caller.f_lineno)
            return place == (cell.source.filename, "<module>", last.lineno)
    return False
