"""A server that asks for a pause gets one, from all of a task's items."""

import asyncio
import time
from email.utils import formatdate
from urllib.request import urlopen

import aiohttp
import httpx
import pytest
import requests

import flownb
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.scheduler import MAX_PAUSE, Scheduler, Start
from flownb.lanes.throttling import retry_after


async def get(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session, session.get(url):
        pass


def wrapped(url):
    try:
        httpx.get(url).raise_for_status()
    except httpx.HTTPStatusError as error:
        raise RuntimeError("a client's own error") from error


CLIENTS = {
    "requests": lambda url: requests.get(url).raise_for_status(),
    "httpx": lambda url: httpx.get(url).raise_for_status(),
    "aiohttp": lambda url: asyncio.run(get(url)),
    "urllib": urlopen,
    "wrapped": wrapped,
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_error_is_read(client, server):
    def asked(status, after=None):
        server.on_request = lambda count: (status, {"retry-after": after} if after else {})
        with pytest.raises(Exception, match=f"{status}|own error") as raised:
            CLIENTS[client](server.url)
        return retry_after(raised.value)

    assert [asked(429, after="10"), asked(503, after="0.5")] == [10, 0.5]
    assert 3000 < asked(503, after=formatdate(time.time() + 3600, usegmt=True)) <= 3600
    assert [asked(429), asked(500, after="10"), asked(429, after="soon")] == [None] * 3


def ask(numbers, url):
    return httpx.get(url).raise_for_status() and numbers


@pytest.mark.parametrize("lane", ["thread", "process"])
def test_a_refusal_costs_no_attempt(lane, server):
    server.on_request = lambda count: count == 2 and (429, {"Retry-After": "1"})
    flow = flownb.Flow("polite")
    flow.task(ask, each="numbers", limit=2, on=lane)
    run = flow.run(params={"numbers": range(6), "url": server.url})
    assert (run["ask"], server.count) == ([*range(6)], 7)
    assert {*run.items("ask").attempts} == {1}
    assert "paused whenever the server asked" in run.progress.rows["ask"].reason


def simulate(nodes, answer):
    """Returns when each attempt started. `answer` gives the pause for which one is refused."""
    scheduler, starts, todo = Scheduler(workers=2), [], [ev.Planned(0, "", nodes)]
    while todo:
        todo.sort(key=lambda event: event.time)
        now = todo[0].time
        for command in scheduler.step(todo.pop(0)):
            if isinstance(command, Start):
                starts.append((now, name := command.node.name))
                end = ev.Ended(now + 1, name, "failed" if (pause := answer(now, name)) else "done")
                todo.append(ev.Throttled(now + 1, name, end, pause) if pause else end)
            elif hasattr(command, "at"):
                todo.append(ev.Tick(command.at, ""))
    return starts, {name: task.state for name, task in scheduler.tasks.items()}


def items(count):
    return [Node(f"t[{n}]", n, parent="t", optional=True) for n in range(count)]


def test_all_items_pause_and_other_tasks_go_on():
    nodes = [*items(400), Node("other", 500)]
    starts, states = simulate(nodes, lambda now, name: now < 5 and name != "other" and 10)
    assert starts[:5] == [(0, "t[0]"), (0, "t[1]"), (1, "other"), (11, "t[0]"), (11, "t[1]")]
    assert (len(starts), {*states.values()}) == (403, {"done"})


def test_an_item_that_is_always_refused_fails_at_the_limit():
    starts, states = simulate(items(4), lambda now, name: name == "t[0]" and 60)
    assert list(states.values()) == ["failed", "done", "done", "done"]
    assert MAX_PAUSE - 60 < starts[-1][0] < MAX_PAUSE + 200


def test_a_task_without_items_backs_off_that_long():
    starts, _ = simulate([Node("t", retries=1)], lambda now, name: now < 5 and 10)
    assert starts == [(0, "t"), (11, "t")]
