from pathlib import Path

from playwright.sync_api import expect

LESSON = Path(__file__).parents[2] / "notebooks" / "lesson-2-idle-is-not-parallel.ipynb"


def test_the_playground_and_a_replay_of_its_run(open_notebook):
    notebook = open_notebook(
        "import flownb\nground = flownb.playground(times=3)\nground", "flownb.replay(ground.last)"
    )
    notebook.run(0)
    ground = notebook.output(0)
    rows, lines = ground.locator(".flownb-branch"), ground.locator(".flownb-lines b")
    rows.nth(1).locator("select").first.select_option("async")
    ground.get_by_role("button", name="Run").click()
    expect(lines).to_have_text([f"{word} {n}" for word in ("apple", "banana") for n in (1, 2, 3)])
    expect(ground.locator(".flownb-why")).to_contain_text('"banana" could not start until "apple"')

    notebook.run(1)
    replay = notebook.output(1)
    expect(replay.locator(".flownb-ready")).to_have_text("apple, banana")
    replay.locator(".noUi-handle").press("ArrowRight")
    expect(replay.locator(".flownb-running")).to_have_text("apple")
    expect(replay.locator(".flownb-ready")).to_have_text("banana")
    replay.locator(".widget-play button").first.click()
    expect(replay.locator(".flownb-caption")).to_contain_text("the run ends as done")
    expect(replay.locator(".flownb-log")).to_contain_text("banana 3")

    rows.nth(1).get_by_role("button", name="Earlier").click()
    expect(rows.first.locator("input")).to_have_value("banana")
    ground.get_by_label("Branches").select_option("3")
    rows.nth(2).locator("select").last.select_option("computing")
    ground.get_by_role("button", name="Run").click()
    expect(lines).to_have_count(9)
    expect(ground.locator(".flownb-why")).to_contain_text('"apple" overlapped with "banana"')
    expect(ground.locator("tr[data-task]")).to_have_count(3)


def test_a_student_answers_a_lessons_bookmark(open_notebook):
    notebook = open_notebook(LESSON)
    notebook.run(1, 3)
    dashboard = notebook.output(3)
    expect(dashboard).to_contain_text("tidying up")
    dashboard.get_by_label("your name").fill("Grace")
    dashboard.get_by_role("button", name="Resume").click()
    expect(dashboard).to_contain_text("2 done")
    notebook.run(5)
    expect(notebook.output(5)).to_have_text("Hello, Grace")
