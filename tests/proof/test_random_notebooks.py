"""Random notebooks with sharing that no name shows. A restart brings another hash seed.

Set FLOWNB_EXAMPLES to a range such as 0:5000 for a long run.
"""

import os

import pytest

from tests.cells import test_random_notebooks as simple
from tests.notebook import Notebook

FIRST, LAST = map(int, os.environ.get("FLOWNB_EXAMPLES", "0:10").split(":"))
HARD = (
    42,
    61,
    63,
    68,
    158,
    167,
    358,
    472,
    806,
    923,
    1071,
    1795,
    5159,
    5304,
)  # they reach corners that few others do

NAMES = simple.NAMES | {"V": "v0 v1", "S": "s0 s1", "T": "t0 t1", "U": "u0 u1", "M": "m0 m1"}
NAMES |= {"W": "w0 w1", "C": "c0 c1", "G": "g0 g1"}
START = [
    *simple.START,
    """
def step(by):
    class Step:
        def apply(self, v):
            return v + by
    return Step
Box.extra = 0
pd.Series.weigh = lambda s: int(s.sum())
""".strip(),
    "g0, g1 = pd.DataFrame({'v': [1.0, 2.0]}), pd.DataFrame({'v': [3.0, 4.0]})",
    "v0, v1 = np.zeros(2), np.ones(2)\ns0, s1 = pd.Series([1, 2]), pd.Series([3, 4])",
    "t0, t1 = (x0, 0), (x0, 0)\nu0, u1 = [t0, np.nan], [1.5]",
    "m0, m1 = l0.append, o0.bump\nw0, w1 = {'a', 'b', 'c'}, {'b', 'd'}\nc0, c1 = step(1), step(2)",
]
STATEMENTS = simple.STATEMENTS + (
    """
V = G['v'].to_numpy() | V = G.values[:, 0] | V = V.copy() | V = V | X = int(V.sum())
G.loc[0, 'v'] = float(X) | G.iloc[1, 0] = float(K) | G = G * 2 | G = G.copy() | X = int(G.v.sum())
G = pd.DataFrame({'v': V}) | G.index.name = 'i K' | X = len(str(G.index.name)) | G.note = X
X = getattr(G, 'note', 0) | S = G.v.astype(int) | S = S * K | S.iloc[0] = X | X = S.weigh()
pd.Series.weigh = lambda s: int(s.sum()) + x0 + K | X = len(np.add(A, K, A))
X = int(np.cumsum(A, 0, None, A)[0]) | X = len(A.data)
T = (X, 0) | T = T | U = [T, T, np.nan] | U.append(T) | U = list(U) | U = U + [float('nan')]
X = sum(e is T for e in U) | X = U.count(np.nan) | U.append(np.nan)
M = L.append | M = O.bump | M = M | M(K) | X = M(K) or 0 | M = N[0].append | M = D['a'].append
W = {'a', 'e K', 'c'} | W.add('e K') | X = int('e 1' in W) | X = len(W) | W = W.union(W)
X = ord(max(W)[0]) | C = step(K) | C = C | X = C().apply(X) | Box.extra = X | X = O.extra
Box.inner = C | C.apply = lambda self, v: v * K % 97 | Box.bump = lambda self, by: by + x1
N[0] = [len(row) for row in N] | D['a'] = N[-1]
""".strip()
    .replace("\n", " | ")
    .split(" | ")
)
MIXES = ["XVG", "XGS", "XAV", "XTU", "XLMO", "XLNDM", "XW", "XCO", "XLP", "XLNDOAFPVSTUMWCG"]
SEEN = f"""(
    {simple.SEEN}, v0.tolist(), v1.tolist(), s0.tolist(), s1.weigh(), g0.to_dict(), g1.to_dict(),
    g0.index.name, g1.index.name, getattr(g0, 'note', None), t0, t1, u0, u1, u0.count(np.nan),
    [e is t0 for e in u0 + u1], sorted(w0), sorted(w1), c0().apply(1), c1().apply(1), o1.extra,
)"""


def in_plain_ipython(steps):
    oracle, wanted = Notebook(plain=True), []
    for _, _, cells in steps:
        for cell in cells:
            oracle.execute(cell)
        wanted.append(oracle.execute("seen"))
    return wanted


def in_one_kernel(steps, options):
    book, seen = Notebook(steps[0][2]), []
    for number, (action, place, cells) in enumerate(steps):
        if number == 0 or action == "run all":
            book.run_all()
        elif action == "insert":
            book.insert(place, cells[place])
        else:
            cell_id = list(book.cells)[place]
            book.cells[cell_id] = cells[place]
            book.execute(cells[place], cell_id)
        book.run(options)
        seen.append((book.execute("seen", "show"), book.show(SEEN)))
    return seen


@pytest.mark.parametrize("seed", sorted({*range(FIRST, LAST), *HARD}))
def test_same_answer_as_plain_ipython(seed, new_process):
    steps, options = simple.story(seed, NAMES, START, STATEMENTS, MIXES, SEEN)
    wanted, kernels = new_process(in_plain_ipython, steps), [[]]
    for step in steps:
        kernels += [[]] * ("restart" in step[0])
        kernels[-1].append(step)
    seen = [pair for own in kernels for pair in new_process(in_one_kernel, own, options)]
    assert seen == [(want, want) for want in wanted]
