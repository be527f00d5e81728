"""A notebook driven through a real IPython shell in this process, with or without flownb."""

import io
import json
import os
import random
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


def split(text):
    return [cell.strip("\n") for cell in text.strip("\n").split("\n---\n")]


def without_task_line(cell):
    return cell.partition("\n")[2] if cell.startswith("%%task") else cell


class Notebook:
    """Cells have ids, and the notebook is saved in the working folder unless `saved` is false."""

    def __init__(self, cells=(), *, saved=True, plain=False):
        cells = split(cells) if isinstance(cells, str) else cells
        self.cells = {f"c{number}": cell for number, cell in enumerate(cells)}
        self.saved, self.plain = saved, plain
        self.name = "book.ipynb"
        self.shell = None
        self.printed = ""
        self.runs = []
        self.restart()

    def restart(self):
        """As good as a new kernel: a new shell, with the process's settings put back."""
        self.close()
        self._before = dict(os.environ), sys.path[:], os.getcwd(), sys.modules["__main__"]
        if self.saved:
            os.environ["JPY_SESSION_NAME"] = str(Path(self.name).absolute())
        sys.path.insert(0, os.getcwd())
        random.seed()
        numpy.random.seed()
        config = Config({"HistoryManager": {"enabled": False}})
        self.shell = InteractiveShell.instance(config=config, colors="nocolor")
        self.save()
        if not self.plain:
            self.execute("%load_ext flownb")
            session = sys.modules["flownb.ipython.extension"].current_session()
            self.book, run = session.notebook, session.run

            def remembering(*args, **options):
                self.runs.append(run(*args, **options))
                return self.runs[-1]

            session.run = remembering
        self.runs = []
        return self

    def close(self):
        if self.shell is None:
            return
        self.shell.extension_manager.unload_extension("flownb")
        InteractiveShell.clear_instance()
        sys.modules["atexit"].unregister(self.shell.atexit_operations)
        environment, sys.path[:], folder, sys.modules["__main__"] = self._before
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        for name, module in sys.modules.copy().items():
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folder + os.sep):
                del sys.modules[name]
        self.shell = None

    def save(self):
        cells = [{"id": i, "cell_type": "code", "source": text} for i, text in self.cells.items()]
        if self.saved:
            Path(os.environ["JPY_SESSION_NAME"]).write_text(json.dumps({"cells": cells}))

    def execute(self, text, cell_id=None):
        """Returns the cell's value, or raises its error."""
        output = io.StringIO()
        with redirect_stdout(output), redirect_stderr(output):
            text = without_task_line(text) if self.plain else text
            result = self.shell.run_cell(text, store_history=True, cell_id=cell_id)
        self.printed = output.getvalue()
        result.raise_error()
        return result.result

    def run_all(self):
        for cell_id, text in self.cells.items():
            self.execute(text, cell_id)
        return self

    def run(self, arguments=""):
        if not self.plain:
            self.execute(f"%flow run {arguments}", "run")
            return self.runs[-1]
        return None

    def show(self, expression):
        return self.execute(f"repr(({expression}))", "show")

    def edit(self, old, new):
        (cell_id,) = [i for i, text in self.cells.items() if old in text]
        self.cells[cell_id] = self.cells[cell_id].replace(old, new)
        self.save()
        self.execute(self.cells[cell_id], cell_id)

    def insert(self, place, text):
        cells = list(self.cells.items())
        cells.insert(place, (f"new{len(cells)}", text))
        self.cells = dict(cells)
        self.save()
        self.execute(text, cells[place][0])

    def ran(self):
        """The tasks and plain cells that have run since this was last asked."""
        runs, self.runs = self.runs, []
        return {row.node.name for run in runs for row in run.progress.tasks() if row.attempts}
