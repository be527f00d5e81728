"""A copy of a matplotlib figure, from which another process draws the same picture.

Drawing also changes a figure: it places the ticks and the axes. So one of which only a copy has
been drawn is *undrawn*, and is drawn here before any code gets to see it again.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flownb.tracing.figure_helper import Tables, surroundings, tables_now, using
from flownb.values.pickling import DEFINITIONS

# Code from anywhere else may read what the other process lacks, or take it long to import.
_PORTABLE = {"dateutil", "cycler", "matplotlib", "mpl_toolkits", "numpy", "pandas"}
_FIRED_BY_DRAWING = ("draw_event", "xlim_changed", "ylim_changed")


class Style(NamedTuple):
    """How a figure is to be printed, and the tables that matplotlib consults as it draws."""

    print_figure: Callable[[Any], Any]
    tables: Tables


class Copy(NamedTuple):
    data: bytes
    packages: set[str]
    looks: dict[str, Any]  # what IPython asks of a figure before it has the canvas print it


_undrawn: "WeakKeyDictionary[Any, Style]" = WeakKeyDictionary()


def style_now(print_figure: Callable[[Any], Any]) -> Style:
    return Style(print_figure, tables_now())


class _Copier(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.packages: set[str] = set()
        self._callbacks = sys.modules["matplotlib.cbook"].CallbackRegistry

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, DEFINITIONS):
            self.packages.add(obj.__module__.partition(".")[0])
        elif type(obj) is self._callbacks and obj.callbacks:
            for signal in _FIRED_BY_DRAWING:
                if obj.callbacks.get(signal, {}).keys() - obj._pickled_cids:
                    raise pickle.PicklingError("a copy would lack a callback")
        return NotImplemented


def copy_of(figure: Any, style: Style) -> Copy | None:
    """Return None if a copy might give another picture."""
    from matplotlib import colormaps

    copier, name = _Copier(file := io.BytesIO()), style.tables[0]["image.cmap"]
    with suppress(Exception):  # a lambda formats its ticks, say
        copier.dump((figure, style.tables, {name: colormaps[name]}))  # seaborn registers its own
        if (packages := copier.packages - sys.stdlib_module_names) <= _PORTABLE:
            epoch = getattr(sys.modules.get("matplotlib.dates"), "_epoch", None)
            rest = pickle.dumps((os.getcwd(), epoch, surroundings()))
            face, edge = figure.get_facecolor(), figure.get_edgecolor()
            looks = {"get_facecolor": lambda: face, "get_edgecolor": lambda: edge}
            return Copy(file.getvalue() + rest, packages, looks | {"axes": True, "dpi": figure.dpi})
    return None


def draw_copy(copy: Copy, style: Style, ask: Callable[[object], bytes | None]) -> Any:
    """Return the picture. Raises an error for anything that the kernel should show itself."""

    def print_figure(file: io.BytesIO, **options: Any) -> None:
        if (picture := ask((copy.data, options))) is None:
            raise RuntimeError("the copy gave a warning, or has other fonts or another locale")
        file.write(picture)

    canvas = SimpleNamespace(print_figure=print_figure)
    return style.print_figure(SimpleNamespace(canvas=canvas, **copy.looks))


def leave_undrawn(figure: Any, style: Style) -> None:
    _undrawn[figure] = style


def draw_here(figure: Any, style: Style) -> Any:
    _undrawn.pop(figure, None)
    with using(style.tables):
        return style.print_figure(figure)


def catch_up(objects: Iterable[object]) -> None:
    """Draw the undrawn figures among these objects."""
    given = set(map(id, objects)) if _undrawn else ()
    for figure, style in list(_undrawn.items()):
        if id(figure) in given:
            with suppress(Exception):  # its cell has shown that
                draw_here(figure, style)
