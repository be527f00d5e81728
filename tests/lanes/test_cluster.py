import os
import signal
import socket
import time

import numpy as np
import pytest

import flownb
from flownb.lanes import cluster
from tests.lanes.helpers import printed, reason, states, until


@pytest.fixture
def sent(client, monkeypatch):
    """The large values that went out to the cluster."""
    values, scatter = [], client.scatter
    monkeypatch.setattr(client, "scatter", lambda v, **k: values.append(v) or scatter(v, **k))
    with client.as_current():
        yield values
    until(lambda: client not in cluster._connections)


def test_with_no_client_the_error_shows_how_to_make_one(flow):
    flow.task(lambda: 1, name="far", on="dask")
    with pytest.raises(flownb.RunFailed, match=r"client = Client\(\)"):
        flow.run()


def test_a_scheduler_is_named_by_its_address(flow, client, monkeypatch):
    monkeypatch.setenv("FLOWNB_SCHEDULER", client.scheduler.address)
    flow.task(lambda: 1, name="far", on="dask")
    run = flow.run()
    assert run["far"] == 1 and run.progress.rows["far"].spans[0].where.startswith("worker ")

    flow.task(lambda: (print("here"), time.sleep(2)), name="slow", on="dask")
    run = flow.start("slow")
    printed(run, "slow")
    cluster.connect().close()
    assert run.wait().state == "failed" and "Dask cluster" in reason(run, "slow")


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(flownb.FlowError, match="cannot reach a Dask scheduler at tcp"):
            cluster.connect(f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize("limit", [None, 2])
def test_a_shared_input_is_sent_once_and_no_item_sees_anothers_change(flow, sent, limit):
    flow.task(lambda: np.zeros(100_000), name="table")

    @flow.task(on="dask", each="numbers", limit=limit)
    def sums(number, table):
        table += number
        return table.sum()

    assert flow.run(params={"numbers": range(20)})["sums"] == [n * 100_000 for n in range(20)]
    assert len(sent) == 1


def test_a_result_is_not_sent_back_out_unless_it_has_changed(flow, sent):
    flow.task(lambda: (np.ones(100_000), "more"), name="pair", on="dask")
    flow.task(lambda pair: pair[0].sum(), name="total", on="dask")
    flow.task(lambda pair, total: (len(sent), pair[0].fill(2))[0], name="change")
    flow.task(lambda pair, change: pair[0].sum(), name="after", on="dask")
    run = flow.run()
    assert (run["total"], run["change"], run["after"], len(sent)) == (100_000, 0, 200_000, 1)


def test_a_requested_stop_keeps_queued_items_from_starting(flow, sent):
    @flow.task(on="dask", each="numbers")
    def items(number):
        print("here")
        while not flownb.stop_requested():
            time.sleep(0.005)

    run = flow.start(params={"numbers": range(50)})
    printed(run, "items")
    run.request_stop()
    assert run.wait().state == "stopped" and run.items("items").attempts.sum() <= 4


def test_a_run_survives_killed_workers_and_repeats_no_finished_task(flow, client, sent, tmp_path):
    @flow.task(on="dask")
    def large():
        with open(tmp_path / "ran", "a") as file:
            file.write("x")
        return np.ones(100_000)

    @flow.task(on="dask")
    def total(large):
        print("here")
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return large.sum()

    run = flow.start()
    printed(run, "total")
    for pid in client.run(os.getpid).values():
        os.kill(pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert states(run.wait()) == {"large": "done", "total": "done"}
    assert run["total"] == 100_000 and (tmp_path / "ran").read_text() == "x"
    client.wait_for_workers(2)
