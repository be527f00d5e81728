"""The classic notebook sends no ids, and names only its folder."""

import random

from tests import pages
from tests.browser.jupyterlab import Lab

TEXTS = "Jupyter.notebook.get_cells().map(c => c.cell_type === 'code' ? c.get_text() : null)"
IDLE = "Jupyter.notebook.kernel?.info_reply.status && Jupyter.notebook.kernel.is_connected()"


class Classic:
    def __init__(self, lab, page, path):
        self.page = page
        name = path.relative_to(lab.root).as_posix()
        page.goto(f"{lab.url}/nbclassic/notebooks/{name}?token={lab.token}")
        page.wait_for_function(f"window.Jupyter?.notebook?._fully_loaded && {IDLE}")

    def do(self, code):
        self.page.evaluate(f"() => {{ const book = Jupyter.notebook; {code} }}")

    def run_all(self):
        self.do("book.execute_all_cells()")
        last = "Jupyter.notebook.get_cells().at(-1)"
        self.page.wait_for_function(f"{last}.input_prompt_number !== '*'")
        self.page.wait_for_function(f"{last}.output_area.outputs.length")
        return self.page.evaluate(f"{last}.output_area.outputs[0].text")

    def act(self, kind, index, rng):
        cells = self.page.evaluate(TEXTS)
        others, new = pages.middle(cells), repr(pages.new_cell(rng))
        other = rng.choice(others) - 1
        can_merge = index + 1 in others and None not in cells[index : index + 2]
        editor = f"book.get_cell({index}).code_mirror"
        cursor = f"{editor}.setCursor({editor}.lastLine(), 0)"
        actions = {
            "insert": f"book.insert_cell_below('code').set_text({new})",
            "type": f"book.get_cell({index}).set_text({new})",
            "empty": f"book.get_cell({index}).set_text('')",
            "move": f"book.move_selection_{'up' if index > others[0] else 'down'}()",
            "cut": f"book.cut_cell(); book.select({other}); book.paste_cell_below()",
            "delete": "book.delete_cell()",
            "undo": "book.delete_cell(); book.undelete_cell()",
            "copy": "book.copy_cell(); book.paste_cell_below()",
            "split": f"{cursor}; book.split_cell()" * bool(cells[index]),
            "merge": "book.merge_cell_below()" * can_merge,
            "markdown": "book.to_markdown()",
        }
        self.do(f"book.select({index}); {actions[kind]}")
        cells = self.page.evaluate(TEXTS)
        for place, (old, tidy) in enumerate(zip(cells, pages.tidied(cells), strict=True)):
            if tidy != old:
                self.do(f"book.get_cell({place}).set_text({tidy!r})")


def test_run_all_gives_the_pages_answer(browser, tmp_path):
    rng, server = random.Random(0), Lab(tmp_path)
    try:
        server.wait_until_up()
        notebook = server.open(browser, *pages.first_page(rng), kind=Classic)
        for kind in ["type", *(kind for kind in pages.EDITS if kind != "comment")]:
            notebook.act(kind, rng.choice(pages.middle(notebook.page.evaluate(TEXTS))), rng)
            assert notebook.run_all() == pages.printed(notebook.page.evaluate(TEXTS)), kind
        notebook.page.close()
    finally:
        server.close()
