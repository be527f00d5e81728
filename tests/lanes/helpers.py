import time

import pytest

ALL = ["sync", "thread", "async", "process", "dask"]


def lanes(*names):
    return pytest.mark.parametrize("lane", names or ALL, indirect=True)


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def printed(run, task, text="\n"):
    until(lambda: task in run.progress.rows and text in run.output(task))


def states(run):
    return {row.node.name: row.state for row in run.progress.tasks()}


def reason(run, task):
    return run.progress.rows[task].reason
