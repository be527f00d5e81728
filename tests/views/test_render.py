import re

import pytest

from flownb import Flow, Run
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.engine.reasons import Code
from flownb.flow.options import RunOptions
from flownb.flow.progress import Progress
from flownb.views import display, markup, output, text, timeline
from flownb.views.labels import STYLES, reason_text
from flownb.views.status import StatusLine
from tests.views.logs import fold, ran

MARKUP = "\"'><script>売上</script>"


def test_users_text_is_escaped_wherever_it_appears():
    progress = fold(
        [MARKUP],
        ev.Noted(0, "", f"`{MARKUP}`"),
        ev.Printed(0.5, MARKUP, MARKUP),
        ev.Displayed(0.5, MARKUP, {"text/markdown": MARKUP}, {}),
        ev.Displayed(0.5, MARKUP, {"image/png": MARKUP}, {"image/png": {"width": MARKUP}}),
        ran(MARKUP, 0, 1, state="failed", where=MARKUP, reason=MARKUP, traceback=MARKUP),
    )
    progress.opened.flow = MARKUP
    preview = fold([MARKUP], ev.Noted(0, MARKUP, MARKUP), preview=True)
    for html in (
        markup.dashboard(progress),
        markup.side_by_side({MARKUP: progress}),
        markup.dashboard(preview),
    ):
        assert "<script" not in html
        assert "&lt;script&gt;売上" in html


def test_every_state_has_an_icon_and_a_word_of_its_own():
    assert len({look.icon for look in STYLES.values()}) == len(STYLES)


def test_every_prefix_of_a_log_can_be_shown():
    flow = Flow(store=None)
    flow.task(lambda: range(3), name="xs")
    flow.task(lambda x: print(1 / x), name="inverses", needs=["xs"], each="xs")
    flow.task(print, name="last", needs=["inverses"])
    events = flow.start().wait().events
    for length in range(len(events) + 1):
        progress = Progress(events[:length])
        assert markup.dashboard(progress).count("<tr data-task") == len(progress.tasks())
        assert len(text.timings(progress).splitlines()) >= 2 + len(progress.tasks())


def test_bars_show_waiting_running_and_idling():
    pause = [ev.Idled(4, "a", "ok"), ev.Resumed(8, "a", "ok")]
    progress = fold("a", ran("a", 2, 10), pause)
    bars = timeline.bars(progress.rows["a"], progress, timeline.Axis(10))
    spans = [(bar.left, bar.width, bool(bar.colour)) for bar in bars]
    assert spans == [(0, 20, False), (20, 20, True), (40, 40, False), (80, 20, True)]


def test_only_the_critical_path_is_marked():
    nodes = ["a", "b", Node("c", needs=("a", "b"))]
    html = markup.table(fold(nodes, ran("a", 0, 3), ran("b", 0, 1), ran("c", 3, 4)))
    rows = html.split("<tr data-task")[1:]
    assert ["<b>critical" in row for row in rows] == [True, False, True]


def test_thousands_of_items_are_one_row_with_the_time_left():
    items = [Node(f"pages[{i}]", parent="pages") for i in range(5_000)]
    runs = [ran(item.name, i / 100, (i + 1) / 100) for i, item in enumerate(items[:1_000])]
    progress = fold(["pages", *items], ev.Counted(0, "pages", 5_000), *runs, state=None)
    html = markup.dashboard(progress)
    assert html.count("<tr data-task") == 1
    assert "1,000/5,000 items, 40.0 s left" in html
    assert len(html) < 20_000


def test_of_too_many_rows_the_failed_one_is_kept_and_opened():
    names = [f"t{i}" for i in range(markup.MAX_ROWS + 5)]
    failure = ran(names[-1], 0, 0, state="failed", traceback="the cause")
    progress = fold(names, *(ran(name, 0, 1) for name in names[:-1]), failure)
    assert f"<b>{names[-1]}</b>" in markup.heading(progress)
    html = markup.table(progress)
    assert html.count("<tr data-task") == markup.MAX_ROWS
    assert "5 shorter tasks are left out" in html
    assert "the cause" in html.split("<details open>")[1]


