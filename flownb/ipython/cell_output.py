"""Puts a task's output below its cell, as if the kernel had executed the cell itself."""

import threading
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from flownb.cells.cell import Cell
from flownb.engine import events as ev
from flownb.tracing.output import echo
from flownb.views.basics import GREY, duration

if TYPE_CHECKING:
    from flownb.flow.progress import Progress

WORTH_A_MARK = 0.1  # seconds


class CellOutput:
    """Follows a run's log. A task that has started early keeps its output until it is `shown`."""

    def __init__(self, shell: Any, log: list[ev.Event], progress: "Progress") -> None:
        self._shell, self._log, self.progress = shell, ev.Cursor(log), progress
        self._lock = threading.RLock()
        self._task, self._context = "", Context()
        self._display_ids: set[str] = set()
        self._is_blank = True

    def show(self, task: str) -> None:
        """Have a task's output go to the cell that is executing now. With no name, none does."""
        with self._lock:
            self.follow()
            self._task, self._context, self._is_blank = task, copy_context(), True
            if (row := self.progress.rows.get(task)) and not row.superseded:
                for event in row.output:
                    self._emit(event)

    def follow(self, *_: object) -> None:
        with self._lock:
            for event in self._log.read():
                self.progress.apply(event)
                row = self.progress.rows.get(event.task)
                is_shown = row and self._task and self._task in (event.task, row.node.parent)
                if isinstance(event, ev.Conflicted):
                    if self._task in event.tasks and not self._is_blank:
                        self._emit(ev.Cleared(0.0, self._task))
                elif is_shown and isinstance(event, ev.Printed | ev.Displayed | ev.Cleared):
                    self._emit(event)

    def _emit(self, event: ev.Printed | ev.Displayed | ev.Cleared) -> None:
        self._is_blank = False
        self._context.copy().run(emit, self._shell, event, self._display_ids)


def emit(shell: Any, event: ev.Printed | ev.Displayed | ev.Cleared, display_ids: set[str]) -> None:
    if isinstance(event, ev.Displayed) and event.metadata.get("flownb") == "result":
        hook, metadata = shell.displayhook, event.metadata.copy()
        del metadata["flownb"]
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(event.data, metadata)
        hook.finish_displayhook()
    else:
        echo(event, display_ids)


def mark_reused(shell: Any, cell: Cell, seconds: float) -> None:
    """The time that imports took is only put off, or would not have been needed again."""
    names, imports = cell.source.names.binds, cell.source.summary.imports
    if seconds >= WORTH_A_MARK and not (imports and names.keys() <= imports.keys()):
        text = f"↺ reused, which saved {duration(seconds)}"
        html = f'<div style="color:{GREY};font-size:11px">{text}</div>'
        shell.display_pub.publish({"text/html": html, "text/plain": text}, {"flownb": "mark"})
