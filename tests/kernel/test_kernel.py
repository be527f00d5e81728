"""What only a real kernel can show."""

import re
import time

BLOCKED = """import os, time
open("started", "w").close()
while not os.path.exists("go"): time.sleep(0.01)"""


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def test_each_task_shows_its_own_output_and_figure(kernel):
    one = kernel()
    one.execute("import matplotlib.pyplot as plt, pandas as pd", "imports")
    cells = {
        "left": "print('from left'); plt.plot([1, 2]);",
        "right": "print('from right'); plt.bar([1], [2]); plt.figure(); plt.plot([3]);",
        "table": "import asyncio\nawait asyncio.sleep(0)\npd.DataFrame({'column': [1]})",
    }
    replies = {name: one.execute(f"%%task {name}\n{code}", name) for name, code in cells.items()}
    assert "not run yet" in one.under(replies["left"])
    pulled = one.execute("%who_ls", "plain")
    left, right, table = map(one.under, replies.values())
    assert ("from left" in left, "from right" in left, left.count("image/png")) == (True, False, 1)
    assert (right.count("image/png"), "<th>column</th>" in table) == (2, True)
    assert [kind for kind, _ in pulled.outputs if kind in ("stream", "display_data")] == []


def test_a_deleted_cell_is_dropped_but_not_one_that_was_cut_and_pasted(kernel):
    one = kernel()
    one.execute("%%task a\na = 1", "a")
    one.execute("%%task b\nb = 2", "b")
    one.execute("a, b", "plain")
    one.execute("%%task b\nb = 3", "b", deleted=["a", "b"])
    assert one.execute("'a' in dir(), b", "plain").value == "(False, 3)"


def test_an_error_is_one_message_without_our_frames(kernel):
    one = kernel()
    assert one.execute("%%task a --on proces\na = 1", "a").error == (
        'FlowError: there is no lane "proces". Did you mean `process`?'
    )
    syntax = re.sub(r"\x1b\[[\d;]*m", "", one.execute("%%task a\nx = 1\nx +", "a").error)
    one.execute("%%task a\nx = 1\n1 / 0", "a")
    failure = one.execute("%flow run", "run").error
    assert re.search(r"(:|line )3\b", syntax)
    assert ("line 3" in failure, "1 / 0" in failure) == (True, True)
    assert "flownb/" not in syntax + failure


def test_an_interrupt_is_an_immediate_stop(kernel, tmp_path):
    one = kernel()
    one.execute(f"%%task slow\n{BLOCKED}\nslow = 1", "slow")
    request = one.send("%flow run", "run")
    wait_for(tmp_path / "started")
    one.manager.interrupt_kernel()
    assert "RunStopped" in one.collect(request).error
    (tmp_path / "go").touch()
    assert one.execute("slow", "plain").value == "1"


def test_a_background_task_prints_into_no_other_cell(kernel, tmp_path):
    one = kernel()
    # If it were seen to look for `go`, it would be stale at its end, and run again in silence.
    chatty = """import os, time
from flownb.engine.context import unobserved
open("started", "w").close()
while True:
    with unobserved():
        if os.path.exists("go"): break
    print("tick"); time.sleep(0.01)"""
    one.execute("import time as clock", "imports")
    declared = one.execute(f"%%task slow\n{chatty}\nslow = 1", "slow")
    one.execute("%flow run --background", "run")
    wait_for(tmp_path / "started")
    assert one.execute("clock.sleep(0.2); print('mine')", "plain").text() == "mine\n"
    (tmp_path / "go").touch()
    assert one.execute("slow", "reader").value == "1"
    one.execute("pass", "later")
    assert "tick" in one.under(declared)


def test_two_kernels_share_a_store_but_not_a_run(kernel, tmp_path):
    first, second, other = kernel(), kernel(), kernel(name="other.ipynb")
    for one in (first, second):
        one.execute(f"%%task slow\n{BLOCKED}\nslow = 1", "slow")
    for one in (first, other):
        one.execute("%%task many --each n in range(300)\nn * 2", "many")
    request = first.send("%flow run", "run")
    wait_for(tmp_path / "started")
    assert other.execute("sum(many)", "plain").value == "89700"
    assert "already being run" in second.execute("%flow run", "run").error
    (tmp_path / "go").touch()
    assert first.collect(request).status == "ok"
    assert second.execute("slow", "plain").value == "1"


def test_a_killed_kernel_resumes_from_the_top(kernel, tmp_path):
    cells = [
        "%%task fetch\nimport uuid\nfetch = str(uuid.uuid4())\nprint(fetch, "
        "file=open('log', 'a'), flush=True)",
        f"%%task slow\n{BLOCKED}\nslow = fetch",
    ]
    for last in (False, True):
        one = kernel()
        for number, cell in enumerate(cells):
            one.execute(cell, f"c{number}")
        request = one.send("%flow run", "run")
        if not last:
            wait_for(tmp_path / "started")
            one.manager.shutdown_kernel(now=True)
            (tmp_path / "go").touch()
    assert one.collect(request).status == "ok"
    assert one.execute("print(slow)", "plain").text() == (tmp_path / "log").read_text()


def test_a_task_clears_its_output_and_updates_its_displays(kernel):
    one = kernel()
    one.execute("import flownb\nfrom IPython.display import clear_output", "imports")
    body = """
for epoch in range(3000):
    clear_output(wait=True)
    print("epoch", epoch)
bar = display("0%", display_id=True)
print("below")
for share in range(3001):
    bar.update(f"{share // 30}%")
clear_output(wait=True)"""
    declared = one.execute(f"%%task train{body}\ntrain = 1", "train")
    one.execute("run = %flow run", "run")
    shown = one.execute("print(run.output('train'))", "show").text()
    assert shown == "epoch 2999\n'100%'\nbelow\n\n"
    assert re.findall(r"epoch \d+|\d+%(?=&#39;)", one.under(declared)) == ["epoch 2999", "100%"]

    functions = """
def train():
    clear_output()
    display("0%", display_id="bar").update("100%")
flownb.run(flownb.Sequence(train));"""
    kinds = [kind for kind, _ in one.execute(functions, "functions").outputs]
    assert kinds[-3:] == ["clear_output", "display_data", "update_display_data"]
