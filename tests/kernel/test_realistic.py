"""Notebooks written with no thought for flownb, with `%%task` put on every cell."""

import ast
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "cells" / "realistic"
REPORT = """
rows = {row.node.name: row for row in run.progress.tasks()}
print({name: (row.state, row.reason, [
    ("text", p.text) if hasattr(p, "text")
    else ("shown", p.data["text/plain"], p.data.get("image/png"))
    for p in row.output]) for name, row in rows.items()})
"""


def merged(parts):
    """Printed text arrives in arbitrary pieces."""
    whole = []
    for part in parts:
        if whole and part[0] == whole[-1][0] == "text":
            whole[-1] = ("text", whole[-1][1] + part[1])
        else:
            whole.append(part)
    return whole


def plain_output(reply):
    assert reply.status == "ok", reply.error
    return merged(
        ("text", c["text"])
        if kind == "stream"
        else ("shown", c["data"]["text/plain"], c["data"].get("image/png"))
        for kind, c in reply.outputs
        if kind in ("stream", "execute_result", "display_data")
    )


def run_as_tasks(kernel, cells):
    for number, cell in enumerate(cells):
        assert kernel.execute(f"%%task c{number}\n{cell}", f"id{number}").status == "ok"
    reply = kernel.execute("run = %flow run")
    assert reply.status == "ok", reply.error
    return list(ast.literal_eval(kernel.execute(REPORT).text()).values())


@pytest.mark.parametrize("name", ["cleaning", "models", "report"])
def test_same_output_and_reused_after_a_restart(name, kernel):
    cells = [c.strip() for c in (FOLDER / f"{name}.py").read_text().split("# %%\n")[1:]]
    assert len(cells) >= 30
    plain = kernel(plain=True)
    wanted = [plain_output(plain.execute(cell)) for cell in cells]
    plain.close()

    for _ in ("first run", "after a restart"):
        rows = run_as_tasks(kernel(), cells)
        for cell, (_, _, output), want in zip(cells, rows, wanted, strict=True):
            assert merged(output) == want, cell
    leave_a_value = [
        (state, reason) for state, reason, _ in rows if "leaves no value" not in reason
    ]
    again = [reason for state, reason in leave_a_value if state != "reused"]
    print(f"{name}: {len(leave_a_value) - len(again)} of {len(leave_a_value)} reused", again)
    assert len(again) <= 0.1 * len(leave_a_value), again


def test_a_figure_that_a_library_draws_unannounced_stays_with_its_task(kernel):
    cells = [
        "import threading, matplotlib.pyplot as plt\n"
        "drawn, bystander_ended = threading.Event(), threading.Event()\n"
        "__builtins__.sketch = lambda heights: plt.bar([1], heights)",
        "sketch([1]); drawn.set(); bystander_ended.wait(20); None",
        "drawn.wait(20); None",
        "drawn.wait(20); sketch([2]); None",
        "#--after\nbystander_ended.set()",
    ]
    one = kernel()
    one.execute(cells[0])
    for number, cell in enumerate(cells[1:]):
        after = " --after c1" * cell.startswith("#")
        one.execute(f"%%task c{number}{after}\n{cell}", f"id{number}")
    assert one.execute("run = %flow run").status == "ok"
    rows = ast.literal_eval(one.execute(REPORT).text())
    assert [len(output) for _, _, output in rows.values()] == [1, 0, 1, 0]
