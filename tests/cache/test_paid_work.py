"""A kept result is lost only to a change in its own code or inputs."""

import os
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest

import flownb
from tests.cells.conftest import notebook  # noqa: F401
from tests.cli.command import flownb as command

ASK = """
import pandas as pd
from urllib.request import urlopen
def ask(text):
    urlopen(URL).read()
    return text
def by_helper(record): return ask(record["a"])
def by_global(): return ask(row.to_json())
---
%%task table
table = pd.DataFrame({"a": ["x", "y", "x"], "size": [1, 2, 3]})
---
"""


@pytest.mark.parametrize(
    ("task", "is_spared"),
    [
        ("--each row in table\nask(row['a'])", True),
        ("--each row in table\nask(f'{row.a} {row.name} {row.get(\"z\")}')", True),
        ("--each row in table\nby_helper(row)", True),
        ("--each row in table.to_dict('records')\nask(row['a'])", True),
        ("--each row in table.itertuples()\nask(row.a)", True),
        ("--each n, row in table.iterrows()\nask((n, row['a']))", True),
        ("\nout = table['a'].map(ask)", True),
        ("--each row in table\nask(row.size)", False),
        ("--each row in table\nask(row.get('b', 0))", False),
        ("--each row in table\nask(len(row))", False),
        ("--each row in table\nask([row[c] for c in 'ab' if c in row])", False),
        ("--each row in table\nask(str(dict(**row)))", False),
        ("--each row in table\nask(row.iloc[-1])", False),
        ("\nout = [ask(table.a[0]), table.shape]", False),
    ],
)
def test_a_new_column(task, is_spared, notebook, server):  # noqa: F811
    cells = f"{ASK}%%task out --keep forever {task}".replace("URL", repr(server.url))
    book = notebook(cells)
    book.run()
    before = server.count
    book.edit('"size": [1, 2, 3]', '"size": [1, 2, 3], "b": [7, 8, 9]')
    book.restart().run_all().run()
    assert (server.count == before) == is_spared
    seen = book.show("list(out)")
    book.run("out --force")
    assert book.show("list(out)") == seen


def paid_flow(server, prompt="old", keep="forever"):
    flow, url = flownb.Flow("paid"), server.url

    @flow.task(each="rows", keep=keep, limit=1)
    def labels(row):
        return prompt, row["a"], int(urlopen(url).read())

    return flow


def test_a_changed_column_that_is_read_is_paid_for(server):
    paid_flow(server).run(params={"rows": pd.DataFrame({"a": [1, 2]})})
    run = paid_flow(server).run(params={"rows": pd.DataFrame({"b": [0.5, 0.5], "a": [3, 2]})})
    assert list(run["labels"]) == [("old", 3, 3), ("old", 2, 2)]


@pytest.mark.parametrize("prompt", ["old", "new"])
@pytest.mark.parametrize("again", [{}, {"force": True}])
def test_a_forced_redo_that_was_cut_off_goes_on(prompt, again, server):
    params = {"rows": [{"a": n} for n in range(300)]}
    paid_flow(server).run(params=params)
    flow, redo = paid_flow(server, prompt), []
    server.on_request = lambda count: redo[0].request_stop() if count == 300 + 154 else None
    redo.append(flow.start("labels", params=params, force=True))
    assert (redo[0].wait().state, server.count) == ("stopped", 454)
    labels = flow.run("labels", params=params, **again)["labels"]
    assert [label[2] for label in labels] == [*range(301, 601)]
    flow.run("labels", params=params)
    assert server.count == 600
    flow.run("labels", params=params, force=True)
    assert server.count == 900


def test_a_redo_can_be_dropped(server):
    flow, params, redo = paid_flow(server), {"rows": [{"a": n} for n in range(90)]}, []
    flow.run(params=params)
    server.on_request = lambda count: redo[0].request_stop() if count == 150 else None
    redo.append(flow.start("labels", params=params, force=True))
    redo[0].wait()
    for options in ({"resume": False}, {}):
        flow.run(params=params, **options)
    assert server.count == 150


def arrays(seed):
    flow = flownb.Flow("arrays")
    flow.task(lambda seed: np.full(100_000, seed), name="array")
    flow.task(lambda array, seed: 1 / seed, name="inverse")
    return flow.start(params={"seed": seed}).wait(), flow


def test_the_cap_takes_cheap_arrays_before_paid_items(server, monkeypatch):
    monkeypatch.setenv("FLOWNB_STORE_CAP", "2MB")
    flow, params = paid_flow(server, keep="30d"), {"rows": [{"a": n} for n in range(20)]}
    flow.run(params=params)
    for seed in range(1, 6):
        arrays(seed)
    flow.run(params=params)
    assert (server.count, len(os.listdir(flow.folder / "values"))) == (20, 2)


def test_a_failed_run_leaves_the_cap_and_clean_on(monkeypatch):
    monkeypatch.setenv("FLOWNB_STORE_CAP", "3MB")
    run, flow = arrays(0)
    assert run.state == "failed"
    arrays(1)
    assert flow.clean()[0] == 2
    for seed in range(1, 6):
        arrays(seed)
    assert len(os.listdir(flow.folder / "values")) == 3


JOB = """
import flownb, urllib.request
flow = flownb.Flow("job")
flow.task(lambda: urllib.request.urlopen(URL).read(), name="paid", keep="forever")
if __name__ == "__main__":
    flow.run()
"""


@pytest.mark.parametrize("has_other_store", [False, True])
def test_a_script_finds_the_store_beside_it(has_other_store, server, folder, script, monkeypatch):
    monkeypatch.delenv("FLOWNB_STORE")
    script(JOB.replace("URL", repr(server.url)))
    os.mkdir("home")
    monkeypatch.chdir("home")
    if has_other_store:
        script("import flownb; flownb.Flow('other').run()")
    command("run", folder / "job.py")
    assert (server.count, os.path.exists(".flownb")) == (1, has_other_store)


@pytest.mark.parametrize(
    ("path", "is_reused", "text"),
    [
        ("'../data.txt'", True, "1"),
        ("'own.txt'", False, "22"),
        ("'FOLDER/old/book/own.txt'", True, "2"),
        ("os.path.abspath('../data.txt')", False, "1"),
    ],
)
def test_a_copied_project(path, is_reused, text, notebook, folder, monkeypatch):  # noqa: F811
    def run(name):
        monkeypatch.chdir(folder / name / "book")
        monkeypatch.setenv("FLOWNB_STORE", os.path.abspath(".flownb"))
        read = f"%%task text\ntext = open({path}).read()".replace("FOLDER", str(folder))
        book = notebook(["import os", read])
        book.run()
        seen = book.show("text"), book.ran()
        book.close()
        return seen

    os.makedirs(folder / "old/book")
    Path(folder, "old/data.txt").write_text("1")
    Path(folder, "old/book/own.txt").write_text("2")
    run("old")
    shutil.copytree(folder / "old", folder / "new")
    Path(folder, "new/book/own.txt").write_text("22")
    assert run("new") == (repr(text), set() if is_reused else {"text"})
