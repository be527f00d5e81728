"""Listeners tell `flownb run` what the queues in its process do, even outside any task."""

import logging
from collections.abc import Callable
from typing import Any

from flownb.queue.errors import log

WorkListener = Callable[[str, str, dict[str, Any]], object]
"""As a `work` ends, this is given the queue's name, the calling task if any, and the counts."""

work_listeners: list[WorkListener] = []


def listen(on_warning: Callable[[str], object], on_worked: WorkListener) -> None:
    def pass_on(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            on_warning(record.getMessage())
        return True

    log.addFilter(pass_on)  # a handler would stop Python printing the warnings
    work_listeners.append(on_worked)
