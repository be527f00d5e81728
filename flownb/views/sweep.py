"""The live view of a sweep: its progress, a growing table, and a plot of a numeric result."""

import math
import sys
import uuid
from itertools import cycle
from numbers import Real
from typing import Any

from flownb.cache import history
from flownb.engine.context import current
from flownb.flow.sweep import Sweep
from flownb.values.secrets import mask
from flownb.views import kernel, page
from flownb.views.labels import STYLES, TASK_COLOURS, one_line
from flownb.views.macros import environment, svg_uri
from flownb.views.refresher import Callback, refresh

MAX_ROWS, MAX_TICKS, MAX_LINES = 200, 8, 50
_MACROS: Any = environment.get_template("sweep.html").module


def display(sweep: Sweep) -> None:
    """Follow a sweep until it closes. Without a page, a terminal gets a line for each result."""
    has_page = kernel.running() is not None and current.get() is None
    update = _on_the_page(sweep) if has_page else _in_the_terminal(sweep)
    sweep.on_close = refresh(sweep.closed, [kernel.message_pump(), update], [update]).wait


def _on_the_page(sweep: Sweep) -> Callback:
    """Show the view, and return what brings it up to date."""
    from flownb.views import status  # slow, and a terminal has no need of it

    view, shown = uuid.uuid4().hex, None

    def update() -> None:
        nonlocal shown
        label = "" if sweep.closed.is_set() else "Stop now" if sweep.stop.requested else "Stop"
        if not label:
            status.on_click.pop(view, None)
        if (moment := (len(sweep.results), label)) != shown:
            page.publish(_bundle(sweep, status.button(view, label)), view, new=shown is None)
            shown = moment

    status.on_click[view] = lambda label: sweep.stop.cancel(now=label == "Stop now")
    update()
    return update


def _in_the_terminal(sweep: Sweep) -> Callback:
    seen: set[int] = set()

    def update() -> None:
        for number in sorted(set(sweep.results) - seen):
            seen.add(number)
            if sys.stderr.isatty():
                print(_line(sweep, number), file=sys.stderr)

    return update


def _line(sweep: Sweep, number: int) -> str:
    cells = zip([*sweep.values, *sweep.tasks], _cells(sweep, number), strict=True)
    return "  ".join([*map("=".join, cells), sweep.errors.get(number, "")]).rstrip()


def _cells(sweep: Sweep, number: int) -> list[str]:
    params = (history.shown(name, value) for name, value in sweep.combinations[number].items())
    results = sweep.results[number]
    return [*params, *(_brief(results[name]) if name in results else "" for name in sweep.tasks)]


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, Real | str | None):
        return one_line(mask(str(value)), 40)
    shape = getattr(value, "shape", "")
    if getattr(value, "ndim", 0) == 1 and len(value) < 10 and hasattr(value, "tolist"):
        return f"[{', '.join(map(_brief, value.tolist()))}]"
    is_short = not shape and isinstance(value, tuple | list | dict | set) and len(value) < 10
    return one_line(mask(repr(value)), 40) if is_short else f"{type(value).__name__} {shape}"


def _state(sweep: Sweep) -> str:
    if not sweep.closed.is_set():
        return "stopping" if sweep.stop.requested else "running"
    if len(sweep.results) < len(sweep.combinations):
        return "stopped"
    return "failed" if len(sweep.errors) == len(sweep.combinations) else "done"


def _bundle(sweep: Sweep, button: str) -> dict[str, str]:
    numbers, total = sorted(sweep.results.copy()), len(sweep.combinations)
    style = STYLES[_state(sweep)]
    some = {"reused": len(sweep.reused), "failed": len(sweep.errors)}
    counts = f"{len(numbers):,} of {total:,} combinations"
    counts += "".join(f", {count:,} {word}" for word, count in some.items() if count)
    listed = numbers[:MAX_ROWS]
    rows = [(_cells(sweep, n), one_line(sweep.errors.get(n, ""), 100)) for n in listed]
    hidden = f"… and {len(numbers) - MAX_ROWS:,} more" * (len(numbers) > MAX_ROWS)
    columns, plot = [*sweep.values, *sweep.tasks], _plot(sweep, numbers)
    fraction = len(numbers) / total
    html = _MACROS.view(sweep.flow, button, style, fraction, counts, columns, rows, hidden, plot)
    lines = [f"Sweep of {sweep.flow} {style}: {counts}", *(_line(sweep, n) for n in listed)]
    return {"text/html": str(html), "text/plain": "\n".join(lines)}


def _plot(sweep: Sweep, numbers: list[int]) -> str:
    """The parameter with the most values goes across, and the others make the lines."""
    results = {n: sweep.results[n] for n in numbers if n not in sweep.errors}
    numeric = [t for t in sweep.tasks if all(_is_number(r.get(t)) for r in results.values())]
    if len(numeric) != 1 or len(results) < 2:
        return ""
    across = max(sweep.values, key=lambda name: len(sweep.values[name]))
    places = list(dict.fromkeys(history.shown(across, c[across]) for c in sweep.combinations))
    xs = {text: round(66 + 280 * n / max(len(places) - 1, 1)) for n, text in enumerate(places)}
    heights = {number: float(result[numeric[0]]) for number, result in results.items()}
    low, high = min(heights.values()), max(heights.values())
    lines: dict[str, list[tuple[int, int]]] = {}
    for number, height in heights.items():
        shown = {name: history.shown(name, v) for name, v in sweep.combinations[number].items()}
        x, y = xs[shown.pop(across)], round(210 - 185 * (height - low) / (high - low or 1))
        label = "=".join(*shown.items()) if len(shown) == 1 else ", ".join(shown.values())
        lines.setdefault(label, []).append((x, y))
    ticks = [(x, one_line(text, 8)) for text, x in xs.items()][:: math.ceil(len(xs) / MAX_TICKS)]
    levels = [(210 - 185 * n // 2, f"{low + (high - low) * n / 2:.4g}") for n in range(3)]
    drawn = [
        (one_line(name, 18), colour, points)
        for (name, points), colour in zip(lines.items(), cycle(TASK_COLOURS))
    ]
    legend = len(drawn) <= len(TASK_COLOURS)
    plot = _MACROS.plot(numeric[0], across, ticks, levels, drawn[:MAX_LINES], legend)
    return svg_uri(str(plot).strip())


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(abs(value) < sys.float_info.max)
