"""The two notebooks of the tour that sweep a model, and load the best."""

import os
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
