import json
import os
import pty
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from tests.cli.command import (
    FLOWNB,
    LOAD,
    count,
    data,
    flownb,
    mark,
    notebook,
    shown,
    states,
)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_a_run_finishes_the_tasks_writes_their_outputs_and_is_reused():
    path = notebook(
        LOAD,
        "%%task a\na = 2\nprint('made a')",
        "%%task b --each n in [1, 2, 3]\nn * a",
        "print(sum(b))",
        "%%task c\nc = a * 21\nc",
    )
    before = path.read_bytes()
    said = flownb("run", path, "--output", "out/done.ipynb").stdout
    assert re.search(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \[a\] made a$", said)
    assert said.count("made a") == 1
    assert "[cell 4] 12" in said
    assert said.endswith("done (3): a, b, c\n")
    assert path.read_bytes() == before
    nbformat.validate(nbformat.read("out/done.ipynb", 4))
    first = shown("out/done.ipynb")
    assert [printed(outputs) for outputs in first] == ["", "made a\n", "", "12\n", ""]
    (result,) = first[4]
    assert (result["output_type"], result["execution_count"]) == ("execute_result", 5)
    assert (result["data"], result["metadata"]) == ({"text/plain": "42"}, {})

    assert states("run", path, "--output", "again.ipynb") == dict.fromkeys("abc", "reused")
    assert shown("again.ipynb") == first
    runs = data("history", path)
    assert {(run["flow"], run["state"]) for run in runs} == {("nb.ipynb", "done")}
    assert states("history", "--run", "-1")["c"] == "reused"
    assert data("clean", path, "c")["results"] == 1


def test_the_store_is_shared_with_the_interactive_notebook(folder, monkeypatch):
    cells = [LOAD, "%%task a\na = 1", "%%task b\nb = a + 1"]
    Path("sub").mkdir()
    path = notebook(*cells, path="sub/nb.ipynb")
    assert states("run", path, "a") == {"a": "done"}

    more = ["%%task c\nc = b + 1", "run = %flow run\nprint(*run.timings.state)"]
    node = nbformat.read(notebook(*cells, *more, path=path), 4)
    with monkeypatch.context() as patch:
        patch.setenv("JPY_SESSION_NAME", str(folder / path))
        NotebookClient(node, resources={"metadata": {"path": "sub"}}).execute()
    assert printed(node.cells[-1].outputs) == "reused done done\n"
    assert states("run", path) == dict.fromkeys("abc", "reused")


def test_a_failed_task_blocks_what_follows_from_it_and_the_rest_finish():
    path = notebook(
        LOAD,
        "%%task bad\nprint('trying')\nbad = 1 / 0",
        "%%task child\nchild = bad + 1",
        "print(child)",
        mark("mailed"),
        "%%task other\nother = 1",
    )
    said = flownb("run", path, "--output", "out.ipynb", "--report", "out.html", status=1).stdout
    assert said.endswith("done (1): other\nfailed (1): bad\nblocked (1): child\n")
    assert said.count("started bad") == 1
    assert count("mailed") == 0
    words, error = shown("out.ipynb")[1]
    assert (words["text"], error["ename"]) == ("trying\n", "ZeroDivisionError")
    assert "bad = 1 / 0" in "".join(error["traceback"])
    assert "division by zero" in Path("out.html").read_text()


def test_nothing_below_a_failed_plain_cell_runs():
    path = notebook(
        LOAD,
        "%%task above\nabove = 1",
        ("raise KeyError", "raises-exception"),
        ("raise KeyError", "skip-execution"),
        "assert False, 'no data'",
        "%%task below\nbelow = 1",
    )
    result = data("run", path, status=1)
    assert [(task["task"], task["state"]) for task in result["tasks"]] == [
        ("above", "done"),
        ("cell [4]", "failed"),
        ("below", "blocked"),
    ]
    assert result["tasks"][1]["reason"] == "AssertionError: no data"


def test_a_shell_command_does_not_follow_a_failure():
    path = notebook("x = 1 / 0", "!echo x > published")
    assert states("run", path, "--every-cell", status=1) == {"x": "failed"}
    assert count("published") == 0


def test_a_notebook_may_reload_the_extension_and_exit_early():
    path = notebook(
        f"{LOAD}\n%reload_ext flownb", "%%task a\na = 1", "raise SystemExit(0)", "%%task b\nb = 1"
    )
    assert states("run", path) == {"a": "done"}


def test_a_kernel_that_dies_is_a_failure_and_the_notebook_is_still_written():
    path = notebook(LOAD, "print('first')", "%%task crash\nx = os._exit(9)")
    result = data("run", path, "--output", "out.ipynb", status=1)
    assert result["notes"] == ["The kernel died."]
    assert printed(shown("out.ipynb")[1]) == "first\n"


def test_the_kernel_is_reached_through_a_private_folder_which_goes_with_it():
    look = """\
info = __import__("ipykernel").get_connection_info(unpack=True)
assert info["transport"] == "ipc" and Path(info["ip"]).parent.stat().st_mode & 0o77 == 0
Path("address").write_text(info["ip"])"""
    flownb("run", notebook(LOAD, look))
    assert not Path(Path("address").read_text()).parent.exists()


def test_force_redoes_each_task_once_whoever_asks_for_it():
    path = notebook(
        LOAD,
        f"%%task a --keep 1h\na = 1\n{mark('a')}",
        "print(a)",
        f"%%task b --keep 1h\nb = a\n{mark('b')}",
        "%flow run",
        f"%%task c --keep never\nc = b\n{mark('c')}",
        "print(c)",
        f"%%task d --keep 1h\nd = c\n{mark('d')}",
    )
    assert flownb("run", path, "--quiet").stdout == ""
    assert [count(name) for name in "abcd"] == [1, 1, 1, 1]
    assert states("run", path, "--force", "--sequential") == dict.fromkeys("abcd", "done")
    assert [count(name) for name in "abcd"] == [2, 2, 2, 2]


def test_named_tasks_run_with_only_what_they_need():
    path = notebook(
        LOAD,
        "%%task a\na = 1",
        f"%%task unwanted\nunwanted = 1\n{mark('unwanted')}",
        "print(unwanted)",
        "double = a * 2\nprint(double)",
        "%flow run",
        "%%task b\nb = double + 1\nprint(b)",
        mark("below"),
    )
    ended = states("run", path, "b", "--output", "out.ipynb")
    assert ended == {"a": "done", "cell [5]": "done", "b": "done"}
    assert (count("unwanted"), count("below")) == (0, 0)
    assert [printed(outputs) for outputs in shown("out.ipynb")[3:7]] == ["", "2\n", "", "3\n"]


def test_sections_may_have_tasks_of_one_name():
    path = notebook(
        LOAD,
        *("%flow use one", "%%task x\nx = 1\nprint(x)"),
        *("%flow use two", "%%task x\nx = 2\nprint(x)"),
    )
    assert states("run", path, "--output", "out.ipynb") == {"x": "done", "x'": "done"}
    assert [printed(outputs) for outputs in shown("out.ipynb")] == ["", "", "1\n", "", "2\n"]
    assert [run["flow"] for run in data("history", path)] == ["one", "two"]


def test_parameters_follow_the_tag_and_take_the_type_of_the_default():
    path = notebook(
        f"{LOAD}\nfrom datetime import date\nrows = 1\nprint(rows)",
        ("code = '001'\nrows = 2\nday = date(2027, 1, 1)", "parameters"),
        ("code = 'stale'", "injected-parameters"),
        "share = 0.5\nshare = share * 2",
        "%%task show\nprint(repr((code, rows, day.month, share, extra)))",
    )
    given = ["code=007", "rows=007", "day=2027-03-04", "share=2", "extra=[1]"]
    flownb("run", path, *(f"-p{each}" for each in given), "--output", "out.ipynb")
    outputs = shown("out.ipynb")
    assert printed(outputs[0]) == "1\n"
    assert printed(outputs[-1]) == "('007', 7, 3, 4.0, [1])\n"


def test_an_untidy_notebook_runs_as_a_clean_one():
    def cell(kind, text):
        code = {"outputs": [], "execution_count": None} if kind == "code" else {}
        return {"cell_type": kind, "metadata": {}, "source": text.splitlines(True), **code}

    cells = [
        cell("markdown", "# 売上\r\n"),
        cell("code", "%load_ext flownb\r\n%matplotlib inline\r\nn = 1\r\n"),
        cell("code", ""),
        cell("raw", "not Python"),
        cell("code", "# a comment\r\n%%task 合計\r\ntotal = n + 1\r\n"),
        cell("code", "\r\n%%task\r\ntext = f'''{total}\r\n円'''\r\nprint(text)"),
    ]
    path = Path("月次 報告/売上 1.ipynb")
    path.parent.mkdir()
    node = {"nbformat": 4, "nbformat_minor": 2, "metadata": {}, "cells": cells}
    path.write_text(json.dumps(node, indent=1, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    done = flownb("run", path, "-p", "n=41", "--output", "out.ipynb")
    assert (done.stdout.splitlines()[-1], done.stderr) == ("done (2): 合計, text", "")
    assert printed(shown("out.ipynb")[-1]) == "42\n円\n"
    nbformat.validate(nbformat.read("out.ipynb", 4))
    assert (path.parent / ".flownb").is_dir()


def test_a_terminal_gets_live_progress():
    Path("jobs.py").write_text(
        "import flownb, os\nflow = flownb.Flow()\n@flow.task\ndef slow():\n"
        "    os.system('while [ ! -e go ]; do sleep 0.02; done')\n    print('[red]as typed')\n"
    )
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*FLOWNB, "run", "jobs.py"], stdout=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while piece := os.read(ours, 4096):
                screen += piece
                if b"1 running" in screen:
                    Path("go").touch()
    os.close(ours)
    assert process.returncode == 0
    assert b"[slow] [red]as typed" in screen
    assert b"started" not in screen


@pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on PATH")
def test_the_report_stands_alone_and_shows_text_as_text(folder):
    path = notebook(
        f"{LOAD}\nfrom IPython.display import HTML",
        "%%task made\nmade = 1\nprint('<b>as typed</b>')",
        '%%task page\nHTML(\'<i>rich</i><img src="x.png" onerror="document.title = 1">\')',
        "print('plain', made)",
    )
    flownb("run", path, "--report", "report.html")
    # On a thread, since the browser tests keep a Playwright of their own running on this one.
    with ThreadPoolExecutor() as pool:
        pool.submit(read_report, folder).result()


def read_report(folder):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, fetched = browser.new_page(offline=True), []
        page.on("requestfinished", lambda request: fetched.append(request.url))
        page.goto((folder / "report.html").as_uri())
        assert page.title() == "nb.ipynb"
        assert page.locator(".flownb-graph img").evaluate("image => image.naturalWidth") > 0
        assert page.locator(".flownb-table tbody tr").count() == 2
        outputs = page.locator("section .flownb-output").all_inner_texts()
        assert [text.strip() for text in outputs] == ["<b>as typed</b>", "rich", "plain 1"]
        assert fetched == [page.url]
