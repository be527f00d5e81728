"""pyplot has one current figure for the whole process, so the tasks that draw take turns.

The scheduler keeps apart the cells whose source shows that they draw. Any other cell takes its turn
when it first reaches for a figure, which may be deep inside a library.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flownb.engine.context import Attempt, current
from flownb.lanes import remote
from flownb.tracing.output import shell

_DOORS = ("get_active", "get_all_fig_managers", "get_fig_manager")  # to every open figure


class Easel:
    def __init__(self) -> None:
        self.holder: Attempt | None = None
        self._thread = 0  # the holder's
        self._changed = threading.Condition()
        self._cells: list[Attempt | None] = []  # that are running; a flow inside one is part of it
        self._real: dict[str, Any] = {}

    @contextmanager
    def offered(self, *, expected: bool) -> Iterator[None]:
        """Around a cell's code. Shows the figures that the cell leaves open."""
        with self._changed:
            self._cells.append(current.get())
            watched = self._watch()
        try:
            if expected:
                self._take()
            yield
        finally:
            try:
                # If this very cell imported pyplot, nothing can have told of its drawing.
                if self.holder is current.get() or not (watched or self.holder):
                    _show_figures()
            finally:
                self._leave()

    def _watch(self) -> bool:
        figures = _registry()
        if figures and not self._real:
            self._real = {name: vars(figures)[name] for name in _DOORS}
            for name in _DOORS:
                setattr(figures, name, staticmethod(self._taking(getattr(figures, name))))
        return bool(self._real)

    def _taking(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def taking(*args: Any) -> Any:
            self._take()
            return real(*args)

        return taking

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
            while self._real and not self._cells:
                setattr(_registry(), *self._real.popitem())


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)


def _show_figures() -> None:
    """What the inline backend does at the end of a cell."""
    pyplot: Any = sys.modules.get("matplotlib.pyplot")
    if not hasattr(pyplot, "get_fignums") or not pyplot.get_fignums():
        return
    if shell() is None:
        remote.display(*map(pyplot.figure, pyplot.get_fignums()))
        pyplot.close("all")
    elif "inline" in pyplot.get_backend():
        sys.modules["matplotlib_inline.backend_inline"].flush_figures()


easel = Easel()
