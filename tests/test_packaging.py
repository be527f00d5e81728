"""flownb, installed away from the checkout, runs the quickstart."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUN = """
import sys, nbclient, nbformat
notebook = nbformat.read("01-quickstart.ipynb", 4)
check = "import flownb, sys; assert flownb.__file__.startswith(sys.prefix), flownb.__file__"
notebook.cells.append(nbformat.v4.new_code_cell(check))
nbclient.execute(notebook)
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel(folder):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_quickstart(source, tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    paths = sysconfig.get_paths("venv", {"base": venv, "platbase": venv})
    call(
        *(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"),
        *("--target", paths["purelib"], source(tmp_path)),
    )
    # The dependencies are borrowed, which takes no time and needs no network.
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "notebooks" / "01-quickstart.ipynb", tmp_path)
    environment = {**os.environ, "PATH": paths["scripts"]}
    call(Path(paths["scripts"], "python"), "-c", RUN, cwd=tmp_path, env=environment)
