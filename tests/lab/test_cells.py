"""The experiments on a notebook's own task cells."""

from pathlib import Path

import pytest

from flownb import FlowError
from tests.cells import conftest

notebook = conftest.notebook

DEPOSITS = """
import asyncio, flownb
balance, amount = 0, 10

def reset():
    global balance
    balance = 0
---
%%task one --shared balance
seen = balance
await asyncio.sleep(1)
balance = seen + amount
---
%%task two --shared balance
known = balance
await asyncio.sleep(1)
balance = known + amount
"""
LETTERS = """
import flownb
from pathlib import Path
people = ["ada", " grace"]

def observe():
    return {path.name: path.read_text() for path in Path().glob("*.txt")}

def reset():
    for path in Path().glob("*.txt"):
        path.unlink()
---
%%task tidy
people = [person.strip() + "!" for person in people]
---
%%task letters --each person in people
Path(f"{person}.txt").write_text("hello")
---
%%task note
with open("log.txt", "a") as log:
    log.write(f"{len(letters)} sent")
"""


def test_explore_finds_the_race_between_two_cells(notebook):
    book = notebook(DEPOSITS)
    found = book.execute(
        "flownb.explore(flownb.current_flow(), lambda: balance, reset, params={'amount': 7})"
    )
    assert (len(found.races), len(found.orders)) == (4, 6)
    assert [outcome.value for outcome in found.outcomes] == [7, 14]
    found.run(found.races[0])
    assert (book.shell.user_ns["balance"], book.shell.user_ns["amount"]) == (7, 10)


@pytest.mark.parametrize("has_run", [False, True])
def test_the_crash_test_blames_the_cell_and_leaves_the_notebook_as_it_was(notebook, has_run):
    book = notebook(LETTERS)
    if has_run:
        book.run()
    test = book.execute("flownb.check_idempotent(flownb.current_flow(), observe, reset)")
    assert test.unsafe == ["note"] and test.points == 8
    assert test.clean.value == {"ada!.txt": "hello", "grace!.txt": "hello", "log.txt": "2 sent"}
    assert len(book.execute("flownb.current_flow().history()")) == len(book.runs)
    book.run()
    assert book.show("people") == "['ada!', 'grace!']"
    assert Path("ada!.txt").exists()


@pytest.mark.parametrize("pause", ["", "await asyncio.sleep(0)"])
def test_the_crash_test_crashes_between_the_lines_of_a_cell(notebook, pause):
    book = notebook(
        LETTERS.partition("---")[0]
        + f"""import asyncio
---
%%task mail
{pause}
if not Path("mark.txt").exists():
    Path("mark.txt").touch()
    Path("ada.txt").write_text("hello")
"""
    )
    test = book.execute("flownb.check_idempotent(flownb.current_flow(), observe, reset)")
    assert test.unsafe == ["mail"] and not test.untested
    assert list(test.table.saw[~test.table.safe]) == [{"mark.txt": ""}]


def test_observe_sees_what_tasks_and_functions_assign(notebook):
    book = notebook(
        "import flownb\nflow = flownb.current_flow()\n---\n%%task\nx = 20\n---\n"
        "@flow.task\ndef y(x):\n    return x + 1"
    )
    assert book.execute("flownb.explore(flow, lambda: y, list)").outcomes[0].value == 21


def test_a_plain_cell_between_tasks_is_refused(notebook):
    book = notebook("import flownb\n---\n%%task\nx = 1\n---\ny = x + 1\n---\n%%task\nz = y")
    with pytest.raises(FlowError, match=r'"z" reads `y` from cell \[\d\].*Make that cell a task'):
        book.execute("flownb.explore(flownb.current_flow(), list, list)")


def test_an_unknown_parameter_is_refused(notebook):
    with pytest.raises(FlowError, match="Did you mean `amount`"):
        notebook(DEPOSITS).execute(
            "flownb.explore(flownb.current_flow(), list, list, params={'amont': 1})"
        )
