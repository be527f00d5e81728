"""Prints, as JSON, in which order the tasks of each example ran, and how each ended."""

import json
import os
import sys
import tempfile

from flownb.engine import events as ev
from tests.cells.test_cases import CASES, write
from tests.notebook import Notebook


def history(case):
    write(case.get("files", {}))
    book = Notebook(case["cells"]).run_all()
    runs = [book.run("--sequential")]
    if "edit" in case:
        book.edit(*case["edit"])
    write(case.get("change", {}))
    runs.append(book.run("--sequential"))
    runs.append(book.restart().run_all().run("--sequential"))
    shown = book.show(case["show"])
    book.close()
    return shown, [list(filter(None, map(fact, run.events))) for run in runs]


def fact(event):
    match event:
        case ev.Planned():
            return [(node.name, node.lane, node.needs, node.after) for node in event.nodes]
        case ev.Waiting():
            return event.task, event.on
        case ev.Ended():
            return event.task, event.state
    return None


if __name__ == "__main__":
    found = {}
    # What a cell's own threads have done by its end is a matter of chance.
    for case in (case for case in CASES if "Thread" not in case["cells"]):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["FLOWNB_STORE"] = os.path.join(folder, ".flownb")
            found[case["name"]] = history(case)
    print(json.dumps(found), file=sys.__stdout__)
