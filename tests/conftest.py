import os

import pytest
from jupyter_client.connect import LocalPortCache

from tests.ports import free_port

# Jupyter's own choice of a kernel's ports is safe only from the same process's other kernels.
LocalPortCache.find_available_port = staticmethod(free_port)


@pytest.fixture(autouse=True)
def private_store(tmp_path_factory, monkeypatch):
    """No test reads or writes the store, or uses the secret, of whoever runs the tests."""
    monkeypatch.setenv("FLOWNB_STORE", str(tmp_path_factory.mktemp("store") / ".flownb"))
    monkeypatch.delenv("FLOWNB_SECRET", raising=False)


def _no_skips_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))
