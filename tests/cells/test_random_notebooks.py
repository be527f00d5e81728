"""Random notebooks, edited and restarted at random, against the same cells in plain IPython.

Set FLOWNB_EXAMPLES to a range such as 0:5000 for a long run.
"""

import os
import random
import re

import pytest

FIRST, LAST = map(int, os.environ.get("FLOWNB_EXAMPLES", "0:20").split(":"))
HARD = (352, 471, 475, 1996, 2967, 3203, 4406, 4428)  # they reach corners that few others do

# A name's letter says what it holds, so that any statement may follow any other.
NAMES = {"X": "x0 x1 x2", "L": "l0 l1 l2", "N": "n0 n1", "D": "d0 d1", "O": "o0 o1"}
NAMES |= {"A": "a0 a1", "F": "f0 f1", "P": "'p0.txt' 'p1.txt'", "K": "1 2 3 5"}
START = [
    "import functools, heapq\nimport numpy as np, pandas as pd\nfrom pathlib import Path",
    """
class Box:
    def __init__(self, items):
        self.items, self.n = items, 0
    def bump(self, by):
        self.n += by
        return self.n
    def __repr__(self):
        return f"Box({self.items}, {self.n})"
def scale(v):
    return v * x0 % 97
def tick():
    global x2
    x2 += 1
    return x2
def grow(xs, v):
    xs.append(v)
def same(v):
    return v
def slyly(xs):
    return len(functools.reduce(list.__iadd__, [[4]], xs))
""".strip(),
    "x0, x1, x2 = 1, 2, 3\nl0, l1, l2 = [1], [2, 3], [1]",
    "n0, n1 = [[1], [1]], [[4], [5, 6]]\nd0, d1 = {'a': [1]}, {'a': [2], 'b': [3]}",
    "o0, o1 = Box([7]), Box([8])\na0, a1 = np.arange(4), np.zeros(4, dtype=int)",
    "f0, f1 = pd.DataFrame({'v': [1, 2]}), pd.DataFrame({'v': [3, 4]})",
    "for p in ['p0.txt', 'p1.txt']:\n    Path(p).write_text('1')",
]
STATEMENTS = (
    """
X = K | X = X + K | X += K | X = sum(L) | X = len(N[0]) + len(N[-1]) | X = sum(D['a']) | X = O.n
X = int(A.sum()) | X = int(F.v.sum()) | X = scale(K) | X = tick() | X = O.bump(K) | X = slyly(L)
if X > K: X = K | X = sum(v * X for v in L) | X = (lambda v: v + X)(K) | X = len(O.items)
L = [K] | L = L | L = L + [K] | L = list(L) | L = N[0] | L = D['a'] | L = O.items | L = same(L)
L.append(X) | L += [K] | L[0] = K | L.reverse() | grow(L, K) | heapq.heappush(L, K)
if X % 2: L.append(K) | L = [v + X for v in L] | L, L = L, L
N = [L, L] | N = N | N = list(N) | N = [[K]] * 2 | N[0].append(K) | N[-1] = L | N.append(L)
N.reverse() | for row in N: row.append(K) | N = [list(row) for row in N] | N = sorted(N)
D = {'a': L} | D = D | D = dict(D) | D['a'] = L | D['a'].append(K) | D['c'] = [X] | D.update(D)
O = Box(L) | O = O | O.n = X | O.items.append(K) | O.items = L | O.bump(K)
A = np.arange(4) * K | A = A | A = A[::-1] | A = A + X | A += K | A[0] = X | A = A.copy() | A.sort()
F = F | F = F.copy() | F['v'] *= K | F['w'] = X | F = F.assign(v=F.v + K) | F.loc[0, 'v'] = X
F.update({'v': [K, 7]}) | F = pd.DataFrame({'v': A})
Path(P).write_text(str(X)) | X = int(Path(P).read_text()) | with open(P, 'w') as h: h.write('K')
def scale(v): return v + x1 + K | def same(v): return list(v)
""".strip()
    .replace("\n", " | ")
    .split(" | ")
)
SEEN = """(
    x0, x1, x2, l0, l1, l2, n0, n1, d0, d1, o0, o1, a0.tolist(), a1.tolist(),
    f0.to_dict(), f1.to_dict(), Path('p0.txt').read_text(), Path('p1.txt').read_text(),
    [[a is b for a in (l0, l1, l2)] for b in (l1, l2, n0[0], n1[-1], d0['a'], o0.items)],
    n0 is n1, d0 is d1, o0 is o1, f0 is f1, np.shares_memory(a0, a1), isinstance(o0, Box),
)"""


MIXES = ["XLND", "XLNO", "XLDO", "XAF", "XLP", "XLNDOAFP"]


def story(seed, names=NAMES, start=START, grammar=STATEMENTS, mixes=MIXES, seen=SEEN):
    """The notebook's first cells, and then each step as (action, place, the cells afterwards)."""
    rng = random.Random(seed)
    # Fewer kinds of value make for more encounters between them.
    kinds, letter = rng.choice(mixes), re.compile(rf"\b[{''.join(names)}]\b")
    statements = [s for s in grammar if set(letter.findall(s)) <= {*kinds, "K"}]
    share = rng.choice([0.5, 0.8, 1.0])

    def body():
        lines = rng.choices(statements, k=rng.choice([1, 1, 2, 3]))
        return letter.sub(lambda m: rng.choice(names[m[0]].split()), "\n".join(lines))

    def cell(place, code):
        return f"%%task t{place}\n{code}" if rng.random() < share else code

    codes = [*start, *(body() for _ in range(rng.randint(3, 9)))]
    cells = [cell(place, code) for place, code in enumerate(codes)]
    cells.append(f"%%task seen\nseen = repr({seen})")
    steps = [("run", None, cells)]
    for number in range(3):
        action = rng.choice(["edit", "edit", "insert", "restart", "edit and restart", "run all"])
        place, cells = rng.randrange(len(start), len(cells) - 1), list(cells)
        if action == "insert":
            cells.insert(place, cell(f"new{number}", body()))
        elif "edit" in action:
            cells[place] = cell(
                f"edit{number}" if rng.random() < 0.2 else _name(cells[place], number),
                body(),
            )
        steps.append((action, place, cells))
    return steps, rng.choice(["", "", "--sequential", "--workers 2"])


def _name(cell, number):
    return cell.split()[1][1:] if cell.startswith("%%task") else f"was_plain{number}"


@pytest.mark.parametrize("seed", sorted({*range(FIRST, LAST), *HARD}))
def test_same_answer_as_plain_ipython(seed, notebook):
    steps, options = story(seed)
    oracle, wanted = notebook(plain=True), []
    for _, _, cells in steps:
        for cell in cells:
            oracle.execute(cell)
        wanted.append(oracle.execute("seen"))

    book = notebook(steps[0][2])
    for (action, place, cells), want in zip(steps, wanted, strict=True):
        if action == "insert":
            book.insert(place, cells[place])
        elif "edit" in action:
            cell_id = list(book.cells)[place]
            book.cells[cell_id] = cells[place]
            if action == "edit":
                book.execute(cells[place], cell_id)
        if "restart" in action:
            book.restart()
        if "restart" in action or action == "run all":
            book.run_all()
        book.run(options)
        assert book.execute("seen", "show") == want, action
        assert book.show(SEEN) == want, action
