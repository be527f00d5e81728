import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.cli.command import data, notebook, shown, states

REALISTIC = Path(__file__).parent.parent / "cells" / "realistic"
AWKWARD = [
    "from __future__ import annotations\nimport sys\nfrom IPython.display import *",
    "%matplotlib inline\nimport matplotlib.pyplot as plt",
    "# only a comment",
    "x: Later = [1, 2]\nprint('out')\nsys.stdout.flush()\nprint('err', file=sys.stderr)",
    "display(Markdown('**bold**'))\nx.append(3)\nx",
    "len(_)",
    "x;",
    "print('gone')\nclear_output()\nprint('kept')",
    "handle = display('old', display_id=True)\nhandle.update('new')",
    "!echo shell",
    "plt.plot(x)\nplt.title('t')",
    "import asyncio\nawait asyncio.sleep(0, 5)",
    ("x[9]", "raises-exception"),
    "print(x, end='')",
]


def plainly(path):
    node = nbformat.read(path, 4)
    NotebookClient(node, resources={"metadata": {"path": str(path.parent)}}).execute()
    return node


def steady(node):
    """Without memory addresses, which differ between two plain runs as well."""
    cells = json.dumps(shown(node))
    return json.loads(re.sub(r"x[0-9a-f]{8,}&gt;", "", cells))


def check(cells):
    paths = [Path(folder, "nb.ipynb") for folder in ("plain", "tasks")]
    for path in paths:
        path.parent.mkdir()
        notebook(*cells, path=path)
    expected, runs = steady(plainly(paths[0])), []
    for _ in range(2):
        runs.append(states("run", paths[1], "--every-cell", "--output", "out.ipynb"))
        assert steady("out.ipynb") == expected
    return runs


@pytest.mark.parametrize("path", sorted(REALISTIC.glob("*.py")), ids=lambda path: path.stem)
def test_outputs_equal_a_plain_runs_when_computed_and_when_reused(path):
    cells = [cell.strip() for cell in re.split(r"(?m)^# %%.*\n", path.read_text())]
    first, second = check([cell for cell in cells if cell])
    assert set(first.values()) == {"done"}
    assert list(second.values()).count("reused") > len(second) / 3


def test_every_kind_of_output():
    check(AWKWARD)


def test_independent_cells_overlap():
    path = notebook(
        "import threading, time\nboth = threading.Barrier(2, timeout=30)",
        "a = both.wait()",
        "b = both.wait()",
    )
    assert list(states("run", path, "--every-cell").values()) == ["done"] * 3


def test_unnamed_cells_and_a_queue_are_described_plainly():
    def reasons(*cells):
        notebook("import os\nimport glob", *cells)
        tasks = data("run", "nb.ipynb", "--every-cell")["tasks"]
        return {row["task"]: row["reason"] for row in tasks}

    queue = ("import flownb\nq = flownb.Queue('q')", "%%task jobs\njobs = len(q.items())")
    reasons("print(1)", *queue)
    said = reasons("print(2)", *queue)
    assert list(said) == ["import os", "print(2)", "jobs"]
    assert (said["print(2)"], said["jobs"]) == ("it is new, or was edited", "it uses a queue")


def test_a_cell_that_is_postponed_while_a_plain_one_below_ends_gets_its_turn():
    notebook("a = 1", "b = 2", "import flownb\nc = flownb.__name__", "%%task d\nd = c")
    assert states("run", "nb.ipynb", "--every-cell") == dict.fromkeys("abd", "done")
