"""No guess about code, a type or a file decides the answer. A new kernel is a new process here."""

import tomllib
from pathlib import Path

import pytest

from tests.cells.test_cases import write
from tests.notebook import Notebook

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for case in tomllib.loads(path.read_text(encoding="utf-8"))["case"]
]


def kernel(case, was_edited, then_edits):
    """Returns what was shown, and which tasks ran, after each run."""
    cells = case["cells"].replace(*case["edit"]) if was_edited and "edit" in case else case["cells"]
    book = Notebook(cells).run_all()

    def run():
        if book.book.tasks:
            book.run()
        return book.show(case["show"]), book.ran()

    seen = [run()]
    if then_edits:
        if "edit" in case:
            book.edit(*case["edit"])
        write(case.get("change", {}))
        seen.append(run())
    book.close()
    return seen


@pytest.mark.parametrize("restart_first", [False, True], ids=["edit", "restart-then-edit"])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, restart_first, new_process):
    write(case.get("files", {}))
    want, then = case["want"], case.get("then", case["want"])
    seen = new_process(kernel, case, False, not restart_first)
    if restart_first:
        seen += new_process(kernel, case, False, True)
    seen += new_process(kernel, case, True, False)
    assert [shown for shown, _ in seen] == [want] * (1 + restart_first) + [then] * 2
    assert [ran & {*case.get("spared", ())} for _, ran in seen[1:]] == [set()] * (len(seen) - 1)


def pulled(case):
    """With no `%flow run`, so that only the tasks which the answer needs are run."""
    book = Notebook(case["cells"]).run_all()
    first = book.show(case["show"])
    if "edit" in case:
        book.edit(*case["edit"])
    if "change" in case:
        write(case["change"])
        book.run()
    return [first, book.show(case["show"])]


@pytest.mark.parametrize("case", [c for c in CASES if c.get("pulled")], ids=lambda c: c["name"])
def test_case_pulled_by_a_plain_cell(case, new_process):
    write(case.get("files", {}))
    assert new_process(pulled, case) == [case["want"], case["then"]]
