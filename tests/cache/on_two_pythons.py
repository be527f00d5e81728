"""What was paid for is paid for once. `make test-colab` names the second Python."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.command import notebook

OTHER, ITEMS, IN_FLIGHT = os.environ["OTHER_PYTHON"], 2000, 4
HELPERS = """
import enum, json
from dataclasses import dataclass
from pathlib import Path
import pandas as pd, requests

class Tone(enum.Enum):
    CALM = 1

@dataclass(frozen=True)
class Label:
    text: str
    number: int = 0
    tone: Tone = Tone.CALM

def ask(text):
    prompt = f"{Path('prompt.txt').read_text()}: {text!r:>5}"
    return Label(text, requests.post(URL, data=prompt).json())
"""
CELLS = [
    "%load_ext flownb" + HELPERS,
    "%%task table\ntable = pd.read_csv('rows.csv')",
    f"%%task labels --each row in table --keep 30d --limit {IN_FLIGHT}\nask(row['text'])",
    """%%task summary --keep forever
def twice(n): return 2 * n
summary = ask(table.text.iloc[0]), ask(len(labels))""",
    "%%task pages --each page in [Path('a/b.txt')] --keep forever\nask(page.name)",
    "%%task large\nlarge = bytes(Path('size.txt').read_text(), 'ascii') * 1_000_000",
    "seen = [x.number for x in [*labels, *summary, *pages]], twice(2)",
    "Path('seen.json').write_text(json.dumps(seen))",
]
SCRIPT = f"""import flownb{HELPERS}
flow = flownb.Flow("paid")

@flow.task
def table():
    return pd.read_csv("rows.csv")

@flow.task(each="table", keep="30d", limit={IN_FLIGHT})
def labels(row):
    return ask(row["text"])

@flow.task(keep="forever")
def summary(table, labels):
    return ask(table.text.iloc[0]), ask(len(labels))

flow.task(lambda: [Path("a/b.txt")], name="paths")
flow.task(lambda page: ask(page.name), name="pages", each="paths", keep="forever")
flow.task(lambda: bytes(Path("size.txt").read_text(), "ascii") * 1_000_000, name="large")

@flow.task(keep="never")
def seen(labels, summary, pages):
    Path("seen.json").write_text(json.dumps([x.number for x in [*labels, *summary, *pages]]))
"""


@pytest.mark.parametrize("name", ["job.ipynb", "job.py"])
def test_two_thousand_paid_items(name, server, folder, monkeypatch):
    def run(python=sys.executable, status=0, at=0, send=None):
        path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
        command = [python, "-m", "flownb", "run", name, "--quiet"]
        process = subprocess.Popen(command, env=os.environ | {"PATH": path})
        server.on_request = lambda count: process.send_signal(send) if count == at else None
        assert process.wait() == status
        return status or (server.count, Path("seen.json").read_text())

    def write_rows(more):
        rows = (f"text {n % 1900}{more and f',{n / 2}'}" for n in range(ITEMS))
        Path("rows.csv").write_text("\n".join([f"text{more}", *rows]))

    monkeypatch.delenv("FLOWNB_STORE")
    os.mkdir("first")
    monkeypatch.chdir("first")
    Path("prompt.txt").write_text("Label this")
    Path("size.txt").write_text("1")
    write_rows("")
    if name.endswith(".py"):
        Path(name).write_text(SCRIPT.replace("URL", repr(server.url)))
    else:
        notebook(*(cell.replace("URL", repr(server.url)) for cell in CELLS), path=name)

    run(at=500, send=signal.SIGTERM, status=3)
    run(at=1200, send=signal.SIGKILL, status=-signal.SIGKILL)
    paid = run()
    assert ITEMS + 3 <= paid[0] <= ITEMS + 3 + IN_FLIGHT
    assert run() == paid

    name = str(Path(name).rename(Path(name).with_stem("renamed")))
    assert run() == paid

    shutil.move(folder / "first", folder / "second")
    monkeypatch.chdir(folder / "second")
    assert run() == paid

    write_rows(",score")
    assert run() == paid

    version = subprocess.check_output([OTHER, "-V"], text=True)
    assert not version.startswith("Python {}.{}.".format(*sys.version_info))
    assert run(OTHER) == paid

    monkeypatch.setenv("FLOWNB_STORE_CAP", "1MB")
    for size in ("22", "333"):
        Path("size.txt").write_text(size)
        assert run() == paid
    assert sum(file.stat().st_size for file in Path(".flownb/values").iterdir()) // 10**6 == 3
