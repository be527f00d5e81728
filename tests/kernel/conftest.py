import pytest

from tests.kernel.driver import Kernel


@pytest.fixture
def kernel(tmp_path):
    """Starts real kernels in one folder, each with flownb loaded unless `plain` is set."""
    started = []

    def start(**options):
        started.append(Kernel(tmp_path, **options))
        return started[-1]

    yield start
    for one in started:
        one.close()


@pytest.fixture
def start(kernel):
    """Starts one with every-cell on."""

    def started():
        one = kernel(plain=True)
        one.execute("%load_ext flownb\n%flow every-cell on", "top")
        return one

    return started
