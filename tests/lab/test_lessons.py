"""Each lesson runs as it is stored, and then its check marks right and wrong answers."""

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

FETCH = "async def fetch():\n    "
SQUARES = "def squares():\n    return [n * n for n in range(5)]\n"
WATCHERS = 'watcher("Overwrite?"), watcher("Keep format?")'
EDIT = "async def edit():\n    async with flownb.uses('{}'):\n        "
BOOK = "def book(invoice):\n    "
# By lesson: an answer, and what its mark says. The right ones hold the solutions' other claims.
ANSWERS = {
    "1": {
        'robot = Parallel(async_("progress"), sync("close"), sync("save"))': "closed before",
        'robot = Parallel(Sequence(async_("save"), sync("close")), async_("progress"))': "lanes",
        'robot = Sequence(async_("progress"), sync("save"), sync("close"))': "serial",
        'robot = Parallel(async_("progress"), sync("save"), sync("close"))': "Correct",
    },
    "2": {
        FETCH + "await asyncio.sleep(0.1)\n    return download()": "one request at a time",
        FETCH + "await asyncio.sleep(0.1)\n    return 'page news'": "must download",
        "def fetch():\n    return download()": "async def",
        FETCH
        + "return await asyncio.get_running_loop().run_in_executor(None, download)": "Correct",
    },
    "3": {
        SQUARES + "def total():\n    return sum(squares())": "computes in the kernel",
        SQUARES + "def total():\n    return sum(found)": "Give it a parameter",
        "def squares():\n    pass\ndef total():\n    return 30": "leaves its process",
    },
    "4": {
        EDIT.format("excel") + "pass\n    async with flownb.uses('keyboard'):\n"
        "        sheet['A1'] += 1": "without holding both",
        EDIT.format("keyboard")
        + "async with flownb.uses('excel'):\n            pass": "must add 1",
        EDIT.format("excel") + "await paste()": "can deadlock",
        "async def edit():\n    sheet['A1'] += 1\n"
        "edit = step(edit, uses='excel,keyboard')": "Correct",
    },
    "5": {
        "async def look():\n    for q in ('Overwrite?', 'Keep format?'):\n        try:\n"
        "            await asyncio.wait_for(app.shown[q].wait(), 1)\n"
        "            app.answered[q].set()\n        except TimeoutError:\n            pass\n"
        "robot = Parallel(look, main, until=lambda: app.saved)": "No time-out",
        f"robot = Parallel({WATCHERS}, main, until=lambda: True)": "unsaved",
        f"robot = Parallel({WATCHERS}, main)": "asks nothing, the robot can hang",
        f"robot = Parallel({WATCHERS}, main, until=lambda: app.saved)": "Correct",
    },
    "6": {
        "machine_for = 'salad'": "1.30 s becomes 1.30 s\n✗ Not yet. That task is not on",
        "machine_for = 'dough'": "becomes 1.10 s\n✗ Not yet. Another task",
        "machine_for = 'oven'": "The tasks are",
        "machine_for = 'pizza'": "becomes 1.05 s\n✓ Correct",
    },
    "7": {
        "seen = set()\n" + BOOK + "if invoice not in seen:\n        seen.add(invoice)\n"
        "        with open(books / 'ledger.txt', 'a') as f:\n"
        "            print(invoice, file=f)": "rely on `seen`, in memory, which a real crash loses",
        BOOK + "(books / 'ledger.txt').write_text(invoice)": "A-1 is lost",
        BOOK + "with open(books / invoice, 'a') as f:\n"
        "        print(invoice, file=f)": "Unsafe to repeat",
        BOOK
        + "if invoice not in observe():\n        (books / invoice).write_text(invoice)": "Correct",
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
    answers = ANSWERS[path.name.split("-")[1]]
    notebook.cells += [new(f"{a}\n{sources['check']}", id=f"n{n}") for n, a in enumerate(answers)]

    texts, size = execute(notebook, tmp_path)
    for cell, pattern in EXPECTED[path.name.split("-")[1]].items():
        assert re.search(pattern, texts[cell]), (cell, texts[cell])
    assert "✗ Not yet" in texts["check"]
    assert "✓ Correct" in texts["again"]
    for number, mark in enumerate(answers.values()):
        said = texts[f"n{number}"]
        assert mark in said and ("Correct" in said) == ("Correct" in mark), said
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
