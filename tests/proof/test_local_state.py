"""What a local module holds between calls: tables, caches, settings and registrations."""

import os
from pathlib import Path

import pytest

HELPER = """\
import functools, types
TABLE, PLUGINS, _loaded, _level = {"a": 0}, [], None, 0
def get(): return TABLE
def entry(): return TABLE["a"]
@functools.lru_cache
def settings(): return types.SimpleNamespace(rate=0)
def rate(): return settings().rate
def lazy():
    global _loaded
    if _loaded is None:
        _loaded = int(open("rate.txt").read())
    return _loaded
def set_level(level):
    global _level
    _level = level
def level(): return _level
def plugins(): return [plugin.__name__ for plugin in PLUGINS]
@functools.singledispatch
def describe(x): return "anything"
"""


@pytest.fixture(autouse=True)
def helper(notebook):
    Path("hp.py").write_text(HELPER)


@pytest.mark.parametrize("line", ["%%task s\n", ""])
def test_a_change_to_what_a_cached_function_gave_counts(notebook, line):
    for rate in (1, 2):
        cells = [
            "import hp",
            f"{line}s = hp.settings()\ns.rate = {rate}",
            "%%task r\nr = hp.rate()",
        ]
        assert notebook(cells).run()["r"] == rate


@pytest.mark.parametrize(
    "change",
    [
        "hp.TABLE.update(a=1)",
        "table.update(a=1)",
        "from hp import TABLE\nTABLE.update(a=1)",
        "given = hp.get()\ngiven['a'] = 1",
    ],
)
def test_a_task_that_changes_a_table_is_pulled_for_its_reader(notebook, change):
    imports = "import hp\nfrom hp import TABLE as table"
    book = notebook([imports, f"%%task a\n{change}", "%%task r\nr = hp.entry()"])
    assert book.show("r") == "1"


@pytest.mark.parametrize("lane", ["thread", "sync"])
def test_every_item_follows_a_file_that_is_loaded_once(notebook, lane):
    for rate in (1, 22):
        Path("rate.txt").write_text(str(rate))
        cell = f"%%task r --on {lane} --limit 1 --each n in range(3)\nhp.lazy()"
        assert notebook(["import hp", cell]).run()["r"] == [rate] * 3


@pytest.mark.parametrize("setting", ["hp.set_level(n)", "hp._level = n"])
def test_items_that_set_a_global_take_turns(notebook, setting):
    book = notebook(["import hp", f"%%task r --each n in range(3)\n{setting}\nhp.level()"])
    run = book.run()
    assert run["r"] == [0, 1, 2]
    assert [slots for _, slots in run.progress.rows["r[0]"].node.uses] == [1]


def test_a_process_gets_what_an_import_has_registered(notebook):
    Path("plugin.py").write_text("import hp\ndef first(): pass\nhp.PLUGINS.append(first)")
    os.utime("plugin.py", (0, 0))
    book = notebook(["import hp, plugin", "%%task r --on process\nr = hp.plugins()"])
    assert book.run()["r"] == ["first"]


def test_a_registration_is_made_again_in_a_new_kernel(notebook):
    registering = "%%task add\n@hp.describe.register(int)\ndef whole(x): return 'whole'"
    for _ in range(2):
        book = notebook(["import hp", registering, "%%task r\nr = hp.describe(1)"])
        assert book.show("r") == "'whole'"
