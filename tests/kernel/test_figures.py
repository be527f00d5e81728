"""Under Run All, figures that another process draws are those of plain Jupyter."""

import os
import signal
import time
from pathlib import Path
from uuid import uuid4

from tests.kernel.test_every_cell import restart, run_all

DRAWER = (
    "[*__import__('sys').modules['flownb.ipython.extension']._loaded.values()][0][1]"
    "._every_cell._runner._figures"
)
TOP = ["import matplotlib.pyplot as plt", "plt.plot([1]);", "n = 1"]
CELLS = [
    "fig, ax = plt.subplots(layout='constrained')\nax.bar(['a', 'b'], [10_000, 2]);",
    "plt.style.use('dark_background')\nplt.plot([1, 3], 'C1')\nplt.show()",
    "ax.get_position().x0",
]
KEPT_HERE = {
    "lambda": "plt.gca().xaxis.set_major_formatter(lambda x, _: f'{x}{n}')",
    "looked at": "one = plt.figure(layout='tight').gca()\nplt.show()\nprint(one.get_position())",
    "callback": "def title(event): plt.title('!')\nplt.gca().figure.canvas.mpl_connect("
    "'draw_event', title);",
    "patched": "import matplotlib.ticker as t\nt.ScalarFormatter.__call__ = lambda *_: '?'",
    "after the patch": "plt.plot([2]);",
}


def shown(one, replies):
    """Return what stands below each cell, and how many pictures came after their cell."""
    found, late = [], 0
    for reply in replies:
        assert reply.status == "ok", reply.error
        found.append([reply.text()])
        for kind, content in reply.outputs:
            is_mark = content.get("metadata", {}).get("flownb") == "mark"
            if kind in ("display_data", "execute_result") and not is_mark:
                name = content.get("transient", {}).get("display_id")
                found[-1].append(one.displays[name] if name else content["data"])
                late += bool(name)
    return found, late


def ask(one, expression):
    content = {"code": "", "silent": True, "user_expressions": {"": expression}}
    one.client.shell_channel.send(one.client.session.msg("execute_request", content))
    answer = one.client.get_shell_msg(timeout=60)["content"]["user_expressions"][""]
    return answer["data"]["text/plain"]


def wait_for_drawer(one):
    ask(one, f"{DRAWER}._warming.result()")


def sent(one, cells, first):
    """Hold the kernel until it has all the requests, so that the first cell finds the others."""
    gate = Path(os.environ["FLOWNB_STORE"]).with_name(uuid4().hex)
    hold = f"while not __import__('os').path.exists({str(gate)!r}): pass"
    request = one.client.session.msg("execute_request", {"code": hold, "silent": True})
    one.client.shell_channel.send(request)
    requests = [one.send(cell, f"c{n}") for n, cell in enumerate(cells, first)]
    gate.touch()
    return requests


def queued(one, cells, first=0):
    return shown(one, [one.collect(request) for request in sent(one, cells, first)])


def below_the_top(one, cells):
    return queued(one, cells, len(TOP))


def test_the_pictures_and_the_figures_are_as_in_plain_jupyter_also_when_reused(kernel, start):
    cells = [*CELLS, *KEPT_HERE.values(), "n"]
    plain = kernel(plain=True)
    want = shown(plain, run_all(plain, *TOP, *cells))[0][len(TOP) :]
    queued(one := start(), TOP)
    wait_for_drawer(one)
    assert below_the_top(one, cells) == (want, 2)
    queued(one := restart(one, start), TOP)
    assert below_the_top(one, CELLS) == (want[:3], 0)
    assert below_the_top(one, [*CELLS[:2], CELLS[2] + " + 0"])[0] == want[:3]


def test_polar_bars_are_curved_and_a_layout_is_refined_as_often(kernel, start):
    cells = [
        "plt.subplot(projection='polar').bar([0, 2], [1, 2], width=2);",
        "for ax in plt.subplots(2, 2, layout='constrained')[1].flat:\n"
        "    ax.plot([1, 2])\n"
        "    ax.set_xlabel('x-label', fontsize=12)\n"
        "    ax.set_ylabel('y-label', fontsize=12)\n"
        "    ax.set_title('Title', fontsize=14)",
        "n",
    ]
    plain = kernel(plain=True)
    want = shown(plain, run_all(plain, *TOP, *cells))[0][len(TOP) :]
    queued(one := start(), TOP)
    wait_for_drawer(one)
    found, late = below_the_top(one, cells)
    assert found == want
    assert late


def test_a_figure_that_cannot_be_drawn_says_why_in_its_place(start):
    queued(one := start(), TOP)
    wait_for_drawer(one)
    found, late = below_the_top(one, [r"plt.title(r'$\nosuch$');", "n"])
    assert late == 1
    assert "nosuch" in found[0][1]["text/plain"]


def test_the_wait_for_a_picture_can_be_interrupted_and_its_cell_then_runs_again(start):
    queued(one := start(), TOP)
    wait_for_drawer(one)
    os.kill(int(ask(one, f"{DRAWER}._helper.process.pid")), signal.SIGSTOP)
    first, last = sent(one, ["plt.plot([7]);", "n"], len(TOP))
    assert "image/png" not in shown(one, [one.collect(first)])[0][0][1]
    while one.client.get_iopub_msg(timeout=60)["msg_type"] != "execute_result":
        pass
    while not one.client.shell_channel.msg_ready():
        one.manager.interrupt_kernel()
        time.sleep(0.1)
    one.collect(last)
    assert "image/png" in below_the_top(one, ["plt.plot([7]);"])[0][0][1]
