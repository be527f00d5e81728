"""Notebooks as people have them."""

import sqlite3
import sys
from pathlib import Path

import nbformat
import pytest

from tests.cli.command import LOAD, flownb, notebook, refusal, shown, states

PERCENT = '''# ---
# jupyter:
#   kernelspec:
#     display_name: Theirs
#     language: python
#     name: conda-env-theirs
# ---

# %% [markdown]
# # Café
# %load_ext nothing

# %% tags=["parameters"]
n = 1

# %%
# %load_ext flownb
text = """
# %d
"""

# %% A title
# %%task twice
# # %a remark
twice = 2 * n
open("ran", "w").close()

# %% language="bash"
# echo hello

# %%
if twice:
    # !echo {twice}
print(repr(text))
'''


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_percent_file_is_a_notebook(encoding, newline):
    Path("nb.py").write_text(PERCENT, encoding, newline=newline)
    assert "twice" in flownb("why", "nb.py").stdout and not Path("ran").exists()
    flownb("run", "nb.py", "-p", "n=21", "--output", "out.ipynb")
    printed = [outputs[0]["text"].split() for outputs in shown("out.ipynb") if outputs]
    assert printed == [["hello"], ["42", r"'\n#", r"%d\n'"]]
    assert states("run", "nb.py", "-p", "n=21")["twice"] == "reused"


def test_a_script_with_markers_is_still_a_script():
    Path("job.py").write_text(
        "# %%\nimport flownb\nflow = flownb.Flow('job')\n# %%\nflow.task(lambda: 1, name='one')"
    )
    assert states("run", "job.py:flow") == {"one": "done"}
    assert states("run", "job.py") == {"one": "reused"}


def test_a_kernel_from_another_machine():
    node = nbformat.read(notebook(LOAD, "%%task one\none = 1"), 4)
    node.metadata.kernelspec.name = "conda-env-theirs"
    nbformat.write(node, "nb.ipynb")
    note = f'The kernel "conda-env-theirs" is not installed here, so {Path(sys.executable).parent}'
    assert note in flownb("why", "nb.ipynb").stderr
    assert note in flownb("run", "nb.ipynb").stdout
    assert "is not installed" in refusal("run", "nb.ipynb", "--kernel", "theirs")


@pytest.mark.parametrize("check", ["%%task check\n", ""])
def test_a_bad_feed_is_fetched_again_at_once(check):
    fetch = "%%task feed\nimport sqlite3\nfeed = sqlite3.connect('a.db').execute(ASK).fetchone()"
    notebook(LOAD + "\nASK = 'select count(*) from sqlite_master'", fetch, f"{check}assert feed[0]")
    flownb("run", "nb.ipynb", status=1)
    sqlite3.connect("a.db").execute("create table t(x)").connection.close()
    assert states("run", "nb.ipynb")["feed"] == "done"
