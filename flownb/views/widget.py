"""The base of our widgets. Importing it is slow, so that waits until one is shown."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget

from flownb.views import kernel


def asset(name: str) -> str:
    return files("flownb.views").joinpath("browser", name).read_text(encoding="utf-8")


class Widget(anywidget.AnyWidget):
    layout = None  # by default it is a second widget, which closing this one would leave behind

    def listen(self, handle: Callable[[Any], None]) -> bool:
        """Pass the page's messages to `handle`. Return whether they come while a cell runs."""
        self.on_msg(lambda _, message, buffers: handle(message))
        return kernel.listen(self.model_id, handle)

    def close(self) -> None:
        if self.comm:
            kernel.unlisten(self.model_id)
        super().close()
