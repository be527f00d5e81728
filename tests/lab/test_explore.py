import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import permutations
from math import factorial, prod

import pytest

import flownb
from flownb import FlowError, Parallel, Sequence, explore, step
from flownb.lab import stepper
from flownb.views.labels import STYLES


def walker(name, awaits, log):
    async def walk():
        log.append(name)
        for number in range(awaits):
            await asyncio.sleep(number * 3600)
            log.append(name)

    return step(walk, name=name)


@pytest.mark.parametrize("awaits", [(0,), (0, 0), (2, 2), (1, 3), (1, 1, 1), (0, 1, 2)])
def test_it_finds_exactly_the_orders_that_arithmetic_gives(awaits):
    log = []
    tree = Parallel(*(walker(name, n, log) for name, n in zip("abc", awaits, strict=False)))
    found = explore(tree, lambda: tuple(log), log.clear)
    expected = factorial(sum(awaits) + len(awaits)) // prod(factorial(n + 1) for n in awaits)
    assert found.complete and len(found.orders) == expected
    assert {outcome.value for outcome in found.outcomes} == set(permutations(log))
    assert all(order.steps == order.result.value for order in found.orders)


def test_the_graph_limits_the_orders_and_other_lanes_are_one_step():
    log = []
    whole = step(lambda: log.append("t"), name="t")
    tree = Parallel(Sequence(walker("a", 1, log), walker("b", 0, log)), whole)
    found = explore(tree, lambda: "".join(log), log.clear)
    assert [order.result.value for order in found.orders] == ["aabt", "aatb", "atab", "taab"]


def deposits(guard):
    account, flow = {}, flownb.Flow()

    async def deposit():
        async with guard():
            balance = account["balance"]
            await asyncio.sleep(0.01)
            await asyncio.sleep(0)
            account["balance"] = balance + 1

    for name in "ab":
        flow.task(deposit, name=name)
    return flow, lambda: account["balance"], lambda: account.update(balance=0)


def test_it_finds_a_lost_update_and_replays_it():
    flow, observe, reset = deposits(nullcontext)
    found = explore(flow, observe, reset)
    assert [(o.value, len(o.orders)) for o in found.outcomes] == [(1, 18), (2, 2)]
    assert len(found.races) == 18 and repr(found).startswith("18 of 20 orders")
    assert "order 1</b>: a → a → b → a → b → b" in found._repr_html_()
    for number, order in enumerate(found.orders):
        assert found.run(number).state == "done" and observe() == order.result.value
    shown = found.replay(found.races[0])
    shown.slider.value = 2
    assert shown.lists() == {"ready": ["b"], "running": [], "idle": ["a"]}
    with pytest.raises(FlowError, match="numbered 0 to 19"):
        found.run(20)


@pytest.mark.parametrize("kind", ["Lock", "uses"])
def test_a_lock_cures_it_and_still_works_in_a_real_run(kind):
    lock = asyncio.Lock()
    flow, observe, reset = deposits(lambda: lock if kind == "Lock" else flownb.uses("account"))
    found = explore(flow, observe, reset)
    assert found.safe and len(found.orders) > 2 and not found.races
    assert [(o.value, o.result.problem) for o in found.outcomes] == [(2, "")]
    reset()
    flow.run(reuse=False)
    assert observe() == 2


@pytest.mark.parametrize("kind", ["Lock", "uses"])
def test_it_detects_deadlock_and_none_once_locks_are_taken_in_one_order(kind):
    locks = {name: asyncio.Lock() for name in "xy"}
    hold = locks.get if kind == "Lock" else flownb.uses

    def both(first, second):
        async def task():
            async with hold(first):
                await asyncio.sleep(0)
                async with hold(second):
                    pass

        return task

    found = explore(Parallel(both("x", "y"), both("y", "x")), list, list)
    assert 0 < len(found.deadlocks) < len(found.orders) and "end in deadlock" in repr(found)
    assert not any(lock.locked() for lock in locks.values())
    assert not explore(Parallel(both("x", "y"), both("x", "y")), list, list).deadlocks


def test_past_the_bound_it_takes_a_seeded_sample_and_says_so():
    log = []
    tree = Parallel(walker("a", 2, log), walker("b", 2, log))
    assert explore(tree, list, list, most=20).complete
    one, same, other = (explore(tree, list, list, most=19, seed=seed) for seed in (1, 1, 2))
    assert not one.complete and "sample" in repr(one) and len(one.orders) <= 19
    assert one.table.equals(same.table) and not one.table.equals(other.table)


