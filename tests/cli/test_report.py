"""What `--report` says of queues, of runs in plain cells, and of tasks that ran twice."""

import re
from pathlib import Path

from tests.cli.command import LOAD, flownb, notebook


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
    assert "no tasks" not in text


def test_a_task_that_ran_twice_has_two_runs_and_no_second_attempt():
    text = report(LOAD, "%%task\nx = 1", "%flow run", "time.sleep(0.1)", "%flow run --force")
    assert "ran 2 times" in text and "attempt 2" not in text
    assert text.count("Hatching is waiting") == 1  # the dashboards of `%flow run` are left out
