"""`--report`: one HTML file that needs no other, and no network."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader

from flownb.cli.common import write_private
from flownb.cli.screen import Screen
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import Row
from flownb.tracing.output import masked
from flownb.values.secrets import is_secret, mask
from flownb.views import graph, markup, output
from flownb.views.labels import STYLES

if TYPE_CHECKING:
    from flownb.cli.execution import Execution


def write(
    path: Path,
    screen: Screen,
    params: dict[str, str],
    execution: "Execution | None",
    store: Path,
) -> None:
    progress = screen.progress
    rows = _notebook_rows(execution) if execution else progress.tasks()
    sections, room = [], markup.MAX_OUTPUT_BYTES
    for row in rows:
        if room > 0 or row.state == "failed":
            html = output.html(row)
            room -= len(html)
            sections += [(row.node.name, STYLES[row.state], html)] if html else []
    environment = Environment(loader=PackageLoader("flownb.cli", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        title=progress.opened.flow,
        started=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(progress.opened.clock)),
        params={
            name: "[hidden]" if is_secret(name, value) else mask(value)
            for name, value in params.items()
        },
        heading=markup.heading(progress, "only plain cells" if execution else "no tasks"),
        items=screen.items,
        failed=STYLES["failed"],
        graph=graph.html(progress),
        table=markup.table(progress),
        of_notebook=execution is not None,
        sections=sections,
        cut=room <= 0,
    )
    write_private(path, page, store)


def _notebook_rows(execution: "Execution") -> Iterator[Row]:
    """The tasks and the plain cells, as they stand in the notebook."""
    in_cells, clock = set(), execution.progress.opened.clock
    for number, cell, row in execution.rows():
        if row and not (row.node.plain and cell.execution_count):
            in_cells.add(row.node.name)
            yield row
        else:
            failed = row is not None and row.state == "failed"
            shown: Any = [masked(event) for event in _events(cell.outputs, clock)]
            trace = row.traceback or row.error if row and failed else ""
            state = "failed" if failed else "done"
            yield Row(Node(f"cell [{number}]"), state, output=shown, traceback=trace)
    functions = (row for row in execution.progress.tasks() if not row.node.plain)
    yield from (row for row in functions if row.node.name not in in_cells)


def _events(outputs: list[Any], clock: float) -> Iterator[ev.Event]:
    for each in outputs:
        if each.output_type == "stream":
            yield ev.Printed(0.0, "", each.text, each.name)
        # The page opens with the dashboard of the notebook's own run, which began at `clock`.
        elif "data" in each and each.metadata.get("flownb_run") != clock:
            yield ev.Displayed(0.0, "", each.data, each.metadata)
