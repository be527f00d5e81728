"""Outputs that are replaced in place, and the widget that follows JupyterLab's live page.

A page ignores updates to an output once it has been reloaded, or the cell has been cut and pasted.
So the widget applies them itself, to the outputs that are saved. See `browser/page.js`.
"""

from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

from flownb.tracing.output import shell
from flownb.views import kernel

MAX_VIEWS_A_CELL = 20

readers: list[Callable[[str, str, list[Any]], None]] = []
"""Each is given every version of the page, with the notebook's name and its cells."""
_origins: dict[str, dict[str, str]] = {}  # by view: its cell, and the request that showed it
_outputs: dict[str, dict[str, tuple[Any, Any]]] = {}  # by cell and view: data and metadata


@cache
def _reader() -> Any:
    from flownb.views.widget import Widget, asset

    class PageReader(Widget):
        _esm = asset("page.js")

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

    widget.listen(on_message)
    return widget


def close_reader() -> None:
    if _reader.cache_info().currsize:
        _reader().close()
        _reader.cache_clear()


def publish(
    data: dict[str, Any], view: str, metadata: Any = None, *, new: bool, is_first: bool = False
) -> None:
    """Show an output in the running cell, or replace one wherever it is.

    It `is_first` if the cell has printed nothing that it should follow.
    """
    if new:
        _remember(view)
    if origin := _origins.get(view):
        metadata = {**(metadata or {}), "flownb_view": origin}
        _outputs[origin["cell"]][view] = data, metadata
    content = {"data": data, "metadata": metadata or {}, "transient": {"display_id": view}}
    if new and not is_first:
        shell().display_pub.publish(**content)
    else:
        kernel.broadcast("display_data" if new else "update_display_data", content)


def follow_live_page() -> bool:
    """Have the page report its cells, if the request is from JupyterLab or its kin."""
    sent = kernel.request().get("metadata", {}) if kernel.running() else {}
    return "deletedCells" in sent and "cellId" in sent and bool(_reader())


def _remember(view: str) -> None:
    if not follow_live_page():
        return
    request = kernel.request()
    cell, turn = request["metadata"]["cellId"], request["header"]["msg_id"]
    views = _outputs.setdefault(cell, {})
    for old in list(views):
        if _origins[old]["turn"] != turn or len(views) >= MAX_VIEWS_A_CELL:
            del views[old], _origins[old]
    _origins[view] = {"id": view, "cell": cell, "turn": turn}
