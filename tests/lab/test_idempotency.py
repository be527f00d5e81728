import asyncio
import functools
import os
import sqlite3
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

import flownb
from flownb import FlowError, Sequence, check_idempotent
from flownb.lab.crashes import AFTER, BEFORE
from flownb.views.labels import STYLES

ROWS = [{"number": 1}, {"number": 2}, {"number": 3}]


@pytest.fixture
def ledger(tmp_path):
    """A database, and the `observe` and `reset` for it."""
    path = tmp_path / "ledger.db"

    def sql(statement, *values):
        db = sqlite3.connect(path, isolation_level=None)
        try:
            db.execute("pragma synchronous = off")
            return db.execute(statement, values).fetchall()
        finally:
            db.close()

    sql("create table plain(number)")
    sql("create table keyed(number primary key)")
    return (
        sql,
        lambda: sql("select * from plain union all select * from keyed order by 1"),
        lambda: (sql("delete from plain"), sql("delete from keyed")),
    )


def posting(sql, statement, **options):
    flow = flownb.Flow("posting", **options)
    flow.task(lambda: [1, 2], name="numbers")
    flow.task(lambda number: sql(statement, number), name="post", each="numbers")
    flow.task(lambda post: len(post), name="count")
    return flow


def test_it_flags_an_appending_writer(ledger):
    sql, *bench = ledger
    test = check_idempotent(posting(sql, "insert into plain values (?)"), *bench)
    assert not test and test.unsafe == ["post"]
    tasks = ("numbers", "post[0]", "post[1]", "count")
    table = test.table
    assert list(zip(table.task, table.crash, strict=True)) == [
        (task, moment) for task in tasks for moment in (BEFORE, AFTER)
    ]
    assert list(table.repeated) == [each for task in tasks for each in ([], [task])]
    assert list(table.saw[~table.safe]) == [[(1,), (1,), (2,)], [(1,), (2,), (2,)]]
    assert 'Unsafe to repeat: "post"' in repr(test) and "2 of 8" in repr(test)


def test_it_passes_the_keyed_twin_on_a_scratch_store(ledger):
    sql, *bench = ledger
    flow = posting(sql, "insert or replace into keyed values (?)")
    test = check_idempotent(flow, *bench)
    assert test.safe and test.unsafe == [] and test.table.crash.isin([BEFORE, AFTER]).sum() == 8
    assert flow.store == "" and not Path(os.environ["FLOWNB_STORE"]).exists()


def test_a_rerun_that_fails_is_unsafe(ledger):
    sql, *bench = ledger
    test = check_idempotent(posting(sql, "insert into keyed values (?)"), *bench)
    assert test.unsafe == ["post"] and "UNIQUE constraint" in test._repr_html_()


def test_a_flow_with_no_store_repeats_everything(ledger):
    sql, *bench = ledger
    test = check_idempotent(posting(sql, "insert into plain values (?)", store=None), *bench)
    assert test.unsafe == ["post"]
    assert list(test.table.repeated)[-1] == ["numbers", "post[0]", "post[1]", "count"]


def test_in_a_tree_only_the_guilty_are_named():
    lines, keyed = [], {}
    steps = {
        "set": lambda: keyed.update(a=1),
        "<first>": lambda: lines.append(1),
        "set again": lambda: keyed.update(b=1),
        "second": lambda: lines.append(2),
    }
    tree = Sequence(*(flownb.step(fn, name=name) for name, fn in steps.items()))
    test = check_idempotent(tree, lambda: (lines, keyed), lambda: (lines.clear(), keyed.clear()))
    assert test.unsafe == ["<first>", "second"]
    assert "<first>" not in test._repr_html_()


@pytest.mark.parametrize("mode, unsafe", [("a", ["write"]), ("w", [])])
def test_files_and_frames(tmp_path, mode, unsafe):
    path, flow = tmp_path / "out.csv", flownb.Flow()

    @flow.task(retries=2)
    def write(day):
        with path.open(mode) as file:
            file.write(f"{day},\n")

    bench = lambda: pd.read_csv(path, header=None), lambda: path.unlink(missing_ok=True)
    assert check_idempotent(flow, *bench, params={"day": 1}).unsafe == unsafe


def test_a_target(tmp_path):
    path = tmp_path / "report.txt"

    class Report(flownb.Task):
        def output(self):
            return flownb.LocalFileTarget(path)

        def run(self):
            with self.output().open("w") as file:
                file.write("total")

    test = check_idempotent(Report(), path.read_text, lambda: path.unlink(missing_ok=True))
    assert test.safe and [len(trial.repeated) for trial in test.trials] == [0, 1, 1]
    assert not Path(os.environ["FLOWNB_STORE"]).exists()


