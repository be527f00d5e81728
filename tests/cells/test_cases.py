"""The promises as examples: each holds on a first run, after its edit, and in a new kernel."""

import tomllib
from pathlib import Path

import pytest

CASES = [
    case
    for path in sorted((Path(__file__).parent / "cases").glob("*.toml"))
    for case in tomllib.loads(path.read_text(encoding="utf-8"))["case"]
]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("restart_first", [False, True], ids=["edit", "restart-then-edit"])
@pytest.mark.parametrize("workers", ["", "--sequential"], ids=["concurrent", "sequential"])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, workers, restart_first, notebook):
    write(case.get("files", {}))
    book = notebook(case["cells"])
    rows = book.run(workers).progress.rows
    assert book.show(case["show"]) == case["want"]
    if "overlap" in case and not workers:
        overlapping = [rows[name] for name in case["overlap"]]
        assert max(row.start for row in overlapping) < min(row.end for row in overlapping)

    spared = set(case.get("spared", ()))
    if restart_first:
        book.restart().run_all().run(workers)
        assert book.show(case["show"]) == case["want"]
        assert not spared & book.ran()
    book.ran()

    if "edit" in case:
        book.edit(*case["edit"])
    write(case.get("change", {}))
    for _ in range(2):
        book.run(workers)
        assert book.show(case["show"]) == case.get("then", case["want"])
        assert not spared & book.ran()
        book.restart().run_all()
