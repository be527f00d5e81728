"""After any edit, mostly unsaved, Run All prints what the page gives from top to bottom.

Set FLOWNB_EDITS to 300 for a long run.
"""

import os
import random
import shutil

import pytest

from tests import pages
from tests.browser.jupyterlab import CURRENT, SETTINGS, Lab, Notebook

LENGTH = int(os.environ.get("FLOWNB_EDITS", "16"))
COMMANDS = {
    "delete": ["delete-cell"],
    "undo": ["delete-cell", "undo-cell-action"],
    "copy": ["copy-cell", "paste-cell-below"],
    "markdown": ["change-cell-to-markdown"],
}


class Notebook7(Notebook):
    def load(self):
        name = self.path.relative_to(self.lab.root).as_posix()
        self.page.goto(f"{self.lab.url}/notebooks/{name}?token={self.lab.token}")
        self.wait_until_idle()


def act(notebook, kind, index, rng):
    cells = notebook.cells()
    text, others = cells[index], pages.middle(cells)
    notebook.select(index)
    for command in COMMANDS.get(kind, ()):
        notebook.command(f"notebook:{command}")
        if kind == "undo" and command == "delete-cell" and rng.random() < 0.5:
            notebook.run(len(cells) - 2)  # so the kernel has seen the page without it
    match kind:
        case "insert":
            notebook.insert(index, pages.new_cell(rng))
        case "type" | "empty" | "comment" if text is not None:
            new = {"type": pages.new_cell(rng), "empty": "", "comment": pages.commented(text)}
            notebook.edit(index, new[kind])
        case "move":
            notebook.command(f"notebook:move-cell-{'up' if index > others[0] else 'down'}")
        case "cut":
            notebook.command("notebook:cut-cell")
            notebook.select(rng.choice(others) - 1)
            notebook.command("notebook:paste-cell-below")
        case "split" if text and "\n" in text:
            cell = f"{CURRENT}.content.activeCell"
            place = f"{{line: {text.count(chr(10))}, column: 0}}"
            notebook.page.evaluate(
                f"async () => {{ await {CURRENT}.content.scrollToItem({index}); "
                f"await {cell}.ready; {cell}.editor.setCursorPosition({place}) }}"
            )
            notebook.command("notebook:split-cell-at-cursor")
            assert len(notebook.cells()) == len(cells) + 1
        case "merge" if index + 1 in others and None not in cells[index : index + 2]:
            notebook.command("notebook:merge-cell-below")
            assert len(notebook.cells()) == len(cells) - 1
        case "save":
            notebook.save()
        case "restart":
            notebook.restart()
        case "reload":  # which loses whatever was not saved
            notebook.load()
        case "rename":
            notebook.rename(f"{rng.random():.6f}.ipynb")
        case "duplicate":
            notebook.save()
            notebook.shut_down()
            copy = notebook.folder / f"{rng.random():.6f}.ipynb"
            notebook.path = shutil.copy(notebook.path, copy)
            notebook.load()
    cells = notebook.cells()
    for place, (old, new) in enumerate(zip(cells, pages.tidied(cells), strict=True)):
        if new != old:
            notebook.edit(place, new)


@pytest.mark.timeout(60 + 15 * LENGTH)
@pytest.mark.parametrize(
    ("application", "windowing", "length"),
    [("jupyterlab", "none", LENGTH), ("jupyterlab", "", LENGTH), ("notebook", "", 10)],
    ids=["lab", "lab-default-windowing", "notebook-7"],
)
def test_run_all_gives_the_pages_answer(application, windowing, length, browser, tmp_path):
    rng, story = random.Random(f"{application} {windowing}"), []
    settings = {k: v for k, v in SETTINGS.items() if windowing or "windowingMode" not in v}
    server = Lab(tmp_path, settings, application)
    try:
        server.wait_until_up()
        kind = Notebook7 if application == "notebook" else Notebook
        notebook = server.open(browser, *pages.first_page(rng), kind=kind, height=600)
        while True:
            notebook.run_all()
            cells = notebook.cells()
            shown = "".join(output.get("text", "") for output in notebook.outputs(len(cells) - 1))
            errors = [
                o
                for n, text in enumerate(cells)
                if text
                for o in notebook.outputs(n)
                if "ename" in o
            ]
            assert (shown, errors) == (pages.printed(cells), []), (story[-6:], cells)
            if len(story) >= length:
                break
            for _ in range(rng.choice([1, 1, 2, 3])):
                story.append(pages.choose(rng, notebook.cells()))
                act(notebook, *story[-1], rng)
        notebook.page.close()
    finally:
        server.close()
