from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.flow.progress import Progress


def run_at(start):
    planned = ev.Planned(start, "", [Node("a")])
    return [planned, ev.Started(start, "a", 1, "here", ""), ev.Ended(start + 1, "a", "done")]


def test_the_time_between_two_runs_of_a_task_is_not_its_own():
    progress = Progress([*run_at(0), *run_at(10)])
    row = progress.rows["a"]
    assert (row.runs, progress.wall(row)) == (2, 2)


def test_two_causes_to_wait_for_one_cell_name_it_once():
    advised = Code.LIFT_BY_COPY(Code.AFTER("load", Code.MAY_MUTATE("df")), "df")
    waits = [advised, Code.AFTER("load", Code.WROTE_FILE("a.csv")), advised]
    progress = Progress([run_at(0)[0], *(ev.Noted(0, "a", wait) for wait in waits)])
    assert progress.rows["a"].reason == "after `load`: it may change `df`, and it writes a.csv"
