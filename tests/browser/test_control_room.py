"""A queue's control room, and the progress of `work`, in JupyterLab."""

from playwright.sync_api import expect

import flownb

SETUP = """import os, time, flownb
q = flownb.Queue("<b>invoices</b>", key="number", secret=SECRET)
q.add(
    [{"number": f"INV-{n}"} for n in range(1, 26)],
    tags=lambda row: ["vip"] if row["number"].endswith("5") else ["<img src=x>"],
)
q.next().complete("paid")
q.next().fail("no such <i>customer</i>")
q.next().fail("no such order")
"""


def set_up(open_notebook, *cells, secret=None):
    notebook = open_notebook(SETUP.replace("SECRET", repr(secret)), "q", *cells)
    notebook.run(0, 1)
    queue = flownb.Queue("<b>invoices</b>", store=notebook.folder / ".flownb", secret=secret)
    return notebook, notebook.output(1).locator(".flownb-room"), queue


def press(room, name):
    room.get_by_role("button", name=name, exact=True).click()


def test_the_buttons_work_and_the_state_survives_reopening(open_notebook):
    notebook, room, queue = set_up(open_notebook)
    rows, counts = room.locator(".flownb-items tbody tr"), room.locator(".flownb-counts")
    expect(counts).to_contain_text("pending 22")
    expect(room).to_contain_text("queue <b>invoices</b>")
    expect(room.locator("img, i")).to_have_count(0)
    expect(notebook.output(1).locator(".flownb-static")).to_be_hidden()

    press(room, "Next page")
    expect(room).to_contain_text("11 to 20 of 25")
    room.get_by_label("Tags").fill("+vip;+")
    expect(room.get_by_role("alert")).to_contain_text("names no tag")
    room.get_by_label("Tags").fill("+vip")
    expect(rows).to_have_count(3)
    rows.last.click()
    room.get_by_label("Priority").fill("-1")
    press(room, "Set priority")
    expect(room.locator(".flownb-history")).to_contain_text("updated")
    assert queue.next().key == "INV-25"
    expect(counts).to_contain_text("locked 1")

    room.get_by_label("Tags").fill("")
    room.get_by_label("State").select_option("failed")
    expect(rows).to_have_count(2)
    rows.first.click()
    expect(room.locator(".flownb-history")).to_contain_text("no such <i>customer</i>")
    press(room, "Retry")
    expect(rows).to_have_count(1)
    press(room, "Retry")
    expect(room.get_by_role("status")).to_contain_text("only a failed item can be retried")
    press(room, "Retry failed")
    press(room, "Yes, retry 1")
    expect(counts).to_contain_text("failed 0")

    press(room, "Pause")
    expect(room).to_contain_text("paused")
    assert queue.next() is None
    press(room, "Resume")
    expect(room).not_to_contain_text("paused")
    press(room, "Pause")
    expect(room).to_contain_text("paused")

    notebook.reopen(trusted=False)
    saved = notebook.output(1).locator(".flownb-static")
    for text in "paused", "pending 23", "INV-10":
        expect(saved).to_contain_text(text)
    expect(saved).to_be_visible()
    expect(notebook.output(1)).not_to_contain_text("model not found")


def test_what_is_revealed_is_never_saved(open_notebook):
    notebook, room, _ = set_up(open_notebook, secret="correct horse")
    expect(room).to_contain_text("•••")
    expect(room).not_to_contain_text("INV-")
    room.get_by_label("Reveal").check()
    expect(room).to_contain_text("INV-1")
    press(room, "Pause")
    expect(room).to_contain_text("paused")
    saved = str(notebook.save().cells[1].outputs)
    assert "paused" in saved
    assert "INV-" not in saved


def test_the_room_and_the_stop_button_work_while_work_blocks_its_cell(open_notebook):
    work = """def handler(item):
    while not os.path.exists("open"):
        time.sleep(0.01)
q.work(handler, workers=2, deadline="2020-01-01")"""
    notebook, room, queue = set_up(open_notebook, work)
    notebook.run(2, wait=False)
    dashboard = notebook.output(2)
    expect(dashboard).to_contain_text("0/22 items")
    expect(room.locator(".flownb-counts")).to_contain_text("locked 2")
    for view in room, dashboard:
        expect(view).to_contain_text("22 item(s) will not be done by")
    press(dashboard, "Stop")
    expect(dashboard).to_contain_text("stopping")
    (notebook.folder / "open").touch()
    expect(dashboard).to_contain_text("was stopped: 2 completed, 0 failed, 20 left")
    assert queue.counts()["locked"] == 0


def test_the_keyboard_is_the_rooms_and_an_item_is_found_by_its_key(open_notebook):
    notebook, room, queue = set_up(open_notebook, secret="correct horse")
    room.get_by_label("State").focus()
    for key in "dda":
        notebook.page.keyboard.press(key)
    expect(room.get_by_label("State")).to_have_value("deferred")
    expect(notebook.page.locator(".jp-Notebook .jp-Cell")).to_have_count(2)

    room.get_by_label("State").select_option("")
    room.get_by_label("Key").fill(" INV-23")
    expect(room).to_contain_text("1 to 1 of 1")
    room.locator(".flownb-items tbody tr").click()
    expect(room.get_by_role("button", name="Set priority")).to_be_enabled()
    room.get_by_label("Priority").fill("-1")
    room.get_by_label("Priority").press("Enter")
    expect(room.get_by_role("status")).to_contain_text("Item 23 has priority -1")
    assert queue.next().key == "INV-23"


def test_retry_failed_asks_first_and_passes_over_a_key_that_failed_twice(open_notebook):
    _, room, queue = set_up(open_notebook)
    queue.add([{"number": "INV-2"}], priority=-1)
    queue.next().fail("still no such customer")
    press(room, "Retry failed")
    expect(room.get_by_role("status")).to_contain_text("2 failed item(s) can be retried. 1 will")
    press(room, "Cancel")
    expect(room.get_by_role("button", name="Cancel")).to_be_hidden()
    assert queue.counts()["failed"] == 3
    press(room, "Retry failed")
    press(room, "Yes, retry 2")
    expect(room.locator(".flownb-counts")).to_contain_text("failed 1")
    assert list(queue.items("failed")["id"]) == [2]


def test_after_a_pause_it_says_that_nobody_works(open_notebook):
    notebook, room, _ = set_up(open_notebook, "q.work(lambda item: q.pause(), workers=3)")
    notebook.run(2)
    press(room, "Resume")
    expect(room).not_to_contain_text("paused")
    expect(room.locator(".flownb-forecast")).to_contain_text("nobody is working")
