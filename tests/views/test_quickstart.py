import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "01-quickstart.ipynb"


def test_it_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(QUICKSTART, 4).cells)


def test_it_runs_under_nbclient_with_no_dot_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    notebook = nbformat.read(QUICKSTART, 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}
    assert not [o for each in outputs.values() for o in each if o.get("name") == "stderr"]
    html = {
        name: "".join(output.get("data", {}).get("text/html", "") for output in each)
        for name, each in outputs.items()
    }
    assert "560 monthly prices" in html["stocks"]
    assert 'class="dataframe"' in html["months"]
    assert html["chart"].count("data:image/png") == 1
    assert "9 done" in html["run"] and "data:image/svg+xml" in html["run"]
    assert re.search(r"\d\.\d. as fast as", html["compare"])
    assert not any("reuse is off" in html[name] for name in ("stocks", "months", "chart"))

    exported, _ = HTMLExporter().from_notebook_node(notebook)
    assert "9 done" in exported and "560 monthly prices" in exported
    assert not any("widget-view" in str(each) for each in outputs.values())
