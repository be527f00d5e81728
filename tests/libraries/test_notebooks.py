"""Notebooks as people write them, in a real kernel, with `%%task` put on every cell.

Each cell ends with the edit to try on it. Set FLOWNB_EDITS to 99 to try them all in turn.
"""

import ast
import os
import random
import re
from pathlib import Path

import pytest

from tests.kernel.test_realistic import merged

EDITS = int(os.environ.get("FLOWNB_EDITS", "2"))
REPORT = """
print({row.node.name: (row.state, run.progress.wall(row), row.reason, [
    ("text", p.text) if hasattr(p, "text") else ("shown", p.data["text/plain"])
    for p in row.output if getattr(p, "stream", "") != "stderr"]) for row in run.progress.tasks()})
"""


def without_bars(parts):
    """They show the time, and come only when a model is loaded."""
    return merged(part for part in parts if not re.search(r"it/s\]|\?B/s\]", part[1]))


def plainly(kernel, cells):
    kernel.execute("%reset -f")
    for cell in cells:
        reply = kernel.execute(cell)
        assert reply.status == "ok", reply.error
        yield without_bars(
            ("text", c["text"]) if kind == "stream" else ("shown", c["data"]["text/plain"])
            for kind, c in reply.outputs
            if kind in ("execute_result", "display_data") or c.get("name") == "stdout"
        )


def declare(kernel, cells, numbers):
    for number in numbers:
        options = " --keep forever" * cells[number].startswith("# --keep forever")
        reply = kernel.execute(f"%%task c{number}{options}\n{cells[number]}", f"id{number}")
        assert reply.status == "ok", reply.error


@pytest.mark.timeout(300 + 30 * EDITS)
@pytest.mark.parametrize("name", ["analytics", "training", "embeddings", "labelling"])
def test_a_notebook(name, kernel, llm, tmp_path):
    text = (Path(__file__).parent / "notebooks" / f"{name}.txt").read_text()
    pairs = [cell.strip().rsplit("\n# edit: ", 1) for cell in text.split("# %%\n")[1:]]
    cells, edits = [cell for cell, _ in pairs], [edit.split(" => ") for _, edit in pairs]
    assert 20 <= len(cells) <= 40
    (tmp_path / "plain").mkdir()
    plain = kernel(plain=True)
    plain.execute("%cd plain")

    def check(flow, wanted):
        reply = flow.execute("run = %flow run", "run")
        assert reply.status == "ok", reply.error
        rows = ast.literal_eval(flow.execute(REPORT, "report").text())
        rows = [rows[f"c{number}"] for number in range(len(cells))]
        for cell, row, want in zip(cells, rows, wanted, strict=True):
            assert without_bars(row[3]) == want, (cell, row[2])
        return rows

    def new_kernel():
        declare(flow := kernel(), cells, range(len(cells)))
        return flow

    wanted = list(plainly(plain, cells))
    first = check(flow := new_kernel(), wanted)
    flow.close()
    calls, second = len(llm.calls), check(flow := new_kernel(), wanted)
    # The imports are left out, as every kernel has to do those.
    spared = sum(
        was[1] for was, now in zip(first[1:], second[1:], strict=True) if now[0] == "reused"
    )
    again = {
        n: (round(first[n][1], 3), row[2]) for n, row in enumerate(second) if row[0] != "reused"
    }
    share = spared / sum(row[1] for row in first[1:])
    print(f"{name}: {share:.1%} of {spared / share:.1f} s spared", again)
    assert share >= (0.95 if EDITS > 2 else 0.8), again  # a busy machine blurs the short times
    assert len(llm.calls) == calls

    for number in sorted(random.Random(name).sample(range(len(cells)), min(EDITS, len(cells)))):
        assert edits[number][0] in cells[number]
        cells[number] = cells[number].replace(*edits[number])
        declare(flow, cells, [number])
        check(flow, wanted := list(plainly(plain, cells)))
    flow.close()
    check(new_kernel(), wanted)
