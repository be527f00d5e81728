"""The messages that other front ends send, to a real kernel that has no live page to read.

Set FLOWNB_EDITS to 300 for a long run.
"""

import json
import os
import random
import shutil
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from flownb.cells.page import PAUSE
from tests import pages

LENGTH = int(os.environ.get("FLOWNB_EDITS", "40"))


@dataclass
class Cell:
    text: str | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class FrontEnd:
    """JupyterLab's requests, and the base of the others."""

    keeps_ids = True  # through cut and paste

    def __init__(self, kernel, folder, texts, name="book.ipynb"):
        self._start, self.path = kernel, folder / name
        self.cells = list(map(Cell, texts))
        self.deleted, self.kernel = [], None
        self.save()
        self.restart()

    def session_name(self):
        return self.path.name

    def metadata(self, cell):
        return {"cellId": cell.id, "deletedCells": self.deleted}

    def restart(self):
        if self.kernel:
            self.kernel.close()
        self.kernel = self._start(plain=True, name=self.session_name())

    def save(self):
        self._saved = [Cell(cell.text, cell.id) for cell in self.cells]
        cells = [
            {
                "id": c.id,
                "cell_type": "markdown" if c.text is None else "code",
                "source": c.text or "",
            }
            for c in self.cells
        ]
        self.path.write_text(json.dumps({"cells": cells}))

    def reload(self):
        self.cells = [Cell(cell.text, cell.id) for cell in self._saved]

    def execute(self, index):
        cell = self.cells[index]
        return self.kernel.execute(cell.text, metadata=self.metadata(cell))

    def run_all(self):
        replies = [self.execute(n) for n, cell in enumerate(self.cells) if cell.text]
        self.deleted = []
        assert [reply.error for reply in replies if reply.status != "ok"] == []
        return replies[-1].text()

    def take_out(self, index):
        self.deleted.append(self.cells[index].id)
        return self.cells.pop(index)

    def act(self, kind, index, rng):
        cells, cell = self.cells, self.cells[index]
        others = pages.middle(cells)
        match kind:
            case "insert" | "copy":
                cells.insert(index + 1, Cell(cell.text if kind == "copy" else pages.new_cell(rng)))
            case "type" | "empty" | "markdown":
                cell.text = {"type": pages.new_cell(rng), "empty": "", "markdown": None}[kind]
            case "comment" if cell.text:
                cell.text = pages.commented(cell.text)
            case "move":
                cells.insert(rng.choice(others), cells.pop(index))
            case "cut" | "undo":
                self.take_out(index)
                place = index if kind == "undo" else rng.choice(others)
                cells.insert(place, cell if self.keeps_ids else Cell(cell.text))
            case "delete":
                self.take_out(index)
            case "split" if cell.text and "\n" in cell.text:
                first, _, cell.text = cell.text.rpartition("\n")
                cells.insert(index, Cell(first))
            case "merge" if index + 1 in others and cell.text and cells[index + 1].text:
                cells[index : index + 2] = [Cell(f"{cell.text}\n{cells[index + 1].text}")]
            case "save" | "restart" | "reload":
                getattr(self, kind)()
            case "rename" | "duplicate":
                self.save()
                copy = shutil.copy if kind == "duplicate" else shutil.move
                self.path = Path(copy(self.path, self.path.with_stem(f"{rng.random():.6f}")))
                if kind == "duplicate":
                    self.restart()
        for each, text in zip(self.cells, pages.tidied(c.text for c in self.cells), strict=True):
            each.text = text


class VSCode(FrontEnd):
    keeps_ids = False

    def session_name(self):
        return None

    def restart(self):
        super().restart()
        self.kernel.execute(f"__vsc_ipynb_file__ = {str(self.path)!r}")

    def reload(self):
        super().reload()
        for number, cell in enumerate(self.cells):  # the old ids may now be those of other cells
            cell.id = str(number)

    def metadata(self, cell):
        return {"cellId": f"vscode-notebook-cell:{self.path}#W{cell.id}sZmlsZQ%3D%3D"}


class RemoteVSCode(VSCode):
    restart = FrontEnd.restart

    def session_name(self):
        return f"{self.path.stem}-{uuid.uuid4()}.ipynb"

    def metadata(self, cell):
        return {"cellId": f"vscode-notebook-cell:/c%3A/work/{self.path.name}#W{cell.id}"}


class Colab(FrontEnd):
    keeps_ids = False

    def session_name(self):
        return None

    def metadata(self, cell):
        return {"colab": {"cell_id": cell.id}}


class Classic(FrontEnd):
    def session_name(self):
        return ""

    def metadata(self, cell):
        return {}


OTHERS = [VSCode, RemoteVSCode, Colab, Classic]


@pytest.mark.timeout(60 + 3 * LENGTH)
@pytest.mark.parametrize("kind", [FrontEnd, *OTHERS])
def test_run_all_gives_the_pages_answer(kind, kernel, tmp_path):
    rng, story = random.Random(kind.__name__), []
    page = kind(kernel, tmp_path, pages.first_page(rng))
    while True:
        texts = [cell.text for cell in page.cells]
        assert page.run_all() == pages.printed(texts), (story[-6:], texts)
        if len(story) >= LENGTH:
            break
        for _ in range(rng.choice([1, 1, 2, 3])):
            story.append(pages.choose(rng, page.cells))
            page.act(*story[-1], rng)


