"""pyplot has one current figure for the whole process, so the tasks that draw take turns.

The scheduler keeps apart the cells whose source shows that they draw. Any other cell takes its turn
when it first reaches for a figure, which may be deep inside a library.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flownb.engine.context import Attempt, current
from flownb.tracing import patches
from flownb.tracing.output import shell


class PyplotLock:
    def __init__(self) -> None:
        self.holder: Attempt | None = None
        self.ending: Attempt | None = None  # the one whose code has run, as its figures are shown
        self._thread = 0  # the holder's
        self._changed = threading.Condition()
        self._cells: list[Attempt | None] = []  # that are running; a flow inside one is part of it
        self._patches: patches.Patches | None = None

    @contextmanager
    def around_cell(self, display: Callable[..., object], *, expected: bool) -> Iterator[None]:
        """Take the lock when the cell first needs it, and show the figures that it leaves open."""
        with self._changed:
            self._cells.append(current.get())
            self._patches = patched = self._patches or patches.before_using_figures(self._take)
        try:
            if expected:
                self._take()
            yield
        finally:
            try:
                # If this very cell imported pyplot, nothing can have told of its drawing.
                if self.holder is current.get() or not (patched or self.holder):
                    self.ending = current.get()
                    show_figures(display)
            finally:
                self.ending = None
                self._leave()

    def _take(self) -> None:
        attempt = current.get()
        with self._changed:
            while (
                attempt
                and attempt in self._cells
                and not attempt.over
                and self.holder is not attempt
            ):
                if self.holder is None or self.holder.over:
                    self.holder, self._thread = attempt, threading.get_ident()
                elif self._thread == threading.get_ident():
                    return  # both are coroutines, so waiting would stop the holder too
                else:
                    self._changed.wait(0.1)  # nothing announces that an attempt was abandoned

    def _leave(self) -> None:
        with self._changed:
            self._cells.remove(current.get())
            if self.holder is current.get():
                self.holder = None
                self._changed.notify_all()
            if self._patches and not self._cells:
                self._patches.undo()
                self._patches = None


def keeps_figures() -> bool:
    """Whether figures stay open for the next cell, as they do with any backend but the inline."""
    settings = getattr(sys.modules.get("matplotlib"), "rcParams", {})
    backend = dict.get(settings, "backend")  # asking it properly would make it choose one
    return "inline" not in (backend if isinstance(backend, str) else os.getenv("MPLBACKEND", ""))


def open_figures() -> list[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.get_fignums() if hasattr(pyplot, "get_fignums") else []  # type: ignore[union-attr]


def close_figures() -> None:
    if open_figures():
        sys.modules["matplotlib.pyplot"].close("all")


def show_figures(display: Callable[..., object]) -> None:
    """Do what the inline backend does at the end of a cell."""
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    if not open_figures():
        return
    if shell() is None:
        display(*map(pyplot.figure, pyplot.get_fignums()))
        close_figures()
    elif "inline" in pyplot.get_backend():
        _refine_layouts(pyplot)
        sys.modules["matplotlib_inline.backend_inline"].flush_figures()


def _refine_layouts(pyplot: Any) -> None:
    """After a cell pyplot draws each figure once, which shows only in an automatic layout."""
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    for figure in (manager.canvas.figure for manager in managers if pyplot.isinteractive()):
        if figure.stale and (figure.get_constrained_layout() or figure.get_tight_layout()):
            with suppress(Exception):  # showing it meets the error again
                figure.draw_without_rendering()


pyplot_lock = PyplotLock()
