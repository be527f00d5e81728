"""A copy of a matplotlib figure, from which another process draws the same picture.

Drawing also changes a figure: it places the ticks and the axes. So one of which only a copy has
been drawn is *undrawn*, and is drawn here before any code gets to see it again.
"""

import io
import locale
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flownb.values.pickling import DEFINITIONS

# Code from anywhere else may read what the other process lacks, or take it long to import.
_PORTABLE = {"dateutil", "cycler", "matplotlib", "mpl_toolkits", "numpy", "pandas"}
_FIRED_BY_DRAWING = ("draw_event", "xlim_changed", "ylim_changed")


class Style(NamedTuple):
    """How a figure is to be printed, and the tables that matplotlib consults as it draws."""

    print_figure: Callable[[Any], Any]
    tables: list[dict[Any, Any]]


class Copy(NamedTuple):
    data: bytes
    packages: set[str]


_undrawn: "WeakKeyDictionary[Any, Style]" = WeakKeyDictionary()


def _tables() -> list[dict[Any, Any]]:
    from matplotlib import colors, rcParams, units

    return [rcParams, colors.get_named_colors_mapping(), units.registry]


def _surroundings() -> object:
    """Return what else bears on a picture, and cannot be sent along."""
    from matplotlib import __version__, font_manager

    return __version__, len(font_manager.fontManager.ttflist), locale.setlocale(locale.LC_ALL)


def style_now(print_figure: Callable[[Any], Any]) -> Style:
    return Style(print_figure, [dict(dict.items(table)) for table in _tables()])


@contextmanager
def _using(style: Style) -> Iterator[None]:
    def put(tables: list[dict[Any, Any]]) -> None:
        for table, content in zip(_tables(), tables, strict=True):
            for key in dict.keys(table) - content.keys():
                dict.__delitem__(table, key)
            dict.update(table, content)
        sys.modules["matplotlib.colors"].get_named_colors_mapping().cache.clear()

    before = style_now(style.print_figure)
    put(style.tables)
    try:
        yield
    finally:
        put(before.tables)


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
            rest = pickle.dumps((style.print_figure, epoch, _surroundings()))
            return Copy(file.getvalue() + rest, packages)
    return None


def draw_copy(data: bytes) -> Any:
    """Return the picture. Raises an error for anything that the kernel should show itself."""
    from matplotlib import colormaps, dates, pyplot

    file = io.BytesIO(data)
    figure, tables, default = pickle.load(file)
    vars(colormaps)["_cmaps"].update(default)
    print_figure, vars(dates)["_epoch"], expected = pickle.load(file)
    pyplot.close(figure)
    if _surroundings() != expected:
        raise RuntimeError("this process has other fonts or another locale")
    with _using(Style(print_figure, tables)), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        picture = print_figure(figure)
    if warned:
        raise RuntimeError(warned[0].message)
    return picture


def warm_up(packages: list[str]) -> None:
    """Load what a first picture needs."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin on the kernel's core
    from IPython.core.pylabtools import print_figure
    from matplotlib import pyplot

    for name in packages:
        import_module(name)
    figure, _ = pyplot.subplots()
    print_figure(figure)  # type: ignore[no-untyped-call]
    pyplot.close(figure)


def leave_undrawn(figure: Any, style: Style) -> None:
    _undrawn[figure] = style


def draw_here(figure: Any, style: Style) -> Any:
    _undrawn.pop(figure, None)
    with _using(style):
        return style.print_figure(figure)


def catch_up(objects: Iterable[object]) -> None:
    """Draw the undrawn figures among these objects."""
    given = set(map(id, objects)) if _undrawn else ()
    for figure, style in list(_undrawn.items()):
        if id(figure) in given:
            with suppress(Exception):  # its cell has shown that
                draw_here(figure, style)
