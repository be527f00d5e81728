"""What the views cost: in JupyterLab, to a running flow, and on large runs, histories and queues.

JupyterLab's rows need Playwright, and `chromium` on PATH.
"""

import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from benchmarks.common import best_of, duration, heading, row
from tests.browser.jupyterlab import CHROMIUM, SETTINGS, Lab

FLOWS = """
import time
import flownb

def layers(tasks, width, work=int):
    flow = flownb.Flow(store=None)
    for i in range(tasks):
        flow.task(lambda *_: work(), name=f"t{i}", needs=[f"t{i - width}"] if i >= width else [])
    return flow

def items(count, work=int):
    flow = flownb.Flow(store=None)
    flow.task(lambda: range(count), name="numbers")
    flow.task(lambda number: work(), name="each", each="numbers")
    return flow

def compute(steps):
    total = 0
    for step in range(steps):
        total += step
"""
WATCHED = """
import gc
from flownb.flow.options import RunOptions
from flownb.views.display import watch

def timed(flow, dashboard):
    gc.collect()
    run = flownb.Run(flow.work([], RunOptions()))
    run.driver.open()
    watch(run, dashboard=dashboard)
    return run.events[-1].time, run.driver.now() - run.events[-1].time

def in_turns(flow):
    rounds = [(*timed(flow, False), *timed(flow, True)) for _ in range(3)]
    unseen, _, seen, then = map(min, zip(*rounds))
    print(unseen, seen, then)
"""
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def figure(work, seconds):
    print(f"{work:40}{duration(seconds):>10}", flush=True)


def run_all(lab, browser, cells):
    """Seconds until the page shows the end of Run All. Loading the extension is not counted."""
    notebook = lab.open(browser, *cells)
    notebook.run(0)
    before = time.perf_counter()
    notebook.run_all()
    notebook.page.evaluate(PAINTED)
    seconds = time.perf_counter() - before
    assert not notebook.page.locator("[data-mime-type$='error']").count()
    notebook.shut_down()
    notebook.page.close()
    return seconds


def in_jupyterlab(lab, browser):
    heading("Run All in JupyterLab, with a dashboard at the end")
    for count in (10, 500):
        cells = [f"x{i} = {f'x{i - 5}' if i >= 5 else 0} + 1\nprint(x{i})" for i in range(count)]
        tasks = ["%load_ext flownb", *(f"%%task\n{cell}" for cell in cells), "%flow run"]
        plain = run_all(lab, browser, ["", *cells])
        row(f"{count} cells", run_all(lab, browser, tasks), "plain cells", plain)

    print("\nFrom `flow.start()` to the dashboard's first paint")
    notebook = lab.open(
        browser, FLOWS + "import flownb.views.display", "", "run = flow.start()\nrun"
    )
    notebook.run(0)
    for title, flow in {
        "5 tasks": "layers(5, 1, wait)",
        "500 tasks": "layers(500, 25, wait)",
        "100,000 tasks": "layers(100_000, 25, wait)",
        "100,000 items": "items(100_000, wait)",
    }.items():
        notebook.edit(1, f"wait = lambda: time.sleep(5)\nflow = {flow}")
        notebook.run(1)
        before = time.perf_counter()
        notebook.run(2, wait=False)
        notebook.page.wait_for_function("document.querySelector('.flownb-live tr[data-task]')")
        notebook.page.evaluate(PAINTED)
        figure(title, time.perf_counter() - before)
        notebook.edit(1, "run.stop()\nrun.wait();")
        notebook.run(1)
        notebook.output(2).locator(".flownb-static").wait_for()


def cost_to_a_run():
    flows = {
        "500 tasks that wait 0.05 s": "layers(500, 25, lambda: time.sleep(0.05))",
        "10 tasks that compute": "layers(10, 2, lambda: compute(4_000_000))",
        "500 tasks that compute": "layers(500, 25, lambda: compute(100_000))",
        "50,000 empty tasks": "layers(50_000, 25)",
        "50,000 empty items": "items(50_000)",
    }
    codes = [FLOWS + WATCHED, *(f"in_turns({flow})" for flow in flows.values())]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, codes)))
    cells = NotebookClient(notebook).execute().cells[1:]
    times = [list(map(float, cell.outputs[-1].text.split())) for cell in cells]
    heading("A run with the live dashboard")
    for title, (unseen, seen, _) in zip(flows, times, strict=True):
        row(title, seen, "no dashboard", unseen, within=1.05)
    print("\nFrom the run's end to its saved dashboard")
    for title, (_, _, then) in zip(flows, times, strict=True):
        figure(title, then)


def looking_back():
    import flownb
    from flownb.flow.progress import Progress
    from flownb.views import markup
    from flownb.views.control_room import ControlRoom

    print("\nA flow of 5 tasks with 1,000 past runs")
    flow = flownb.Flow("past")
    for number in range(5):
        flow.task(lambda: 1, name=f"t{number}")
    for _ in range(1_000):
        flow.run()
    views = {
        "graph": lambda: markup.graph_view(Progress(flow.preview())),
        "timings": lambda: markup.timings(flow.history(-1).progress),
        "history": lambda: flow.history()._repr_html_(),
    }
    for title, seconds in zip(views, best_of(*views.values()), strict=True):
        figure(title, seconds)

    print("\nThe control room of a queue of a million items")
    with flownb.Queue("backlog", fsync=False) as queue:
        queue.add({"number": number} for number in range(1_000_000))
        queue.next().complete()
        figure("opening it", best_of(ControlRoom(queue).saved, rounds=2)[0])


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FLOWNB_STORE"] = os.path.join(folder, "store")
        # With JupyterLab's own way of drawing long notebooks, which the tests turn off.
        lab = Lab(Path(folder), {k: v for k, v in SETTINGS.items() if "windowingMode" not in v})
        try:
            lab.wait_until_up()
            with sync_playwright() as playwright:
                in_jupyterlab(lab, playwright.chromium.launch(executable_path=CHROMIUM))
        finally:
            lab.close()
        cost_to_a_run()
        looking_back()
