import random
import re

import pytest

import flownb
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.progress import Progress
from flownb.views import graph, markup, text
from flownb.views.sampled_progress import SampledProgress


def work(number):
    if number % 500 == 3:
        print("number", number)
    return 1 / (number % 700 - 699)


def many_tasks(flow):
    for number in range(2_000):
        needs = [f"t{number - 900}"] if number >= 900 else []
        flow.task(lambda *_, n=number: work(n), name=f"t{number}", needs=needs)


def many_items(flow):
    flow.task(lambda: range(2_000), name="numbers")
    flow.task(work, each="numbers", allow_failures=5)
    flow.task(lambda work: len(work), name="count")


def facts(progress):
    counts = [row.count for row in progress.tasks() if row.count]
    failed = {name for name, row in progress.rows.items() if row.state == "failed"}
    heading = re.findall(r"</span> ([\d,]+ \w+)</span>", markup.heading(progress))
    return heading, counts, failed, sorted(re.findall(r"number \d+", markup.log(progress)))


@pytest.mark.parametrize("build", [many_tasks, many_items])
def test_a_sample_agrees_with_the_whole_log_at_any_moment(build):
    flow = flownb.Flow(store=None)
    build(flow)
    events = flow.start(workers=4).wait().events
    sampled, whole = SampledProgress(), Progress()
    for end in [*sorted(random.Random(0).sample(range(len(events)), 12)), len(events)]:
        assert facts(sampled.catch_up(events[:end])) == facts(whole.catch_up(events[:end]))
        running = {name for name, row in whole.rows.items() if row.state == "running"}
        assert all(
            f'data-task="{n}"' in markup.table(sampled, live=True) for n in running if "[" not in n
        )
    assert len(sampled.rows) < 200 and facts(sampled)[2]
    assert ("is not drawn" in graph.html(sampled)) == (build is many_tasks)


def test_a_small_run_is_seen_whole():
    events = flownb.run(flownb.Sequence(lambda: print("hello"), lambda: 2)).events
    assert isinstance(events[-1], ev.Closed)
    assert text.timings(SampledProgress().catch_up(events)) == text.timings(Progress(events))


def test_tasks_that_are_planned_again_are_counted_once():
    nodes = [Node(f"t{number}", number) for number in range(1_500)]
    ends = [ev.Ended(1, node.name, "reused") for node in nodes]
    events = [ev.Planned(0, "", nodes), *ends, ev.Planned(2, "", nodes[200:]), *ends[700:]]
    assert facts(SampledProgress().catch_up(events))[0] == ["500 pending", "1,000 reused"]
