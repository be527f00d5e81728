"""Where Windows and macOS differ from Linux, by simulation."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from flownb.cli import execution
from flownb.db import sqlite
from flownb.tracing import files
from flownb.tracing.trace import Trace
from flownb.tracing.tracer import traced
from tests.cells.conftest import notebook  # noqa: F401


def output_of(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_compiled_test_for_a_file_is_traced(tmp_path):
    code = """
import os, posix
os.path.exists = posix.listdir  # a built-in that does not go through os.stat, as on Windows
from flownb.tracing.tracer import Trace, traced
print(sorted(how for how, _ in traced(Trace(), lambda: os.path.exists("."))[1].reads))
"""
    assert "'test'" in output_of(code, tmp_path)


def test_windows_own_copying_is_traced(tmp_path):
    source, target = str(tmp_path / "a"), str(tmp_path / "b")
    Path(source).write_text("1")

    def copy():
        sys.audit("_winapi.CopyFile2", source, target, 0)

    writes = []
    _, trace = traced(Trace(barrier=lambda *write: writes.append(write)), copy)
    assert ("read", source) in trace.reads
    assert (target, True) in writes


def test_a_project_inside_its_environments_folder_is_tracked(tmp_path):
    code = """
import os, site
folders = site.getsitepackages()
site.getsitepackages = lambda: [os.getcwd(), *folders]
from flownb.tracing.tracer import Trace, traced
print(len(traced(Trace(), lambda: open("data.csv").close())[1].reads))
"""
    (tmp_path / "data.csv").touch()
    assert output_of(code, tmp_path) == "1"


def test_the_command_does_not_use_the_platforms_own_loop(monkeypatch):
    monkeypatch.setattr(asyncio.events, "new_event_loop", lambda: pytest.fail("the default loop"))

    async def loop():
        return asyncio.get_running_loop()

    assert isinstance(execution._run(loop()), asyncio.SelectorEventLoop)


def test_two_spellings_are_one_file_where_case_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ignores_case", lambda folder: True)
    one, other = (files.names_of(str(tmp_path / name)) for name in ("Data.csv", "DATA.csv"))
    assert one[-1] == other[-1] == str(tmp_path / "data.csv")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_two_links_are_one_file(link, notebook, tmp_path):  # noqa: F811
    (tmp_path / "one").write_text("old")
    link(tmp_path / "one", tmp_path / "other")
    book = notebook(
        "import threading\nhas_read = threading.Event()\n---\n"
        "%%task a\nhas_read.wait(20)\nwith open('one', 'w') as f: f.write('new')\n---\n"
        "%%task b\nb = open('other').read()\nhas_read.set()"
    )
    assert book.run()["b"] == "new"


def test_a_queue_is_synced_all_the_way_to_the_disk(tmp_path):
    assert sqlite.connect(tmp_path / "queue.db", [], fsync=True).pragma("fullfsync") == 1


@pytest.mark.parametrize("kind", ["virtiofs", "beegfs", "afpfs"])
def test_a_shared_file_system_gets_no_write_ahead_log(kind, tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert sqlite.connect(tmp_path / "a.db", [], fsync=False).pragma("journal_mode") == "delete"


def test_without_pygraphviz_the_graph_says_what_is_missing(tmp_path):
    code = """
import sys, flownb
sys.modules["pygraphviz"] = None
from flownb.views import markup
flow = flownb.Flow(store=None)
flow.task(lambda: 1, name="a")
print(markup.dashboard(flow.run().progress))
"""
    assert "pip install pygraphviz" in output_of(code, tmp_path)
