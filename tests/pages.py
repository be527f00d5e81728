"""Random edits of a page, and what a plain run of it from top to bottom prints."""

import re
from itertools import count

TOP = ["%load_ext flownb", "a, b, c, xs = 1, 2, 3, []"]
BOTTOM = ["%flow run", "print(a, b, c, xs)"]
EDITS = "insert type move cut delete undo copy split merge empty comment markdown".split()
UPHEAVALS = "save restart reload rename duplicate".split()
_numbers = count()


def new_cell(rng):
    """Any order of these is a valid notebook, and nearly every order gives another answer."""

    def line():
        one, other, factor = rng.choice("abc"), rng.choice("abc"), rng.randint(2, 9)
        assignment = f"{one} = ({one} * {factor} + {other}) % 1009"
        return rng.choice([assignment, assignment, f"xs.append({one})"])

    heading = rng.choice(
        ["", "%%task\n", f"%%task t{next(_numbers)}\n", f"%%task t{next(_numbers)}\n"]
    )
    return f"{heading}{line()}\n{line()}"


def first_page(rng):
    return [*TOP, *(new_cell(rng) for _ in range(5)), *BOTTOM]


def middle(cells):
    return range(len(TOP), len(cells) - len(BOTTOM))


def choose(rng, cells):
    """Returns what to do next, and to which cell. The page keeps a handy length."""
    size = len(middle(cells))
    kinds = EDITS if rng.random() < 0.8 else UPHEAVALS
    kind = "insert" if size < 4 else "delete" if size > 9 else rng.choice(kinds)
    return kind, rng.choice(middle(cells))


def commented(text):
    return re.sub(r"(?m)^", "# ", text)


def tidied(cells):
    """The cells as a person leaves them after a merge or a copy: each task named once."""
    names = set()
    for text in cells:
        if text is not None:
            text = re.sub(r"\n%%task.*", "", text.lstrip("\n"))
            name = re.match(r"%%task (\w+)", text)
            if name and name[1] in names:
                text = text.replace(name[1], f"t{next(_numbers)}", 1)
            names.add(name and name[1])
        yield text


def printed(cells):
    space = {}
    for text in filter(None, cells[:-1]):
        exec(re.sub(r"(?m)^%.*", "", text), space)
    return "{a} {b} {c} {xs}\n".format_map(space)
