"""Lines and views stay true while the page is edited, renamed and reloaded."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.browser.jupyterlab import CURRENT

LOAD = "%load_ext flownb"
CHAIN = [LOAD, "size = 1", "%%task a\na = size + 1", "%%task a2\na += 10", "%%task b\na * 100"]
WAIT = """
import os, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


def says(notebook, index, *words):
    expect(notebook.output(index)).to_contain_text(re.compile(".*".join(words), re.DOTALL))


def press(notebook, index, name):
    notebook.output(index).get_by_role("button", name=name, exact=True).click()


def run_all(notebook):
    """And wait until the kernel is reading the page."""
    notebook.run_all()
    kernel = f"{CURRENT}.sessionContext.session.kernel"
    notebook.page.wait_for_function(f"Object.hasOwn({kernel}, 'requestExecute')")
    return notebook


def test_a_typed_edit_is_out_of_date_at_once_and_is_what_run_runs(open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run"))
    notebook.edit(2, "%%task a\na = size + 2  # more")
    says(notebook, 2, "out of date", "a was edited")
    says(notebook, 4, "out of date", "a was edited", "1200")
    notebook.edit(2, "%%task a\n\na = size + 1  # only a comment")
    says(notebook, 4, "done", "1200")
    notebook.edit(2, "%%task a\na = size + 3")
    notebook.edit(1, "size = 2")
    press(notebook, 4, "Run")
    says(notebook, 4, "done", "1500")
    says(notebook, 2, "done")


@pytest.mark.parametrize("how", ["delete", "empty", "comment", "markdown"])
def test_the_lines_below_a_cell_that_has_gone_say_so(how, open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run"))
    notebook.select(3)
    if how in ("empty", "comment"):
        notebook.edit(3, "# %%task a2\n# a += 10" * (how == "comment"))
    else:
        notebook.command(
            f"notebook:{'delete-cell' if how == 'delete' else 'change-cell-to-markdown'}"
        )
    last = 4 - (how == "delete")
    says(notebook, last, "out of date", "a2 was", "1200")
    notebook.run(last + 1)
    says(notebook, last, r"done.*\b200")


def test_a_half_typed_cell_fails_only_the_run_that_needs_it(open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run", "scratch = 1"))
    notebook.edit(6, "scratch = (")
    notebook.run(5)
    says(notebook, 5, "3 reused")
    notebook.edit(1, "size = (")
    notebook.run(5)
    says(notebook, 5, "SyntaxError")


def test_a_new_task_puts_the_lines_below_it_out_of_date(open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run"))
    notebook.insert(3, "%%task double\na *= 2")
    notebook.run(3)
    says(notebook, 5, "out of date", "double has yet to run", "1200")
    press(notebook, 5, "Run")
    says(notebook, 5, "done", "1400")


def test_a_task_that_is_put_back_joins_the_flow_again(open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run"))
    notebook.select(3)
    notebook.command("notebook:delete-cell")
    notebook.run(4)
    says(notebook, 3, r"done.*\b200")
    notebook.command("notebook:undo-cell-action")
    notebook.run(5)
    says(notebook, 4, "reused", "1200")
    says(notebook, 3, "reused")


def test_a_missing_or_changed_file_is_noticed(open_notebook):
    cells = ["%%task text\ntext = open('in.txt').read()", "%%task loud\ntext.upper()"]
    notebook = run_all(open_notebook(LOAD, *cells, "%flow run"))
    says(notebook, 1, "failed", "FileNotFoundError")
    (notebook.folder / "in.txt").write_text("one")
    press(notebook, 2, "Run")
    says(notebook, 2, "done", "ONE")
    (notebook.folder / "in.txt").write_text("other")
    says(notebook, 2, "out of date", "in.txt changed", "ONE")
    press(notebook, 2, "Run")
    says(notebook, 2, "done", "OTHER")


@pytest.mark.parametrize("how", ["button", "plain cell", "interrupt"])
def test_every_run_can_be_stopped_from_the_page(how, open_notebook):
    slow = "%%task slow\nprint('begun')\nslow = wait_for('never')"
    notebook = open_notebook(LOAD + WAIT, slow, "slow")
    notebook.run(0, 1)
    if how == "plain cell":
        notebook.run(2, wait=False)
    else:
        press(notebook, 1, "Run")
    says(notebook, 1, "running", "begun")
    if how == "interrupt":
        notebook.command("notebook:interrupt-kernel")
    else:
        press(notebook, 1, "Stop")
        press(notebook, 1, "Stop now")
    says(notebook, 1, "stopped")


def test_what_is_saved_after_a_reload_is_what_the_screen_shows(open_notebook):
    notebook = run_all(open_notebook(*CHAIN, "%flow run"))
    notebook.save()
    notebook.load()
    notebook.edit(1, "size = 2")
    notebook.run(1, 5)
    says(notebook, 4, "done", "1300")
    assert "1300" in notebook.save().cells[4].outputs[0].data["text/plain"]


BLOCKING = {
    "run": (["%%task slow\nslow = wait_for('go')"], "%flow run"),
    "bookmark": (["%%task ask\nimport flownb\nask = await flownb.bookmark('name')"], "%flow run"),
    "queue": (
        ["import flownb\nq = flownb.Queue('jobs')\nq.add({'n': 1})\nq"],
        "q.work(lambda item: wait_for('go'))",
    ),
}


@pytest.mark.parametrize(
    ("kind", "saved"), [("run", True), ("run", False), ("bookmark", True), ("queue", False)]
)
def test_a_reload_during_a_blocking_run_brings_its_view_back(kind, saved, open_notebook):
    cells, last = BLOCKING[kind]
    notebook = open_notebook(LOAD + WAIT, *cells, last)
    notebook.run_all(wait=False)
    stop = notebook.output(2).get_by_role("button", name="Stop", exact=True)
    expect(stop).to_be_visible()
    if saved:
        notebook.save()
    notebook.load(busy=True)
    expect(stop).to_be_visible()
    if kind == "bookmark":
        notebook.output(2).get_by_role("textbox").fill("yes")
        press(notebook, 2, "Resume")
    (notebook.folder / "go").touch()
    expect(notebook.output(2).locator(".flownb-static")).to_contain_text("done")
    assert "text/html" in notebook.save().cells[2].outputs[0].data


def test_a_renamed_notebook_keeps_its_tasks_and_its_unfinished_run(open_notebook):
    fetch = "assert x < 6 or os.path.exists('up')\nopen('calls', 'a').write('x')\nx"
    task = f"%%task fetched --each x in range(20)\n{fetch}"
    notebook = run_all(open_notebook(LOAD + WAIT, task, "%flow run"))
    first = notebook.path
    notebook.rename("sales.ipynb")
    notebook.insert(2, "import flownb\nprint(flownb.current_flow())")
    notebook.run(2)
    first.write_text('{"cells": []}')  # the next new notebook takes the old name
    notebook.run(2)
    says(notebook, 2, "'sales.ipynb': 1 tasks")
    (notebook.folder / "up").touch()
    notebook.restart()
    notebook.run_all()
    assert (notebook.folder / "calls").read_text() == "x" * 20


def test_the_timelines_labels_do_not_overlap_in_a_narrow_window(open_notebook):
    tasks = ["%%task a\nimport time\na = time.sleep(0.17)", "%%task b\nb = [a, time.time()]"]
    notebook = open_notebook(LOAD, *tasks, "%flow run", width=900)
    notebook.run_all()
    labels = notebook.output(3).locator(".flownb-static thead span")
    expect(labels.nth(1)).to_be_visible()
    boxes = [label.bounding_box() for label in labels.all()]
    assert all(a["x"] + a["width"] <= b["x"] for a, b in pairwise(boxes))
