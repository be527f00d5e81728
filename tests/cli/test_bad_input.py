import json
import socket
import sys
from pathlib import Path

import pytest

from tests.cli.command import LOAD, count, mark, notebook, refusal


def with_kernel(**spec):
    node = {"nbformat": 4, "nbformat_minor": 5, "cells": []}
    return json.dumps(node | {"metadata": {"kernelspec": {"display_name": "", **spec}}})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read nb.ipynb: there is no such file"),
        ('{"cells": [', "its JSON is broken: Expecting value: line 1"),
        ("[1, 2]", "is JSON, but not a notebook"),
        (
            with_kernel().replace("[]", '[{"cell_type": "Code", "metadata": {}}]'),
            "unknown type 'Code'",
        ),
        (with_kernel(name="ir", language="R"), "is a notebook in R"),
    ],
)
def test_a_file_that_cannot_be_run(content, words):
    if content:
        Path("nb.ipynb").write_text(content)
    assert words in refusal("run", "nb.ipynb")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "rws=1"], "no cell assigns a parameter `rws`. Did you mean `rows`?"),
        (["-p", "rows=many"], "parameter `rows` must be of type int"),
        (["-p", "rows"], "-p takes NAME=VALUE"),
        (["totl"], 'there is no task "totl". Did you mean `total`?'),
        (["--output", "./nb.ipynb"], "is the input, which is never rewritten"),
        (["--report", "nb.ipynb/report.html"], "cannot write"),
        (["--resume", "--fresh"], "not both"),
        (["--forse"], "--force"),
    ],
)
def test_a_mistake_is_refused_before_any_cell_runs(arguments, words):
    path = notebook(f"{LOAD}\n{mark('ran')}", "rows = 1", "%%task total\ntotal = rows")
    assert words in refusal("run", path, *arguments)
    assert count("ran") == 0


def test_a_kernel_that_does_not_start(folder, monkeypatch):
    spec = Path("kernels/broken/kernel.json")
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "no_such_launcher"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(folder))
    assert "No module named no_such_launcher" in refusal("run", notebook(), "--kernel", "broken")


def test_an_unreachable_scheduler():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        line = refusal("run", notebook(mark("ran")), "--scheduler", address, status=1)
    assert f"cannot reach a Dask scheduler at {address}" in line
    assert count("ran") == 0
