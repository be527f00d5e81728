"""The base of our widgets. Importing it is slow, so that waits until one is shown."""

from importlib.resources import files

import anywidget


def asset(name: str) -> str:
    return files("flownb.views").joinpath("browser", name).read_text(encoding="utf-8")


class Widget(anywidget.AnyWidget):
    layout = None  # by default it is a second widget, which closing this one would leave behind
