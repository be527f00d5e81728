"""Each lesson runs as it is stored, and then its check runs again after its solution."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("lesson-*.ipynb"))
MOST_BYTES = 1e9
# Loopback is all that a lesson may reach.
OFFLINE = """
def _offline(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        assert "127.0.0.1" in repr(arguments), arguments
__import__("sys").addaudithook(_offline)
"""
# By lesson and cell: what the lesson's text says will be seen.
EXPECTED = {
    "1": {
        "patterns": r"(?s)A A A B B B  serial.*interleaved.*A A A B B B  serial.*interleaved",
        "sync-sync": r'2 done(?s:.*)sync task "apple" held up 1 other \("date"\)',
        "async-async": r"2 done(?!(?s:.*)held up)",
        "sync-async": r'2 done(?s:.*)sync task "apple" held up 1 other \("banana"\)',
        "async-sync": r"2 done(?!(?s:.*)held up)",
    },
    "2": {"resume": "Hello, Ada", "blocking": '"rude" blocked the event loop', "http": "4 done"},
    "3": {"cpus": "Two processes got", "compare": "as fast as thread", "copies": r"\['apple'\]"},
    "4": {
        "keyboard": "iRnE",
        "uses": r"invoiceRECEIPT(?s:.*)waited .*for `keyboard`",
        "race": "18 of 20 orders",
        "lock": r"(\d+) of \1 orders the result is 20",
        "deadlock": "4 of 6 orders end in deadlock",
    },
    "5": {"dialog": "4 done", "quiet": "2 done, 2 cancelled", "until": "1 done, 1 cancelled"},
    "6": {"alone": "6 done", "what-if": r"critical path, 1\.[34]", "real": "6 done"},
    "7": {
        "append": r"'total: 42', 'total: 42'\](?s:.*)\['total: 42'\]",
        "stop": r"100 in all\n.* 90 in all",
        "crash": 'Unsafe to repeat: "book"',
    },
}


def execute(notebook, folder):
    """The text under each cell, and the most memory that the kernel and its workers held."""
    client = NotebookClient(notebook, timeout=60, resources={"metadata": {"path": folder}})
    ended, sizes = threading.Event(), []

    def weigh():
        while not ended.wait(0.2):
            with suppress(psutil.Error, AttributeError, TypeError):  # while it starts or ends
                kernel = psutil.Process(client.km.provisioner.process.pid)
                sizes.append(sum(p.memory_info().rss for p in [kernel, *kernel.children(True)]))

    threading.Thread(target=weigh).start()
    try:
        client.execute()
    finally:
        ended.set()
    texts = {}
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        assert not [each for each in outputs if each.get("name") == "stderr"], cell.id
        texts[cell.id] = "".join(o.get("text") or o.data.get("text/plain", "") for o in outputs)
    return texts, max(sizes)


def test_there_are_seven():
    assert [path.name.split("-")[1] for path in LESSONS] == list(EXPECTED)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    sources = {cell.id: cell.source for cell in notebook.cells}
    assert any("**Predict:**" in source for source in sources.values())
    (solution,) = re.findall(r"```python\n(.*?)```", sources["solution"], re.DOTALL)
    new = nbformat.v4.new_code_cell
    notebook.cells = [
        new(OFFLINE),
        *notebook.cells,
        new(solution),
        new(sources["check"], id="again"),
    ]

    texts, size = execute(notebook, tmp_path)
    for cell, pattern in EXPECTED[path.name.split("-")[1]].items():
        assert re.search(pattern, texts[cell]), (cell, texts[cell])
    assert "✗ Not yet" in texts["check"]
    assert "✓ Correct" in texts["again"]
    print(f"{size / 1e6:.0f} MB")
    assert size < MOST_BYTES


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_it_says_when_one_cpu_hides_the_effect(tmp_path):
    cells = [
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
        "from flownb.lab.classroom import report_cpus; report_cpus()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    assert "One CPU hides the effect" in "".join(execute(notebook, tmp_path)[0].values())
