import sys
from itertools import count
from types import ModuleType

from flownb.tracing.library_state import Snapshot, undo

SOURCE = """
class Unhashable(type):
    def __hash__(cls): raise RuntimeError
class Counter(metaclass=Unhashable):
    made = 0
shared = Counter()
shared.names = []
"""


def test_changes_are_undone_all_or_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "tally", tally := ModuleType("tally"))
    exec(SOURCE, vars(tally))
    snapshot = Snapshot("tally")
    tally.Counter.made = 1
    tally.shared.names.append("a")
    changes = snapshot.changes()

    tally.Counter.made = 2
    assert not undo(changes)
    assert (tally.Counter.made, tally.shared.names) == (2, ["a"])

    tally.Counter.made = 1
    assert undo(changes)
    assert (tally.Counter.made, tally.shared.names) == (0, [])


def test_a_librarys_counter_is_wound_back_over_several_cells(monkeypatch):
    monkeypatch.setitem(sys.modules, "ticketing", library := ModuleType("ticketing"))
    library.numbers, changes = count(1, 2), []
    for _ in range(2):
        before = Snapshot("ticketing")
        next(library.numbers)
        changes += before.differences()
    assert undo(changes)
    assert next(library.numbers) == 1
