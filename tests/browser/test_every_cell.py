"""An ordinary notebook under `%flow every-cell on`."""

import os

from playwright.sync_api import expect

CELLS = [
    "%load_ext flownb\n%flow every-cell on",
    "import time\nimport matplotlib.pyplot as plt\nimport pandas as pd",
    "time.sleep(1)\nsales = pd.DataFrame({'day': [1, 2, 3], 'units': [5, 9, 7]})\nsales",
    "time.sleep(1)\nprice = 2\nprint('The price is', price)",
    "revenue = sales.units * price\nrevenue.plot(figsize=(5, 1.5))\nint(revenue.sum())",
]


def kinds(notebook, index):
    outputs = notebook.outputs(index)
    return [o.get("metadata", {}).get("flownb", o["output_type"]) for o in outputs]


def look(notebook, name):
    if folder := os.environ.get("FLOWNB_SCREENSHOTS"):
        notebook.page.screenshot(path=f"{folder}/every-cell-{name}.png")


def test_run_all_an_edit_an_error_and_a_restart(open_notebook):
    notebook = open_notebook(*CELLS, height=1100)
    notebook.run_all()
    expect(notebook.output(4)).to_contain_text("42")
    usual = [["execute_result"], ["stream"], ["execute_result", "display_data"]]
    assert [kinds(notebook, index) for index in (2, 3, 4)] == usual
    look(notebook, "first")

    notebook.edit(3, CELLS[3].replace("2", "1 / 0"))
    notebook.run_all()
    expect(notebook.output(3)).to_contain_text("ZeroDivisionError")
    assert [kinds(notebook, index) for index in (2, 3)] == [["execute_result", "mark"], ["error"]]
    look(notebook, "error")

    notebook.edit(3, CELLS[3].replace("2", "3"))
    notebook.run(3, 4)
    expect(notebook.output(4)).to_contain_text("63")

    notebook.restart()
    notebook.wait_until_idle()
    notebook.run_all()
    expect(notebook.output(4)).to_contain_text("63")
    assert [kinds(notebook, index)[-1] for index in (2, 3)] == ["mark", "mark"]
    look(notebook, "restart")

    notebook.insert(4, "price = 10")
    notebook.run(4, 5)
    expect(notebook.output(5)).to_contain_text("210")

    notebook.edit(4, "price = 100")
    notebook.run(5)
    expect(notebook.output(5)).to_contain_text("2100")
