"""The views in a real kernel, with this test as the front end."""

import ast

import pytest
from jupyter_client.manager import start_new_kernel

WIDGET = "application/vnd.jupyter.widget-view+json"
SETUP = """
import asyncio, gc, threading, time
import flownb, ipywidgets
from flownb.flow.options import RunOptions
from flownb.views import display as views
from flownb.views.status import StatusLine

def watch(*functions, on=None, **keywords):
    global run
    flow = flownb.Flow(store=None)
    for function in functions:
        flow.task(function, on=on)
    run = flownb.Run(flow.work([], RunOptions()))
    run.driver.open()
    views.watch(run, **keywords)

def patient():
    print("under way")
    while not flownb.stop_requested():
        time.sleep(0.01)

def update(line):
    for row in run.progress.tasks():
        line.update(row, run.progress)
"""


class FrontEnd:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def until(self, wanted):
        """The messages up to the first that is wanted."""
        seen = [self.client.get_iopub_msg(timeout=60)]
        while not wanted(seen[-1]):
            assert seen[-1]["msg_type"] != "error", seen[-1]["content"]
            seen.append(self.client.get_iopub_msg(timeout=60))
        return seen

    def finish(self, request):
        return self.until(
            lambda message: (
                message["parent_header"].get("msg_id") == request
                and message["content"].get("execution_state") == "idle"
            )
        )

    def execute(self, code):
        return self.finish(self.client.execute(code))

    def value(self, code):
        (result,) = shown(self.execute(code), "execute_result")
        return ast.literal_eval(result["text/plain"])

    def block(self, code, sign):
        """Start a cell, and wait until its dashboard shows a sign. Gives the request and widget."""
        request = self.client.execute(code)
        seen = self.until(lambda m: m["msg_type"] == "comm_msg" and sign in str(m["content"]))
        return request, seen[-1]["content"]["comm_id"]

    def click(self, widget, **click):
        content = {"comm_id": widget, "data": {"method": "custom", "content": click}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))


def shown(messages, kind):
    return [message["content"]["data"] for message in messages if message["msg_type"] == kind]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("kernel"))
    try:
        front = FrontEnd(manager, client)
        front.execute(SETUP)
        yield front
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("lane", ["thread", "sync"])
def test_stop_reaches_a_blocked_kernel_and_queued_cells_keep_their_turn(front, lane):
    request, widget = front.block(f"watch(patient, on={lane!r})", "under way")
    queued = front.client.execute("run.state")
    front.click(widget, do="stop")
    (static,) = shown(front.finish(request), "update_display_data")
    assert "■ stopped" in static["text/html"] and WIDGET not in static
    assert shown(front.finish(queued), "execute_result") == [{"text/plain": "'stopped'"}]


def test_stop_now_cancels_a_coroutine(front):
    code = "async def forever(): print('under way'); await asyncio.Future()\nwatch(forever)"
    request, widget = front.block(code, "under way")
    front.click(widget, do="stop now")
    front.finish(request)
    assert front.value("run.state") == "stopped"


def test_an_interrupt_leaves_the_static_dashboard(front):
    request, _ = front.block("watch(patient)", "under way")
    front.manager.interrupt_kernel()
    (static,) = shown(front.finish(request), "update_display_data")
    assert "■ stopped" in static["text/html"]


def test_a_bookmark_is_answered_while_the_cell_blocks(front):
    code = "async def ask(): return await flownb.bookmark('colour')\nwatch(ask)"
    request, widget = front.block(code, "colour")
    front.click(widget, do="resume", bookmark=["nobody", "ask", 1], text="")
    front.click(widget, do="resume", bookmark=["colour", "ask", 0], text="for an earlier wait")
    front.click(widget, do="resume", bookmark=["colour", "ask", 1], text="青")
    front.finish(request)
    assert front.value("run['ask']") == "青"


def test_a_status_line_is_sent_only_when_it_changes(front):
    front.execute("line = StatusLine('a', lane='sync', inputs=[], notes=[], on_run=print)")
    front.execute("line.show()")
    for word in ("first", "second"):
        front.execute(f"def a(): print({word!r})\nwatch(a, dashboard=False)")
        (update,) = shown(front.execute("update(line); update(line)"), "update_display_data")
        assert update["text/plain"].splitlines()[1:] == [word]
    closed = front.execute("line.close(); watch(a, dashboard=False); update(line)")
    assert not shown(closed, "update_display_data")


def test_a_widget_that_a_task_displays_appears_under_its_cell(front):
    front.execute("line = StatusLine('a', lane='sync', inputs=[], notes=[], on_run=print)")
    front.execute("line.show()\ndef a(): display(ipywidgets.IntSlider())")
    updates = shown(front.execute("watch(a, dashboard=False); update(line)"), "update_display_data")
    assert [WIDGET in update for update in updates] == [True, False]


def test_runs_leave_nothing_behind(front):
    front.execute("""
from flownb.views import kernel
from flownb.views import dashboard
from flownb.views import status

def cycle(times):
    def a(): pass
    for _ in range(times):
        line = StatusLine("a", lane="sync", inputs=[], notes=[], on_run=print)
        line.show()
        watch(a, on="sync", tick=lambda: update(line))
        line.close()
    gc.collect()
    kinds = (ipywidgets.Widget, flownb.Run, StatusLine, dashboard.Dashboard)
    alive = sum(issubclass(type(thing), kinds) for thing in gc.get_objects())
    return alive, len(get_ipython().kernel.comm_manager.comms), len(kernel._listeners)
""")
    assert front.value("cycle(1)") == front.value("cycle(1_000)")


def test_in_a_large_run_a_line_skips_the_wait_and_shows_the_end(front):
    front.execute("""
line = StatusLine("t0", lane="sync", inputs=[], notes=[], on_run=print)
line.show()
crowd = flownb.Flow(store=None)
for i in range(60):
    crowd.task(lambda: 1, name=f"t{i}")
events = crowd.run().events
""")
    replay = front.execute("""
progress = flownb.flow.progress.Progress(events[:1])
progress.opened.clock = time.time() + 600  # so that no time seems to pass
for event in events[1:]:
    progress.apply(event)
    if "t0" in progress.rows:
        line.update(progress.rows["t0"], progress)
""")
    (update,) = shown(replay, "update_display_data")
    assert update["text/plain"].startswith("t0: done")