def test_printed_lines_are_in_the_order_they_happened():
    prints = [ev.Printed(t, task, f"{task}{t}\n") for t, task in enumerate("abba")]
    lines, cut = output.log(fold("ab", prints))
    assert ([line.text for line in lines], cut) == (["a0", "b1", "b2", "a3"], False)


def test_a_flood_is_cut_to_its_end_and_spares_the_figure_before_it():
    figure = ev.Displayed(0, "a", {"image/png": "AAAA"}, {})
    flood = ev.Printed(1, "a", "".join(f"{i}\n" for i in range(1_000_000)) + "x" * 1_000_000)
    progress = fold("a", figure, flood)
    html = output.html(progress.rows["a"])
    assert "base64,AAAA" in html and "999999" in html and "is not shown" in html
    assert len(markup.dashboard(progress)) < 150_000


def test_a_progress_bar_shows_its_last_state_without_colour_codes():
    writes = ["\r10%", "\r\x1b[32m100%\x1b[0m", "\n"]
    progress = fold("a", [ev.Printed(0, "a", write) for write in writes])
    assert output.plain(progress.rows["a"]) == "100%\n"


def test_displayed_scripts_run_only_under_their_own_cell():
    chart = ev.Displayed(0, "a", {"text/html": "<script>draw()</script>", "text/plain": "C()"}, {})
    row = fold("a", chart).rows["a"]
    assert "<script>" in output.html(row, own_cell=True)
    assert "<script>" not in output.html(row) and "C()" in output.html(row)


def test_side_by_side_has_one_scale_and_the_speed_up():
    runs = {"sequential": fold("a", ran("a", 0, 4)), "concurrent": fold("a", ran("a", 0, 1))}
    html = markup.side_by_side(runs)
    assert re.findall(r"left:0.0%;width:([\d.]+)%", html) == ["100.0", "25.0"]
    assert "4.0\N{MULTIPLICATION SIGN} as fast as sequential" in html
    runs["concurrent"].state = "failed"
    assert "as fast" not in markup.side_by_side(runs)


def opened(flow):
    run = Run(flow.work([], RunOptions()))
    run.driver.open()
    return run


def test_without_a_kernel_a_run_is_watched_as_text(capsys):
    flow = Flow("sales", store=None)
    flow.task(lambda: print("one\ntwo"), name="売上")
    run, states = opened(flow), []
    display.watch(run, tick=lambda: states.append(run.state))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["[売上] one", "[売上] two"]
    assert lines[3].split() == "task state lane wall CPU waited slack reason".split()
    assert lines[4].startswith("売上  ✓ done")
    assert states[-1] == "done"


def test_a_tick_that_fails_is_reported_and_the_run_is_still_shown(capsys):
    flow = Flow(store=None)
    flow.task(lambda: 1, name="a")
    display.watch(opened(flow), tick=lambda: 1 / 0)
    captured = capsys.readouterr()
    assert "ZeroDivisionError" in captured.err and "1 done" in captured.out


def test_without_a_kernel_a_status_line_is_one_line(capsys):
    line = StatusLine("a", lane="thread", inputs=[("df", "load")], notes=[], on_run=pytest.fail)
    line.show()
    progress = fold("a", ran("a", 0, 1))
    line.update(progress.rows["a"], progress)
    assert capsys.readouterr().out == "a: not run yet · thread · `df` from load\n"


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        (
            "done",
            Code.ITEM_COUNTS(Code.ITEMS(3), "1 reused", "2 done"),
            "2/3 items, 1 reused; first run",
        ),
        ("stopped", "the run was stopped", "2/3 items, 1 reused; the run was stopped; first run"),
    ],
)
def test_items_are_counted_once_however_their_task_ended(state, reason, expected):
    progress = fold(
        ["a", Node("a[0]", parent="a")],
        ev.Noted(0, "a", Code.ITEMS_TO_RUN(2, 3, Code.NEW())),
        ev.Counted(0, "a", 3, reused=1),
        ran("a[0]", 0, 1),
        ev.Ended(1, "a", state, reason=reason),
    )
    assert reason_text(progress.rows["a"], progress) == expected


def test_unrelated_tasks_have_no_critical_path():
    events = ran("a", 0, 1), ran("b", 1, 3)
    assert "<b>critical" not in markup.table(fold("ab", *events))
    assert "<b>critical" in markup.table(fold(["a", Node("b", needs=("a",))], *events))
