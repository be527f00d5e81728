"""A real JupyterLab on loopback, driven through Chromium.

def test_it(open_notebook):
    notebook = open_notebook("x = 1", "x + 1")
    notebook.run_all()
    expect(notebook.output(1)).to_have_text("2")
"""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.jupyterlab import CHROMIUM, PATIENCE, Lab


@pytest.fixture(scope="session")
def chromium():
    if CHROMIUM is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("browser tests need `chromium` on PATH")
    return CHROMIUM


# Playwright keeps an event loop running on this thread, which other modules must not meet.
@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def lab(chromium, tmp_path_factory):
    server = Lab(tmp_path_factory.mktemp("lab"))
    try:
        server.wait_until_up()
        yield server
    finally:
        server.close()


@pytest.fixture
def open_notebook(lab, browser):
    """Opens a new notebook with these code cells, or a copy of the one at a `Path`."""
    opened = []

    def open_notebook(*cells, **page):
        opened.append(lab.open(browser, *cells, **page))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.shut_down()
        notebook.page.close()
    lab.reset_settings()