def test_polling_has_endless_orders():
    flag = []

    async def poll():
        while not flag:
            await asyncio.sleep(1)

    found = explore(Parallel(poll, lambda: flag.append(1)), lambda: flag, flag.clear, most=30)
    assert not found.complete and [outcome.value for outcome in found.outcomes] == [[1]]


def test_sub_tasks_time_outs_retries_and_conditions():
    log = []

    async def say(word):
        log.append(word)

    async def main():
        await asyncio.gather(say("x"), say("y"))
        if flownb.attempt() == 1:
            await asyncio.wait_for(asyncio.Event().wait(), 3600)

    async def watcher():
        await flownb.bookmark("never")

    tree = Parallel(watcher, step(main, retries=1), until=lambda: True)
    found = explore(tree, lambda: "".join(log), log.clear)
    assert {str(o.result) for o in found.outcomes} == {"'xyxy'", "'xyyx'", "'yxxy'", "'yxyx'"}


def test_failures_are_outcomes():
    box = []

    async def put():
        box.append(1)

    async def take():
        box.pop()

    async def reset():
        box.clear()

    found = explore(Parallel(put, take), lambda: box, reset)
    assert "1 of 2 orders fail" in repr(found)
    assert list(found.table.saw) == [[], []]
    box.append("left over")
    assert found.run(1).state == "failed"
    assert list(found.table.problem) == ["", '"take" failed: IndexError: pop from empty list']


def test_what_cannot_be_ordered_is_refused_and_the_loop_survives(monkeypatch):
    monkeypatch.setattr(stepper, "STEP_TIMEOUT", 0.05)
    monkeypatch.setattr(stepper, "MAX_STEPS", 50)
    release, calls = threading.Event(), []

    async def spawns():
        await asyncio.create_subprocess_exec("true")

    async def endless():
        while True:
            await asyncio.sleep(0)

    async def fickle():
        calls.append(1)
        if len(calls) == 1:
            await asyncio.sleep(0)

    for tree, message in [
        (Parallel(spawns), "the network or a subprocess"),
        (Parallel(step(dict, on="process")), "the process lane"),
        (Parallel(endless), "more than 50 steps"),
        (Parallel(fickle, walker("b", 3, [])), "went differently"),
        (Parallel(lambda: release.wait()), "not async took more than"),
        (print, "Give a flow"),
    ]:
        with pytest.raises(FlowError, match=message):
            explore(tree, list, list)
    release.set()
    assert flownb.run(Sequence(lambda: asyncio.sleep(0.001, 7), walker("a", 1, [])))["step"] == 7


class Account:
    def __init__(self):
        self.balance, self.seen = 0, {}

    def explore(self, *branches, **options):
        return explore(Parallel(*branches), lambda: self.balance, self.__init__, **options)

    def deposit(self):
        self.balance += 1

    async def deposit_slowly(self, pauses=1):
        seen = self.balance
        for _ in range(pauses):
            await asyncio.sleep(0)
        self.balance = seen + 1


def is_green(found):
    return STYLES["done"].colour in found._repr_html_()


def test_a_call_on_a_thread_can_be_overtaken_at_its_start():
    account = Account()

    async def deposit():
        await asyncio.to_thread(setattr, account, "balance", account.balance + 1)

    found = account.explore(deposit, deposit)
    assert found.status == "found" and found.races and not is_green(found)


def test_what_threads_and_the_clock_may_do_is_not_tested():
    account = Account()

    def with_a_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(account.deposit), pool.submit(account.deposit)

    async def by_the_clock():
        account.balance = time.monotonic() > 0

    async def by_the_loops_clock():
        account.balance = asyncio.get_running_loop().time() > 0

    for found, reason in [
        (account.explore(by_the_clock), "reads the clock"),
        (account.explore(by_the_loops_clock), "reads the clock"),
        (account.explore(account.deposit, account.deposit), "runs on a thread beside other work"),
        (account.explore(with_a_pool), "starts threads of its own"),
        (explore(Parallel(account.deposit_slowly), lambda: None, list), "returned None"),
    ]:
        assert found.status == "not tested" and not (found.safe or is_green(found))
        assert reason in repr(found)
    alone = account.explore(Sequence(account.deposit, account.deposit))
    assert alone.safe and is_green(alone)


