import asyncio
import os
import sys
import threading
import time

import pytest

import flownb
from flownb.engine import events as ev
from tests.lanes.helpers import lanes, printed, reason, states


@lanes()
def test_values_and_output_stay_with_their_task(flow, lane):
    def speak(word):
        print(word)
        print(word.upper(), file=sys.stderr, end="")
        return word * 2

    flow.task(lambda: speak("a"), name="a", on=lane)
    flow.task(lambda: speak("日本"), name="b", on=lane)
    flow.task(lambda a, b: a + b, name="both", on=lane)
    run = flow.run()
    assert (run["both"], run.output("a"), run.output("b")) == ("aa日本日本", "a\nA", "日本\n日本")
    assert list(run.timings.attempts) == [1, 1, 1]


@lanes()
@pytest.mark.parametrize("uses", [None, "thing"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_traceback_shows_only_the_users_lines(flow, lane, uses, is_async):
    def divide():
        return 1 / 0

    async def divide_later():
        return divide()

    flow.task(divide_later if is_async else divide, name="bad", on=lane, uses=uses)
    flow.task(lambda bad: 0, name="below")
    flow.task(lambda: 0, name="beside")
    run = flow.start().wait()
    assert states(run) == {"bad": "failed", "below": "blocked", "beside": "done"}
    trace = run.progress.rows["bad"].traceback
    assert "return 1 / 0" in trace
    assert trace.count('File "') == trace.count(__file__) == 1 + is_async


@lanes()
def test_retries_count_attempts(flow, lane):
    flow.task(lambda: 6 // (flownb.attempt() - 1), name="shaky", on=lane, retries=3)
    run = flow.run()
    assert (run["shaky"], run.timings.attempts[0]) == (6, 2)


@lanes()
def test_exit_and_unprintable_errors_fail_only_their_task(flow, lane):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    def odd():
        raise Unprintable

    flow.task(lambda: sys.exit(3), name="leaves", on=lane)
    flow.task(odd, on=lane)
    run = flow.start().wait()
    assert (reason(run, "leaves").split(";")[0], states(run)["odd"]) == ("SystemExit: 3", "failed")
    assert "" not in run.driver.errors


@lanes()
def test_a_requested_stop_is_seen_and_starts_nothing(flow, lane):
    @flow.task(on=lane)
    async def patient():
        print("here")
        while not flownb.stop_requested():
            await asyncio.sleep(0.005)

    flow.task(lambda patient: 0, name="next")
    run = flow.start()
    printed(run, "patient")
    run.request_stop()
    assert run.wait().state == "stopped"
    assert states(run) == {"patient": "stopped", "next": "stopped"}


@lanes("thread", "async", "process", "dask")
@pytest.mark.parametrize("timeout", [None, 0.2])
def test_a_timeout_or_an_immediate_stop_does_not_wait(flow, lane, timeout, tmp_path):
    @flow.task(on=lane, timeout=timeout)
    async def stuck():
        print("here")
        while not (tmp_path / "go").exists():
            await asyncio.sleep(0.01)

    run = flow.start()
    if timeout is None:
        printed(run, "stuck")
        run.stop()
    run.wait()
    (tmp_path / "go").touch()
    assert run.state == states(run)["stuck"] == ("failed" if timeout else "stopped")
    assert ("timed out after 0.2 s" if timeout else "stopped immediately") in reason(run, "stuck")


@lanes()
def test_secrets_never_enter_the_log(flow, lane, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "swordfish")

    @flow.task(on=lane, retries=1)
    def leak():
        from flownb.tracing.output import show

        print("with", "swordfish")
        show({"text/plain": "swordfish", "application/json": {"key": ["swordfish"]}})
        raise ValueError("swordfish")

    run = flow.start().wait()
    assert "swordfish" not in repr([e for e in run.events if type(e) is not ev.Planned])
    assert "with [SHOP_TOKEN]" in run.output("leak") and "[SHOP_TOKEN]" in reason(run, "leak")


@lanes("process", "dask")
def test_what_cannot_cross_is_named(flow, lane):
    flow.task(threading.Lock, name="lock", needs=[])
    flow.task(lambda lock: 0, name="there", on=lane)
    flow.task(lambda: threading.Lock(), name="back", on=lane)
    run = flow.start().wait()
    assert 'task "there" cannot send `lock` (lock) to another process' in reason(run, "there")
    assert 'task "back" cannot send its result back' in reason(run, "back")


@lanes("process", "dask")
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_copied_class_comes_back_as_itself(flow, lane, size):
    class Box:
        def __init__(self, content):
            self.content = content

    flow.task(lambda: Box("x" * size), name="made", on=lane)
    flow.task(lambda made: (type(made)(made.content + "y"), os.getpid()), name="again", on=lane)
    box, pid = flow.run()["again"]
    assert type(box) is Box and len(box.content) == size + 1 and pid != os.getpid()


@lanes("thread", "process", "dask")
def test_a_flood_of_lines_arrives_whole(flow, lane):
    @flow.task(on=lane)
    def flood():
        for number in range(30_000):
            print(number)
            if number == 500:
                time.sleep(0.15)  # so that some of it is sent while the task runs

    assert flow.run().output("flood").split() == [str(number) for number in range(30_000)]


def test_a_coroutine_that_would_block_the_holder_is_told_to_await(flow):
    failed = asyncio.Event()

    async def book():
        try:
            with flownb.uses("seat"):
                await failed.wait()
        finally:
            failed.set()

    flow.task(book, name="a")
    flow.task(book, name="b")
    with pytest.raises(flownb.RunFailed, match="write `async with uses"):
        flow.run().check()