def test_cells_that_may_have_gone_are_not_run_again(kernel, tmp_path):
    gone = ["%%task t\nxs = [a]", "xs = [*xs, 3]\nopen('ran', 'w').close()", *pages.BOTTOM]
    page = VSCode(kernel, tmp_path, [*pages.TOP, "%%task u\nb += 1", *pages.BOTTOM, *gone])
    page.run_all()
    (tmp_path / "ran").unlink()
    page.cells[1].text = "a, b, c, xs = 5, 2, 3, []"
    del page.cells[-len(gone) :]
    assert (page.run_all(), (tmp_path / "ran").exists()) == ("5 3 3 []\n", False)


@pytest.mark.parametrize("kind", OTHERS)
def test_each_notebook_has_a_flow_of_its_own_which_resumes(kind, kernel, tmp_path):
    def notebook(name, task):
        paid = f"%%task {task}\nopen('calls', 'a').write('x')\n{task} = 1"
        last = f"%%task last\nlast = {task} + int(open('ready').read())"
        cells = [
            pages.TOP[0],
            paid,
            last,
            "%flow run",
            "print(__import__('flownb').current_flow().name)",
        ]
        return kind(kernel, tmp_path, cells, name)

    one, other = notebook("one.ipynb", "first"), notebook("other.ipynb", "second")
    assert [one.execute(n).status for n in range(4)] == ["ok", "ok", "ok", "error"]
    (tmp_path / "ready").write_text("1")
    one.restart()
    name = one.run_all()
    assert (tmp_path / "calls").read_text() == "x"
    assert other.run_all() != name
    assert kind is Colab or name.endswith("/one.ipynb\n")


@pytest.mark.parametrize("kind", OTHERS)
def test_a_skipped_cell_keeps_its_variables_and_is_not_applied(kind, kernel, tmp_path):
    cells = ["x = 1", "%%task y\ny = x * 10\nx += 100", "%%task z\nz = x + y", "print(z)"]
    page = kind(kernel, tmp_path, [pages.TOP[0], *cells])
    assert page.run_all() == "111\n"
    page.cells[1].text = "x = 2"
    page.take_out(2)
    assert page.run_all() == "12\n"


@pytest.mark.parametrize("kind", OTHERS)
def test_a_last_cell_that_was_deleted_is_not_applied_for_a_later_one(kind, kernel, tmp_path):
    cells = ["x = 1", "%flow run", "%%task big\nx = x * 100"]
    page = kind(kernel, tmp_path, [pages.TOP[0], *cells])
    page.run_all()
    page.take_out(3)
    page.run_all()
    page.cells.append(Cell("print(x)"))
    assert [page.execute(n).text() for n in (2, 3)] == ["", "1\n"]


@pytest.mark.parametrize("kind", OTHERS)
def test_the_top_cell_and_then_a_run_is_no_run_all(kind, kernel, tmp_path):
    page = kind(
        kernel, tmp_path, [f"{pages.TOP[0]}\nx = 1", "%%task y\ny = x * 10", "%flow run\nprint(y)"]
    )
    page.run_all()
    page.cells[0].text = f"{pages.TOP[0]}\nx = 2"
    page.execute(0)
    assert page.execute(2).text() == "20\n"


@pytest.mark.parametrize("kind", OTHERS)
def test_a_task_that_is_executed_again_sees_a_cell_that_was_put_above_it(kind, kernel, tmp_path):
    page = kind(kernel, tmp_path, [pages.TOP[0], "x = 1", "%%task y\ny = x * 10", "print(y)"])
    page.run_all()
    page.execute(3)
    page.cells.insert(2, Cell("x = 5"))
    assert [page.execute(n).text() for n in (2, 3, 4)] == ["", "", "50\n"]


def test_a_cell_above_the_one_that_loads_flownb_stays_there(kernel, tmp_path):
    page = Colab(kernel, tmp_path, ["x = 1", pages.TOP[0], "%%task y\ny = x * 10", "print(y)"])
    page.run_all()
    for x in (2, 3):
        time.sleep(PAUSE)  # as a person would take
        page.cells[0].text = f"x = {x}"
        assert page.run_all() == f"{x}0\n"


def test_a_cell_that_is_executed_just_before_run_all_stays_where_it_is(kernel, tmp_path):
    page = Colab(kernel, tmp_path, [pages.TOP[0], "%%task x\nx = 1", "x *= 10", "print(x)"])
    page.run_all()
    time.sleep(PAUSE)
    page.execute(2)
    assert page.run_all() == "10\n"


def test_a_kernel_that_inherits_its_parents_name_does_not_take_its_flow(kernel, tmp_path):
    FrontEnd(kernel, tmp_path, [pages.TOP[0], "%%task parent\nparent = 1"])
    child = kernel()
    child.execute("%%task child\nchild = 1")
    assert child.execute("__import__('flownb').current_flow().name").value == "'notebook'"


def test_a_notebook_behind_a_linked_folder_has_one_flow(kernel, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    one = kernel(name="link/book.ipynb")
    one.execute("%%task a\na = 1", "a")
    flow = one.execute("__import__('flownb').current_flow().name", "b").value
    assert flow == repr(str(tmp_path / "book.ipynb"))
