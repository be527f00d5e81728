"""The script that draws copies of figures. It imports only matplotlib, to be ready in time."""

import gc
import io
import locale
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from typing import Any

Tables = list[dict[Any, Any]]
"""What matplotlib consults as it draws."""


def _tables() -> Tables:
    from matplotlib import colors, path, rcParams, units

    # All rectangles share one path, and `bar` has that follow the curves of polar axes.
    rectangle = vars(path.Path.unit_rectangle())
    return [rcParams, colors.get_named_colors_mapping(), units.registry, rectangle]


def tables_now() -> Tables:
    return [dict(dict.items(table)) for table in _tables()]


@contextmanager
def using(tables: Tables) -> Iterator[None]:
    def put(contents: Tables) -> None:
        for table, content in zip(_tables(), contents, strict=True):
            for key in dict.keys(table) - content.keys():
                dict.__delitem__(table, key)
            dict.update(table, content)
        sys.modules["matplotlib.colors"].get_named_colors_mapping().cache.clear()

    before = tables_now()
    put(tables)
    try:
        yield
    finally:
        put(before)


def surroundings() -> object:
    """Return what else bears on a picture, and cannot be sent along."""
    from matplotlib import __version__, font_manager

    return __version__, len(font_manager.fontManager.ttflist), locale.setlocale(locale.LC_ALL)


def _warm_up(packages: list[str]) -> None:
    """Load what a first picture needs."""
    gc.disable()
    for name in packages:
        import_module(name)
    figure = import_module("matplotlib.figure").Figure()
    figure.text(0, 0, "0")
    figure.savefig(io.BytesIO(), dpi=10)
    gc.freeze()
    gc.enable()


def _draw(copy: bytes, options: dict[str, Any]) -> bytes | None:
    """Return None if there is anything to say, which the kernel should say itself."""
    from matplotlib import colormaps, dates, pyplot

    file, picture, said = io.BytesIO(copy), io.BytesIO(), io.StringIO()
    figure, tables, default = pickle.load(file)
    vars(colormaps)["_cmaps"].update(default)
    folder, vars(dates)["_epoch"], expected = pickle.load(file)
    os.chdir(folder)
    pyplot.close(figure)
    with (
        using(tables),
        warnings.catch_warnings(record=True) as warned,
        redirect_stdout(said),
        redirect_stderr(said),
    ):
        warnings.simplefilter("always", UserWarning)
        figure.canvas.print_figure(picture, **options)
    return None if warned or said.tell() or surroundings() != expected else picture.getvalue()


if __name__ == "__main__":
    # Idle threads of BLAS would spin on the kernel's core.
    os.environ.update(MPLBACKEND="agg", OPENBLAS_NUM_THREADS="1")
    while True:
        request = pickle.load(sys.stdin.buffer)
        answer = _draw(*request) if type(request) is tuple else _warm_up(request)  # type: ignore[func-returns-value]
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
