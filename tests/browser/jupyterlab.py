"""A real JupyterLab on loopback, driven through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE = 60  # seconds; only a failing test waits this long
CURRENT = "jupyterapp.shell.currentWidget"
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # keeps every cell in the page
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"theme": "JupyterLab Light"},
    "docmanager-extension/plugin": {"autosave": False},
}


class Lab:
    """The server. Its kernels use this Python, and find no `dot` on their PATH."""

    def __init__(self, home, settings=SETTINGS, application="jupyterlab"):
        self._chosen = settings
        self.root = home / "root"
        self.root.mkdir()
        self.settings = home / "settings"
        self.token = secrets.token_hex()
        self.reset_settings()
        folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        env = os.environ | {name: str(home / name) for name in folders}
        env |= {"JUPYTER_TOKEN": self.token, "PATH": str(Path(sys.executable).parent)}
        env.pop("FLOWNB_STORE", None)
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
            f"--ServerApp.root_dir={self.root}",
            f"--LabApp.user_settings_dir={self.settings}",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        ]
        self.log = home / "server.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", application, *options]
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self._announcement = home / "JUPYTER_RUNTIME_DIR" / f"jpserver-{self.process.pid}.json"

    def reset_settings(self):
        for plugin, values in self._chosen.items():
            path = self.settings / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))

    def wait_until_up(self):
        deadline = time.monotonic() + PATIENCE
        while not (self._announcement.exists() and self._announcement.read_text().endswith("}")):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        self.url = f"http://127.0.0.1:{json.loads(self._announcement.read_text())['port']}"

    def open(self, browser, *cells, width=1280, height=1000, scale=1, kind=None):
        """A new notebook with these code cells, or a copy of the one at a `Path`."""
        folder = self.root / secrets.token_hex(4)
        folder.mkdir()
        if isinstance(cells[0], Path):
            path = Path(shutil.copy(cells[0], folder))
        else:
            path = folder / "test.ipynb"
            book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
            book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(book, path)
        viewport = {"width": width, "height": height}
        page = browser.new_page(viewport=viewport, device_scale_factor=scale)
        page.set_default_timeout(PATIENCE * 1000)
        return (kind or Notebook)(self, page, path)

    def close(self):
        self.process.terminate()
        self.process.wait()


class Notebook:
    """One notebook, open in a page of its own. Cells are counted from 0."""

    def __init__(self, lab, page, path):
        self.lab, self.page, self.path = lab, page, path
        self.folder = path.parent  # the kernel's working folder
        self.load()

    def load(self, *, busy=False):
        """Load the page afresh. A kernel that is running stays."""
        name = self.path.relative_to(self.lab.root).as_posix()
        self.page.goto(f"{self.lab.url}/lab/tree/{name}?reset&token={self.lab.token}")
        self.page.wait_for_function(f"window.jupyterapp && {CURRENT}?.context?.isReady")
        if not busy:
            self.wait_until_idle()
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def wait_until_idle(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {CURRENT}?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, *, wait=True, **args):
        """Execute one of JupyterLab's commands."""
        call = "jupyterapp.commands.execute(name, args)"
        body = f"await {call}" if wait else call
        self.page.evaluate(f"async ([name, args]) => {{ {body} }}", [name, args])

    def select(self, index):
        self.page.evaluate(f"index => {{ {CURRENT}.content.activeCellIndex = index }}", index)

    def run(self, *indexes, wait=True):
        for index in indexes:
            self.select(index)
            self.command("notebook:run-cell", wait=wait)

    def run_all(self, *, wait=True):
        self.command("notebook:run-all-cells", wait=wait)

    def edit(self, index, source):
        model = f"{CURRENT}.content.widgets[index].model.sharedModel"
        self.page.evaluate(f"([index, source]) => {model}.setSource(source)", [index, source])

    def cells(self):
        """The text of each cell on the page, or None if it is not code."""
        text = "cell.cell_type === 'code' ? cell.getSource() : null"
        return self.page.evaluate(f"{CURRENT}.context.model.sharedModel.cells.map(cell => {text})")

    def outputs(self, index):
        """As they would be saved, also for a cell that is out of sight."""
        return self.page.evaluate(f"{CURRENT}.context.model.cells.get({index}).outputs.toJSON()")

    def insert(self, index, source):
        self.select(index - 1)
        self.command("notebook:insert-cell-below")
        self.edit(index, source)

    def restart(self):
        self.page.evaluate(f"{CURRENT}.sessionContext.restartKernel()")

    def rename(self, name):
        self.page.evaluate(f"name => {CURRENT}.context.rename(name)", name)
        self.path = self.folder / name

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-OutputArea").first

    def text(self, index):
        return self.output(index).inner_text()

    def save(self):
        """Save, and return what is then in the file."""
        self.page.evaluate(f"{CURRENT}.context.save()")
        return nbformat.read(self.path, 4)

    def reopen(self, *, trusted=True):
        """Save, shut the kernel down and load the page again."""
        saved = self.save()
        self.shut_down()
        if not trusted:
            saved.metadata["changed"] = "elsewhere"  # so that its signature no longer fits
            nbformat.write(saved, self.path)
        self.load()

    def theme(self, name):
        """Light or Dark."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def shut_down(self):
        self.page.evaluate(f"{CURRENT}.sessionContext.shutdown()")