def test_a_time_out_can_fire_and_a_retry_can_overtake():
    account = Account()

    async def impatient():
        try:
            await asyncio.wait_for(account.deposit_slowly(), 3600)
        except TimeoutError:
            account.balance = -1

    async def fails_once():
        assert flownb.attempt() > 1
        account.deposit()

    assert {outcome.value for outcome in account.explore(impatient).outcomes} == {1, -1}
    assert "fail" in repr(account.explore(step(account.deposit_slowly, timeout=3600)))
    found = account.explore(step(fails_once, retries=1), account.deposit_slowly)
    assert {outcome.value for outcome in found.outcomes} == {1, 2}


@pytest.mark.parametrize("kind", ["wait_for", "timeout", "async", "thread"])
def test_an_effect_that_a_retry_doubles_after_a_time_out_is_no_race(kind):
    account = Account()

    async def charge():
        account.deposit()
        await asyncio.sleep(1)

    async def within_a_block():
        async with asyncio.timeout(5):
            await charge()

    async def insists():
        for _ in range(2):
            with suppress(TimeoutError):
                await (within_a_block() if kind == "timeout" else asyncio.wait_for(charge(), 5))
                break

    retried = {"async": charge, "thread": account.deposit}.get(kind)
    options = {"timeout": 5, "retries": 1} if retried else {}
    found = account.explore(step(retried or insists, name="pay", **options))
    assert found.status == "found" and not found.races and "race" not in repr(found)
    assert 'only after a time-out in "pay"' in repr(found) and "effect twice" in repr(found)
    assert 2 in {found.orders[number].result.value for number in found.time_outs}
    assert "needs a time-out" in found._repr_html_()


def test_a_time_out_that_gives_the_same_result_does_not_hide_a_race():
    account = Account()

    async def gives_up():
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await account.deposit_slowly()

    found = account.explore(gives_up, account.deposit_slowly)
    assert {found.orders[number].result.value for number in found.races} == {1}


@pytest.mark.parametrize("on", ["async", "thread", "sync"])
def test_tasks_get_a_declared_resource_in_every_order(on):
    log = []
    a, b, c = (step(partial(log.append, name), name=name, on=on, uses="pen") for name in "abc")
    found = explore(Parallel(a, Sequence(b, c)), lambda: "".join(log), log.clear)
    assert {outcome.value for outcome in found.outcomes} == {"abc", "bac", "bca"}
    found = explore(Parallel(a, b), lambda: "".join(log), log.clear)
    assert found.status == "found" and "The order matters" in repr(found) and not found.races


@pytest.mark.parametrize("slots, outcomes", [(1, {3}), (2, {1, 2, 3})])
def test_a_declared_resource_admits_only_as_many_as_it_has_slots(slots, outcomes):
    account = Account()
    found = account.explore(*[step(account.deposit_slowly, uses=f"account:{slots}")] * 3)
    assert {outcome.value for outcome in found.outcomes} == outcomes


def test_threads_that_take_turns_at_a_resource_are_not_beside_each_other():
    account = Account()
    found = account.explore(*[step(account.deposit, uses="account")] * 2)
    assert found.safe and len(found.orders) == 2


def test_a_sample_is_compared_with_the_serial_orders():
    account = Account()
    found = account.explore(*[step(lambda: account.deposit_slowly(20), on="async")] * 3, most=20)
    assert not found.complete and sum(order.serial for order in found.orders) == 6
    assert [o.value for o in found.outcomes if o.serial] == [3] and len(found.races) == 14


def test_a_lost_update_between_branches_or_sub_tasks_is_a_race():
    account = Account()

    def branch(who):
        async def read():
            account.seen[who] = account.balance

        async def write():
            account.balance = account.seen[who] + 1

        return Sequence(read, write)

    async def both():
        await asyncio.gather(account.deposit_slowly(), account.deposit_slowly())

    for found in (account.explore(branch("a"), branch("b")), account.explore(both)):
        assert (len(found.races), len(found.orders)) == (4, 6)


def test_an_experiment_takes_no_real_lock():
    flow, observe, reset = deposits(lambda: flownb.uses("account"))
    with flownb.uses("account"):
        assert explore(flow, observe, reset).safe
        assert flownb.check_idempotent(flow, observe, reset).status == "found"


def test_declared_resources_are_taken_all_or_none():
    account = Account()

    async def nests():
        async with flownb.uses("keyboard"):
            await asyncio.sleep(0.01)
            async with flownb.uses("excel"):
                await account.deposit_slowly()

    declares = step(account.deposit_slowly, uses="excel,keyboard")
    for branches in ((nests, declares), (declares, nests)):
        assert account.explore(*branches).safe
        for _ in range(5):
            assert flownb.run(Parallel(*branches)).state == "done"
