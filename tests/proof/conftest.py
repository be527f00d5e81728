from itertools import cycle

import pytest

from tests.cells.conftest import notebook  # noqa: F401
from tests.interpreter import Interpreter


@pytest.fixture(scope="session")
def interpreters():
    both = [Interpreter(1), Interpreter(2)]
    yield both
    for interpreter in both:
        interpreter.close()


@pytest.fixture
def new_process(interpreters, tmp_path, monkeypatch):
    """Calls a function in a new process, whose hash seed is not that of the one before."""
    monkeypatch.chdir(tmp_path)
    turns = cycle(interpreters)
    return lambda function, *args: next(turns).call(function, *args)
