"""Outputs that are replaced in place, and the widget that follows JupyterLab's live page.

A page ignores updates to an output once it has been reloaded, or the cell has been cut and pasted.
So the widget applies them itself, to the outputs that are saved. See `browser/page.js`.
"""

from collections.abc import Callable
from contextvars import Context
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

import anywidget

from flownb.tracing.output import shell
from flownb.views import kernel

MAX_VIEWS_A_CELL = 20

readers: list[Callable[[str, str, list[Any]], None]] = []
"""Each is given every version of the page, with the notebook's name and its cells."""
_origins: dict[str, dict[str, str]] = {}  # by view: its cell, and the request that showed it
_outputs: dict[str, dict[str, tuple[Any, Any]]] = {}  # by cell and view: data and metadata


def asset(name: str) -> str:
    return files("flownb.views").joinpath("browser", name).read_text(encoding="utf-8")


class Widget(anywidget.AnyWidget):
    layout = None  # by default it is a second widget, which closing this one would leave behind


class PageReader(Widget):
    _esm = asset("page.js")


@cache
def _reader() -> PageReader:
    widget, pages = PageReader(), count()

    def on_message(message: Any) -> None:
        match message:
            case {"do": "page", "version": str(version), "name": str(name), "cells": list(cells)}:
                for reader in readers:
                    reader(version, name, cells)
            case {"do": "greet"} if next(pages):  # it was reloaded, and may have missed updates
                for views in list(_outputs.values()):
                    for data, metadata in list(views.values()):
                        widget.send({"data": data, "metadata": metadata})

    widget.on_msg(lambda _, message, buffers: on_message(message))
    kernel.listen(widget.model_id, on_message)
    return widget


def close_reader() -> None:
    if _reader.cache_info().currsize:
        kernel.unlisten(_reader().model_id)
        _reader().close()
        _reader.cache_clear()


def publish(data: dict[str, Any], view: str, metadata: Any = None, *, new: bool) -> None:
    """Show an output in the running cell, or replace one wherever it is."""
    if new:
        _remember(view)
    if origin := _origins.get(view):
        metadata = {**(metadata or {}), "flownb_view": origin}
        _outputs[origin["cell"]][view] = data, metadata
    options = {"transient": {"display_id": view}, "update": not new}
    if new:
        shell().display_pub.publish(data, metadata, **options)
    else:
        # Outside any context it is sent in the name of the cell that runs now. nbclient
        # ignores it otherwise.
        Context().run(shell().display_pub.publish, data, metadata, **options)


def _remember(view: str) -> None:
    request = kernel.request()
    sent = request.get("metadata", {})
    if (
        "deletedCells" not in sent or "cellId" not in sent
    ):  # so it is not from JupyterLab or its kin
        return
    _reader()
    cell, turn = sent["cellId"], request["header"]["msg_id"]
    views = _outputs.setdefault(cell, {})
    for old in list(views):
        if _origins[old]["turn"] != turn or len(views) >= MAX_VIEWS_A_CELL:
            del views[old], _origins[old]
    _origins[view] = {"id": view, "cell": cell, "turn": turn}
