"""The two notebooks of the tour that sweep a model, and load the best; and the Stop button."""

import os
import re
import shutil
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.jupyterlab import Notebook

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SWEEP = 8


def test_sweep_add_a_value_and_load_the_best(open_notebook):
    notebook = open_notebook(NOTEBOOKS / "07-sweep.ipynb", height=1100)
    notebook.run_all()
    view = notebook.output(SWEEP)
    expect(view).to_contain_text("24 of 24 combinations")
    expect(view.locator("img")).to_be_visible()
    expect(notebook.output(SWEEP + 2)).to_contain_text("3 reused")

    notebook.edit(SWEEP, notebook.cells()[SWEEP].replace(",12", ",12,14"))
    notebook.run(SWEEP, SWEEP + 2)
    expect(view).to_contain_text("28 of 28 combinations, 24 reused")
    notebook.insert(
        SWEEP + 3, "runs = %flow history\nsum('3 done' in tasks for tasks in runs.tasks)"
    )
    notebook.run(SWEEP + 3)
    assert notebook.outputs(SWEEP + 3)[0]["data"]["text/plain"] == "1"  # it loaded the data
    for theme in ("Dark", "Light") if (folder := os.environ.get("FLOWNB_SCREENSHOTS")) else ():
        notebook.theme(theme)
        notebook.cell(SWEEP).scroll_into_view_if_needed()
        notebook.page.screenshot(path=f"{folder}/sweep-{theme}.png")

    notebook.shut_down()
    path = Path(shutil.copy(NOTEBOOKS / "08-use-the-results.ipynb", notebook.folder))
    second = Notebook(notebook.lab, notebook.page, path)
    second.run_all()
    expect(second.output(3)).to_contain_text("[2, 8, 2, 6, 6, 7, 1, 9]")
    expect(second.output(6)).to_contain_text("0.")


GATED = """
import pathlib, time, flownb
%load_ext flownb
flow = flownb.Flow("gated")

def gate(n):
    while n > 1 and not pathlib.Path(f"go {n}").exists():
        time.sleep(0.01)
    return n
"""


def test_the_button_stops_a_sweep_of_cells_or_of_functions(open_notebook):
    notebook = open_notebook(
        GATED,
        "n = 0",
        "%%task cell\nresult = gate(n)",
        "%flow sweep cell -p n=1,2,3,4 --sequential",
        "flow.task(gate)\nflow.sweep(params={'n': [1, 9]})",
    )
    notebook.run(0, 1, 2)
    notebook.run(3, wait=False)
    view = notebook.output(3)
    expect(view).to_contain_text("1 of 4 combinations")
    if folder := os.environ.get("FLOWNB_SCREENSHOTS"):
        notebook.page.screenshot(path=f"{folder}/sweep-stop.png")
    view.get_by_role("button", name="Stop", exact=True).click()
    expect(view).to_contain_text("stopping")
    (notebook.folder / "go 2").touch()
    expect(view.locator(".flownb-sweep")).to_contain_text(re.compile(r"stopped\s+[12] of 4"))
    expect(view.locator(".flownb-sweep button")).to_have_count(0)

    notebook.wait_until_idle()
    notebook.run(4, wait=False)
    view = notebook.output(4)
    expect(view).to_contain_text("1 of 2 combinations")
    for label in ("Stop", "Stop now"):
        view.get_by_role("button", name=label, exact=True).click()
    expect(view.locator(".flownb-sweep")).to_contain_text(re.compile(r"stopped\s+1 of 2"))
