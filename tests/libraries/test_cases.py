"""Each case is checked against plain IPython too, so `want` may be left out."""

import tomllib
from pathlib import Path

import pytest

from tests.cells.test_cases import write
from tests.notebook import Notebook
from tests.proof.test_cases import kernel, pulled

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for case in tomllib.loads(path.read_text(encoding="utf-8")).get("case", ())
]


def plainly(case, was_edited):
    cells = case["cells"].replace(*case["edit"]) if was_edited and "edit" in case else case["cells"]
    return Notebook(cells, plain=True).run_all().show(case["show"])


@pytest.mark.parametrize("restart_first", [False, True], ids=["edit", "restart-then-edit"])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, restart_first, new_process):
    write(case.get("files", {}))
    want = case.get("want") or new_process(plainly, case, False)
    seen = new_process(kernel, case, False, not restart_first)
    if restart_first:
        seen += new_process(kernel, case, False, True)
    seen += new_process(kernel, case, True, False)
    is_changed = "edit" in case or "change" in case
    then = case.get("then") or (new_process(plainly, case, True) if is_changed else want)
    assert [shown for shown, _ in seen] == [want] * (1 + restart_first) + [then] * 2
    assert [ran & {*case.get("spared", ())} for _, ran in seen[1:]] == [set()] * (len(seen) - 1)
    assert {*case.get("again", ())} <= seen[-1][1]


@pytest.mark.parametrize("case", [c for c in CASES if c.get("pulled")], ids=lambda c: c["name"])
def test_case_pulled_by_a_plain_cell(case, new_process):
    write(case.get("files", {}))
    seen = new_process(pulled, case)
    assert seen == [new_process(plainly, case, was_edited) for was_edited in (False, True)]
