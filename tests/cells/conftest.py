import sys

import pytest

from tests.notebook import Notebook


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Makes a notebook in an empty folder, and executes its cells."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = []

    def make(cells=(), *, run_all=True, **options):
        for old in made:
            old.close()
        made.append(Notebook(cells, **options))
        return made[-1].run_all() if run_all else made[-1]

    yield make
    for book in made:
        book.close()