def test_queue_handlers(ledger):
    sql, *bench = ledger

    def append(item):
        sql("insert into plain values (?)", item.data["number"])

    async def keyed(item):
        if item.key == 2:
            raise flownb.BusinessError("no such customer")
        sql("insert or replace into keyed values (?)", item.key)

    def looks_first(item):
        if item.attempt == 1 or not sql("select 1 from plain where number = ?", item.id):
            append(item)

    test = check_idempotent(append, *bench, items=ROWS)
    assert test.unsafe == ["append"] and list(test.table.safe) == [True, False] * 3
    assert check_idempotent(keyed, *bench, items=pd.DataFrame(ROWS), key="number").safe
    assert check_idempotent(looks_first, *bench, items=iter(ROWS)).safe


def test_a_handler_can_crash_before_each_of_its_own_records():
    booked, mailed = set(), []

    def handle(item):
        item.steps({"book": lambda i: booked.add(i.id), "mail": lambda i: mailed.append(i.id)})

    bench = lambda: (booked, sorted(mailed)), lambda: (booked.clear(), mailed.clear())
    assert check_idempotent(handle, *bench, items=ROWS).unsafe == ["handle, step mail"]


@pytest.mark.parametrize("kind", ["thread", "sync", "async", "stored", "handler", "async handler"])
@pytest.mark.parametrize("marks_first, saw", [(True, []), (False, ["ada", "ada"])])
def test_a_crash_between_two_writes_of_one_task_is_found(tmp_path, kind, marks_first, saw):
    sent, mark, tracer = [], tmp_path / "mark", sys.gettrace()
    writes = [mark.touch, functools.partial(sent.append, "ada")][:: 1 if marks_first else -1]

    def mail(item=None):
        if not mark.exists():
            for write in writes:
                write()

    async def later(item=None):
        await asyncio.sleep(0)
        mail()

    task, items = later if "async" in kind else mail, ROWS[:1] if "handler" in kind else None
    if kind == "stored":
        (workflow := flownb.Flow()).task(task)
    else:
        workflow = task if items else Sequence(flownb.step(task, on=kind))
    reset = lambda: (sent.clear(), mark.unlink(missing_ok=True))  # noqa: E731
    test = check_idempotent(workflow, lambda: sent, reset, items=items)
    (wrong,) = [trial for trial in test.trials if not trial.safe]
    assert test.unsafe == [task.__name__] and wrong.result.value == saw
    assert wrong.point.moment.endswith("of mail, the second time: write()")
    assert sys.gettrace() is tracer


def test_a_crash_in_mid_task_frees_locks_and_undoes_the_open_transaction(ledger, tmp_path):
    _, *bench = ledger
    lock, nested = threading.Lock(), threading.RLock()
    db = sqlite3.connect(tmp_path / "ledger.db", check_same_thread=False)
    db.execute("pragma synchronous = off")

    def post():
        assert lock.acquire(blocking=False)
        with nested, flownb.uses("ledger"):
            try:
                if db.execute("insert or ignore into keyed values (1)").rowcount:
                    db.execute("insert into plain values (1)")
            except sqlite3.IntegrityError:
                pass
            db.commit()
        lock.release()

    test = check_idempotent(Sequence(post), *bench)
    assert test.safe and "between its lines" in repr(test) and "None is within a line" in repr(test)
    assert any(moment.endswith("db.commit()") for moment in test.table.crash)
    db.close()


def test_lines_that_no_crash_can_cut_off_are_not_called_safe(tmp_path):
    path = tmp_path / "out"

    def stubborn():
        with suppress(BaseException):
            path.write_text("done")
        path.write_text("done")

    bench = path.read_text, lambda: path.unlink(missing_ok=True)
    for task, reason in [
        (stubborn, "catches the crash itself"),
        (flownb.step(lambda: path.write_text("done"), on="process"), "in the process lane"),
    ]:
        test = check_idempotent(Sequence(task), *bench)
        assert test.status == "not tested" and reason in repr(test)


def mailing(last):
    done, flow = set(), flownb.Flow()
    flow.task(lambda: range(250), name="numbers")
    flow.task(lambda number: done.add(number), name="harmless", each="numbers")
    flow.task(lambda harmless: last(done), name="last")
    return flow, lambda: done, done.clear


def test_a_sample_is_seeded_and_is_no_proof():
    tests = [check_idempotent(*mailing(len), most=8) for _ in range(2)]
    assert "Not tested: only 8 crash points (a sample of the 504" in repr(tests[0])
    assert tests[0].status == "not tested" and not tests[0].safe
    assert tests[0].table.equals(tests[1].table)


def test_a_sample_has_a_crash_after_each_task():
    test = check_idempotent(*mailing(lambda done: done.add(f"mail {len(done)}")), most=1)
    assert (test.status, test.unsafe, len(test.trials)) == ("found", ["last"], 6)


