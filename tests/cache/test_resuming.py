"""A job that nobody watches, on a moved clock."""

import os
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

import flownb


@pytest.fixture
def at(tmp_path, monkeypatch):
    """Sets the clock to a time of one day, from which it goes on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    real, shift = time.time, [0.0]
    monkeypatch.setattr(time, "time", lambda: real() + shift[0])

    def move(hour, minute):
        shift[0] = datetime(2030, 5, 1).timestamp() + 3600 * hour + 60 * minute - real()

    return move


def fetch():
    return datetime.now()


def publish(fetch):
    subprocess.run("test -e up", shell=True, check=True)
    return fetch


def mail(names):
    assert names != "c" or Path("up").exists()
    subprocess.run(f"printf {names} >> sent", shell=True, check=True)
    return names


def run(*tasks, each=None, **options):
    flow = flownb.Flow("job")
    for task in tasks:
        flow.task(task)
    if each is not None:
        flow.task(mail, each="names", limit=1, **each)
    options.setdefault("params", {"names": list("abc")} if each is not None else {})
    return flow.start(**options).wait()


@pytest.mark.parametrize(
    ("later", "watched", "state"),
    [(9, False, "reused"), (60, False, "done"), (60, True, "reused")],
)
def test_only_a_prompt_retry_or_a_person_gets_the_failed_runs_data(
    later, watched, state, at, monkeypatch
):
    at(9, 0)
    assert run(fetch, publish).state == "failed"
    Path("up").touch()
    at(9, later)
    monkeypatch.setattr(os, "isatty", lambda descriptor: watched)
    assert run(fetch, publish).progress.rows["fetch"].state == state


def test_retries_that_keep_failing_do_not_keep_the_data(at):
    states = []
    for minute in (0, 6, 12):
        at(9, minute)
        states.append(run(fetch, publish).progress.rows["fetch"].state)
    assert states == ["done", "reused", "done"]


def test_a_prompt_retry_resumes_across_midnight(at):
    at(23, 58)
    run(each={})
    Path("up").touch()
    at(24, 2)
    assert (run(each={}).state, Path("sent").read_text()) == ("done", "abc")


@pytest.mark.parametrize(("resume", "sent"), [(True, "abc"), (False, "ababc")])
def test_a_late_run_asks_before_it_repeats_what_was_sent(resume, sent, at):
    at(9, 0)
    run(each={})
    Path("up").touch()
    for hour in (10, 11):
        at(hour, 0)
        with pytest.raises(flownb.RunStopped, match=r"repeat 2 items.*--resume.*--fresh"):
            run(each={}).check()
    assert (run(each={}, resume=resume).state, Path("sent").read_text()) == ("done", sent)


def test_a_run_that_tolerated_a_failure_is_finished(at):
    for minute in (0, 1):
        at(9, minute)
        assert run(fetch, each={"allow_failures": 1}).progress.rows["fetch"].state == "done"
    assert Path("sent").read_text() == "abab"


def test_what_every_retry_does_anew_does_not_keep_the_data(at):
    def state(minute):
        at(9, minute)
        flow = flownb.Flow("job")
        flow.task(fetch)
        flow.task(lambda fetch: 1, name="ping", keep="never")
        flow.task(lambda: subprocess.run("false", check=True), name="send", after="ping")
        return flow.start().wait().progress.rows["fetch"].state

    assert list(map(state, (0, 6, 12))) == ["done", "reused", "done"]


@pytest.mark.parametrize(("check", "state"), [(lambda f: 1 / 0, "done"), (lambda f: 1, "reused")])
def test_data_is_fetched_again_unless_the_task_that_failed_on_it_was_mended(check, state, at):
    def rows(check):
        flow = flownb.Flow("job")
        flow.task(fetch)
        flow.task(lambda: mail("a"), name="mailed")
        flow.task(check, name="check", needs=["fetch"], after="mailed")
        return flow.start().wait().progress.rows

    at(9, 0)
    rows(lambda f: 1 / 0)
    assert (rows(check)["fetch"].state, Path("sent").read_text()) == (state, "a")


def test_resume_says_when_the_unfinished_run_had_other_parameters(at):
    assert run(publish, params={"fetch": 1}).state == "failed"
    assert "other parameters" in run(fetch, resume=True).progress.notes[0]
