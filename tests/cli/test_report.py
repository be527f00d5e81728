"""What a run reports of items, of runs in plain cells, and of tasks that ran twice."""

import json
import re
from pathlib import Path

import pytest

from tests.cli.command import LOAD, data, flownb, notebook


def report(*cells):
    flownb("run", notebook(*cells), "--report", "report.html")
    return " ".join(re.sub(r"<[^>]*>", " ", Path("report.html").read_text()).split())


def test_it_shows_the_work_of_plain_cells_and_the_queue_as_that_left_it():
    text = report(
        "import flownb\nq = flownb.Queue('jobs')\nq.add([{'n': 1}, {'n': 2}, {'n': 3}])\nq",
        "import threading\nalerted = threading.Event()\n"
        "def handler(item):\n    print('worked', item.id, item.id == 1 or alerted.wait(30))\n"
        "q.work(handler, deadline='2020-01-01', on_alert=lambda forecast: alerted.set());",
        "flownb.run(flownb.Sequence(flownb.step(lambda: print('swept'), name='broom')))",
    )
    assert "pending 0" in text and "completed 3" in text and "pending 3" not in text
    for words in ("worked 3", "3/3 items", "will not be done by", "swept", "broom"):
        assert words in text
    assert "no tasks" not in text and "item failed" not in text


def test_a_task_that_ran_twice_has_two_runs_and_no_second_attempt():
    text = report(LOAD, "%%task\nx = 1", "%flow run", "time.sleep(0.1)", "%flow run --force")
    assert "ran 2 times" in text and "attempt 2" not in text
    assert text.count("Hatching is waiting") == 1  # the dashboards of `%flow run` are left out


QUEUE = """
import flownb
q = flownb.Queue("jobs")
q.add([{"n": n} for n in range(4)], tags=[["a"], ["a"], ["b"], ["b"]])
def pay(item):
    if item.id == 1:
        raise flownb.BusinessError("no such customer")
"""
TWICE = "[q.work(pay, tags=tag) for tag in 'ab']"  # the failure is in the first


def job(place):
    if place == "script":
        Path("job.py").write_text(f"{QUEUE}flow = flownb.Flow()\n@flow.task\ndef paid(): {TWICE}")
        return "job.py"
    return notebook(LOAD, QUEUE, TWICE if place == "plain cell" else f"%%task\npaid = {TWICE}")


@pytest.mark.parametrize("place", ["plain cell", "task cell", "script"])
def test_failed_queue_items_are_in_the_heading_the_summary_and_the_json(place):
    done = flownb("run", job(place), "--report", "report.html", "--json")
    header = re.search("(?s)<header>.*</header>", Path("report.html").read_text("utf-8"))[0]
    assert "done" in header and "1 item failed" in header
    assert re.search("✓ done, .*; 1 item failed\n", done.stderr)
    assert done.stderr.endswith('failed items: 1 in queue "jobs"\n')
    assert done.stderr.count("started paid") == (place != "plain cell")
    run = json.loads(done.stdout)
    assert run["failed_items"] == 1
    assert run["queues"] == [
        {"queue": "jobs", "completed": 3, "failed": 1, "left": 0, "paused": False}
    ]


def test_the_json_counts_the_items_of_each_task():
    each = "%%task inverse --each n in ns --allow-failures 1\n1 / n"
    far = "%%task far --on process\nworked = q.work(pay)"
    run = data("run", notebook(LOAD, QUEUE, "%%task ns\nns = [1, 2, 0]", each, far))
    assert {task["task"]: task["items"] for task in run["tasks"]} == {
        "ns": None,
        "inverse": {"total": 3, "done": 2, "reused": 0, "failed": 1},
        "far": {"total": 4, "done": 3, "reused": 0, "failed": 1},
    }
    assert run["failed_items"] == 2


def test_the_manuals_way_to_fail_a_job_whose_items_failed():
    manual = (Path(__file__).parents[2] / "docs" / "unattended.md").read_text("utf-8")
    [example] = re.findall(r"```python\n(worked = .*?)```", manual, re.DOTALL)
    assert "1 failed" in flownb("run", notebook(QUEUE, example), "--quiet", status=1).stdout