def test_what_was_not_tested_is_not_called_safe(tmp_path):
    path, lines = tmp_path / "there.txt", []
    path.write_text("old")

    class Existing(flownb.Task):
        def output(self):
            return flownb.LocalFileTarget(path)

        def run(self):
            lines.append("mail")

    class Later(flownb.Task):
        def requires(self):
            return Existing()

        def run(self):
            lines[:] = ["report"]

    def fails(item):
        raise ValueError("always")

    append, bench = Sequence(lambda: lines.append(1)), (lambda: lines, lines.clear)
    for test, reason in [
        (check_idempotent(Existing(), *bench), "had no need to run"),
        (check_idempotent(Later(), *bench), "had no need to run"),
        (check_idempotent(print, *bench, items=[]), "no task or item"),
        (check_idempotent(fails, *bench, items=ROWS), "nothing succeeded"),
        (check_idempotent(append, lambda: None, lines.clear), "returned None"),
        (check_idempotent(append, list, lines.clear), "sees the same before"),
    ]:
        assert test.status == "not tested" and not test.safe and reason in repr(test)
        assert STYLES["done"].colour not in test._repr_html_()


@pytest.mark.parametrize("kind", ["set", "flag", "attribute", "handler"])
def test_a_guard_that_is_only_in_memory_is_not_called_safe(kind):
    class Guard:
        done = False

    sent, seen, done, guard = [], set(), False, Guard()

    def by_set(item=None):
        if "ada" not in seen:
            sent.append("ada")
        seen.add("ada")

    def by_flag():
        nonlocal done
        sent.extend([] if done else ["ada"])
        done = True

    def by_attribute():
        sent.extend([] if guard.done else ["ada"])
        guard.done = True

    def reset():
        nonlocal done
        done = guard.done = False
        sent.clear()
        seen.clear()

    if kind == "handler":
        test = check_idempotent(by_set, lambda: sent, reset, items=ROWS[:1])
    else:
        task = {"set": by_set, "flag": by_flag, "attribute": by_attribute}[kind]
        test = check_idempotent(Sequence(task), lambda: sent, reset)
    name = {"flag": "done", "attribute": "guard.done"}.get(kind, "seen")
    assert test.status == "not tested" and f"rely on `{name}`, in memory" in repr(test)


def test_a_function_with_no_parameter_is_one_task():
    ledger = []
    assert check_idempotent(lambda: ledger.append("A"), lambda: ledger, ledger.clear).found


def test_what_cannot_be_tested_is_refused():
    lines = []
    with pytest.raises(FlowError, match="two runs with no crash differ"):
        check_idempotent(Sequence(lambda: lines.append(1)), lambda: lines, list)
    with pytest.raises(FlowError, match=r"needs a run that succeeds.*ZeroDivisionError"):
        check_idempotent(Sequence(lambda: 1 / 0), list, list)
    with pytest.raises(FlowError, match="items="):
        check_idempotent(lambda item: None, list, list)
    with pytest.raises(FlowError, match="`observe` is a function"):
        check_idempotent(Sequence(), lines, list)


@pytest.mark.parametrize("record", [lambda i: i.update(status="sent"), lambda i: i.complete()])
def test_a_handler_that_records_before_it_acts_loses_the_effect(record):
    sent = []

    def handle(item):
        if item.status != "sent":
            record(item)
            sent.append(item.id)

    test = check_idempotent(handle, lambda: sent, sent.clear, items=ROWS[:1])
    assert test.status == "found" and list(test.table.saw[~test.table.safe]) == [[]]


@pytest.mark.parametrize("kind", ["cache", "environ", "database", "array"])
def test_memory_in_a_library_is_lost_too(kind):
    sent, flags = [], pd.Series([False])
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.execute("create table seen(n primary key)")

    @functools.cache
    def cached():
        sent.append(1)

    def by_environ():
        sent.extend([] if "MAIL_WAS_SENT" in os.environ else [1])
        os.environ["MAIL_WAS_SENT"] = "yes"

    def by_database():
        sent.extend([1] * db.execute("insert or ignore into seen values (1)").rowcount)

    def by_array():
        sent.extend([] if flags[0] else [1])
        flags[0] = True

    def reset():
        sent.clear()
        db.execute("delete from seen")
        flags[0] = False

    send = {"cache": cached, "environ": by_environ, "database": by_database, "array": by_array}[
        kind
    ]
    test = check_idempotent(lambda item: send(), lambda: sent, reset, items=ROWS[:1])
    assert test.status == "not tested" and "in memory" in repr(test)
    db.close()


def test_only_what_observe_names_of_an_object_stands_for_the_world():
    class Mailer:
        def __init__(self):
            self.seen, self.sent = set(), []

        def send(self, item):
            self.sent += [] if item.id in self.seen else [item.id]
            self.seen.add(item.id)

        def send_safely(self, item):
            self.sent = sorted({*self.sent, item.id})

        def outbox(self):
            return self.sent

    mailer = Mailer()
    test = check_idempotent(mailer.send, mailer.outbox, mailer.__init__, items=ROWS)
    assert test.status == "not tested" and ".seen`, in memory" in repr(test)
    assert check_idempotent(mailer.send_safely, mailer.outbox, mailer.__init__, items=ROWS).safe
