"""Runs the installed `flownb` command as its users do."""

import json
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
from nbformat import v4

FLOWNB = [Path(sys.executable).with_name("flownb")]
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
LOAD = "%load_ext flownb\nimport os, time\nfrom pathlib import Path"
# Tells that it has got here, then waits for the test to let it go on.
GATE = 'print("at the gate", flush=True)\nos.system("while [ ! -e go ]; do sleep 0.02; done")'


def notebook(*cells, path="nb.ipynb"):
    """A cell is its code, or its code and its tags."""
    node = v4.new_notebook(metadata={"kernelspec": KERNEL})
    for cell in cells:
        source, *tags = [cell] if isinstance(cell, str) else cell
        node.cells.append(v4.new_code_cell(source, metadata={"tags": tags} if tags else {}))
    nbformat.write(node, path)
    return Path(path)


def flownb(*arguments, status=0):
    done = subprocess.run([*FLOWNB, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def data(*arguments, status=0):
    return json.loads(flownb(*arguments, "--json", status=status).stdout)


def states(*arguments, status=0):
    return {task["task"]: task["state"] for task in data(*arguments, status=status)["tasks"]}


def refusal(*arguments, status=2):
    """The one line that it gives."""
    done = flownb(*arguments, status=status)
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr.rstrip()


def count(name):
    """How often a line was added to this file."""
    return len(Path(name).read_text().splitlines()) if Path(name).exists() else 0


def mark(name):
    return f'with open("{name}", "a") as f_{name}: f_{name}.write("x\\n")'


def shown(path):
    """Each code cell's outputs, with the pieces of a stream joined as a front end joins them."""
    node = nbformat.read(path, 4) if isinstance(path, str | Path) else path
    cells = []
    for cell in (cell for cell in node.cells if cell.cell_type == "code"):
        cells.append(outputs := [])
        for output in cell.outputs:
            if (
                output.output_type == "stream"
                and outputs
                and outputs[-1].get("name") == output.name
            ):
                outputs[-1]["text"] += output.text
            else:
                outputs.append(dict(output))
    return cells


class Running:
    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [*FLOWNB, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.said, self.family = "", []

    def until(self, words):
        for line in self.process.stdout:
            self.said += line
            if words in line:
                self.family += psutil.Process(self.process.pid).children(recursive=True)
                return line
        raise AssertionError(f"it ended without saying {words!r}:\n{self.said}")

    def ends(self, status):
        """Also checks that nothing which it started is left."""
        self.said += self.process.communicate(timeout=60)[0]
        assert self.process.returncode == status, self.said
        deadline = time.monotonic() + 20
        while left := list(filter(_is_alive, self.family)):
            assert time.monotonic() < deadline, left
            time.sleep(0.02)
        return self.said


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
