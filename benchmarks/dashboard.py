"""What the views cost, in a real kernel: `python -m benchmarks dashboard`.

Each flow runs with and without the live dashboard, in turns, and the best of each counts. "Run" is
the time to its last event. "Then" is what the cell takes after that, to leave the static view.
"""

import nbformat
from nbclient import NotebookClient

MEASURE = """
import statistics, time
import flownb
from flownb.flow.options import RunOptions
from flownb.views.display import watch
from flownb.views.status import StatusLine

ROUNDS = 5

def layers(tasks, width, work):
    flow = flownb.Flow(store=None)
    for i in range(tasks):
        flow.task(lambda *_: work(), name=f"t{i}", needs=[f"t{i - width}"] if i >= width else [])
    return flow

def compute(steps):
    total = 0
    for step in range(steps):
        total += step

def timed(flow, dashboard):
    run = flownb.Run(flow.work([], RunOptions()))
    run.driver.open()
    watch(run, dashboard=dashboard)
    return run.events[-1].time, run.driver.now() - run.events[-1].time

report = [f"{'':28}{'run, unseen':>12}{'run, seen':>12}{'cost':>8}{'then':>10}"]
for title, flow in {
    "4 tasks that wait 0.3 s": layers(4, 4, lambda: time.sleep(0.3)),
    "500 tasks that wait 0.1 s": layers(500, 25, lambda: time.sleep(0.1)),
    "10 tasks that compute": layers(10, 2, lambda: compute(8_000_000)),
    "500 tasks that compute": layers(500, 25, lambda: compute(200_000)),
    "a million printed lines": layers(1, 1, lambda: [print(i) for i in range(1_000_000)]),
}.items():
    rounds = [(timed(flow, False), timed(flow, True)) for _ in range(ROUNDS)]
    unseen, (seen, then) = min(r[0] for r in rounds)[0], min(r[1] for r in rounds)
    report.append(
        f"{title:28}{unseen:10.3f} s{seen:10.3f} s{seen / unseen - 1:8.1%}{then * 1000:7.0f} ms"
    )

costs = []
for i in range(500):
    before = time.perf_counter()
    StatusLine(f"t{i}", lane="thread", inputs=[("df", "load")], notes=[], on_run=print).show()
    costs.append(time.perf_counter() - before)
report.append(f"showing a status line: {statistics.median(costs) * 1000:.2f} ms (median of 500)")
"""


def main():
    cells = [nbformat.v4.new_code_cell(code) for code in (MEASURE, "print(*report, sep='\\n')")]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute()
    print(notebook.cells[-1].outputs[0].text, end="")
