"""What a person sees and clicks in JupyterLab. A task waits at `gate()` until a test opens it."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "01-quickstart.ipynb"
SETUP = """%load_ext flownb
import os, time, flownb

def gate():
    while not (os.path.exists("open") or flownb.stop_requested()):
        time.sleep(0.01)
"""


def open_gate(notebook):
    (notebook.folder / "open").touch()


def row(dashboard, task):
    name = dashboard.page.locator("summary").get_by_text(task, exact=True)
    return dashboard.locator(".flownb-table tr").filter(has=name)


def expect_static(dashboard, summary):
    expect(dashboard.locator(".flownb-static .flownb-heading")).to_contain_text(summary)
    expect(dashboard.locator(".flownb-graph img")).not_to_have_js_property("naturalWidth", 0)


def test_the_quickstart_runs_by_run_all_and_survives_reopening(open_notebook):
    notebook = open_notebook(QUICKSTART)
    cells = {cell.id: notebook.output(index) for index, cell in enumerate(notebook.save().cells)}

    def check():
        expect_static(cells["run"], "9 done")
        expect(cells["compare"]).to_contain_text("as fast as")
        expect(cells["stocks"]).to_contain_text("560 monthly prices")
        expect(cells["months"].locator("table.dataframe")).to_be_visible()
        expect(cells["chart"].locator("img")).to_be_visible()
        expect(cells["seattle"].locator("img")).to_have_count(0)
        expect(notebook.page.locator("[data-mime-type$='stderr']")).to_have_count(0)

    notebook.run_all()
    check()
    notebook.reopen(trusted=False)
    check()
    expect(cells["run"].locator("[data-task]")).to_have_count(0)  # so it was indeed sanitised
    row(cells["run"], "sum_rain").locator("summary").click()
    expect(row(cells["run"], "sum_rain").get_by_text("wettest month")).to_be_visible()


@pytest.mark.parametrize(("button", "wait"), [("Stop", "gate()"), ("Stop now", "time.sleep(600)")])
def test_a_click_stops_a_run_that_blocks_its_cell(open_notebook, button, wait):
    notebook = open_notebook(SETUP, f"%%task a\n{wait}\na = 1", "%%task b\nb = a", "%flow run")
    notebook.run_all(wait=False)
    dashboard = notebook.output(3)
    expect(row(dashboard, "a")).to_contain_text("running")
    dashboard.get_by_role("button", name=button, exact=True).click()
    expect_static(dashboard, "stopped")
    expect(dashboard).to_contain_text("RunStopped")
    expect(row(dashboard, "b")).not_to_contain_text("done")


def test_clicking_a_task_shows_its_output_or_traceback_and_names_stay_text(open_notebook):
    name = "<script>window.ran = 1</script> \"売上\" 'x' $y$"
    notebook = open_notebook(
        SETUP,
        f"flow = flownb.Flow(store=None)\nname = {name!r}\n"
        "flow.task(lambda: (print(name), gate()), name=name)\n"
        "flow.task(lambda: 1 / 0, name='broken')\n"
        "flow.start()",
    )
    notebook.run_all()
    dashboard = notebook.output(1)
    dashboard.locator("svg text").get_by_text("<script>window.ran = 1</script>").click()
    expect(row(dashboard, name).locator("pre")).to_have_text(name)
    row(dashboard, "broken").get_by_text("thread", exact=True).click()
    expect(row(dashboard, "broken").locator("pre")).to_contain_text("lambda: 1 / 0")
    open_gate(notebook)
    expect_static(dashboard, "1 failed")
    expect(row(dashboard, name).get_by_text(name, exact=True).last).to_be_visible()  # still open
    assert notebook.page.evaluate("window.ran") is None


def test_a_plain_cell_answers_during_a_background_run(open_notebook):
    notebook = open_notebook(
        SETUP,
        "%%task a\nprint('before')\ngate()\nprint('after')\na = 1",
        "%flow run --background",
        "6 * 7",
    )
    notebook.run_all()
    expect(notebook.output(1)).to_contain_text("before")
    expect(row(notebook.output(2), "a")).to_contain_text("running")
    open_gate(notebook)
    expect(notebook.output(1)).to_contain_text("after")
    expect_static(notebook.output(2), "1 done")
    expect(notebook.output(3).locator(".jp-OutputArea-output")).to_have_text(["42"])


def test_the_run_button_works_after_a_reload_and_goes_with_its_kernel(open_notebook):
    notebook = open_notebook(SETUP, *(f"%%task {n}\n{n} = 21\nprint({n} * 2)" for n in "abc"))
    notebook.run_all()
    notebook.output(1).get_by_role("button", name="Run").click()
    expect(notebook.output(1)).to_contain_text("42")
    notebook.save()
    notebook.load()
    notebook.output(2).get_by_role("button", name="Run").click()
    expect(notebook.output(2)).to_contain_text("42")
    notebook.reopen()
    expect(notebook.output(3)).to_contain_text("not run yet")
    expect(notebook.output(3).get_by_role("button")).to_have_count(0)


def test_a_bookmark_is_answered_while_the_cell_blocks(open_notebook):
    task = "%%task ask\nprint('chosen:', await flownb.bookmark('colour'))"
    notebook = open_notebook(SETUP, task, "%flow run")
    notebook.run_all(wait=False)
    notebook.output(2).get_by_label("colour").press_sequentially("dark blue", delay=40)
    notebook.output(2).get_by_role("button", name="Resume").click()
    expect(notebook.output(1)).to_contain_text("chosen: dark blue")


def test_each_bookmark_of_a_tree_gets_one_answer(open_notebook):
    ask = "async def ask():\n    return [await flownb.bookmark('word') for _ in range(2)]"
    notebook = open_notebook("import flownb", ask, "flownb.run(flownb.Sequence(ask))['ask']")
    notebook.run_all(wait=False)
    field = notebook.output(2).get_by_label("word")
    field.fill("one")
    notebook.output(2).get_by_role("button", name="Resume").dblclick(delay=150)
    expect(field).to_have_value("")
    field.fill("two")
    field.press("Enter")
    expect(notebook.output(2)).to_contain_text("['one', 'two']")


def test_a_million_lines_leave_the_page_and_the_file_small(open_notebook):
    task = "%%task flood\nfor i in range(1_000_000):\n    print('line', i)"
    notebook = open_notebook(SETUP, task, "%flow run")
    notebook.run_all()
    for index in (1, 2):
        expect(notebook.output(index)).to_contain_text("line 999999")
    notebook.save()
    assert notebook.path.stat().st_size < 500_000


def test_one_of_500_tasks_can_be_found_and_the_run_stopped(open_notebook):
    notebook = open_notebook(
        SETUP,
        "flow = flownb.Flow(store=None)\n"
        "for i in range(499):\n"
        "    needs = [f't{i - 25}'] if i >= 25 else []\n"
        "    flow.task(lambda *_, i=i: 1 / (i - 490), name=f't{i}', needs=needs)\n"
        "flow.task(gate)\n"
        "flow.start()",
    )
    notebook.run_all()
    dashboard = notebook.output(1)
    expect(dashboard.locator("svg [data-task]")).to_have_count(500)
    dashboard.locator("div[data-task=t490]").click()
    expect(row(dashboard, "t490").locator("pre")).to_contain_text("ZeroDivisionError")
    dashboard.get_by_role("button", name="Stop", exact=True).click()
    expect_static(dashboard, "498 done")
