"""What happens in joblib's worker processes decides whether a cell is reused."""

from functools import partial

import psutil

from tests.cells.test_cases import write
from tests.proof.test_every_cell import started

TOP = """import os, random
import numpy as np
from joblib import Parallel, delayed
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.ensemble import RandomForestClassifier as Forest
from sklearn.svm import SVC
X, y = [[n] for n in range(8)], [0, 1] * 4"""


def outcomes(*works, top=TOP):
    """Return what each of these cells printed, with why it is a snapshot or whether it ran."""
    book, printed = started([top, *works]), []
    for cell_id, text in book.cells.items():
        book.execute(text, cell_id)
        printed.append(book.printed.partition("\n")[0])
    book.execute("get_ipython", "gives the deferred cells their results")
    for worker in psutil.Process().children():
        worker.terminate()
    results = [cell.result for cell in book.book.tasks]
    states = [str(r.trace.snapshot or ("ran" if r.finished else "reused")) for r in results]
    return list(zip(printed[1:], states[-len(works) :], strict=True))


def test_work_in_workers_is_reused_until_what_it_read_changes(new_process):
    works = [
        "print(GridSearchCV(SVC(), {'C': [1, 2]}, cv=2, n_jobs=2).fit(X, y).best_params_)",
        "Parallel(2)(delayed(print)('said') for _ in 'a');",
        "score = lambda *_: float(open('w').read())\n"
        "print(cross_val_score(SVC(), X, y, scoring=score, cv=2, n_jobs=2)[0])",
        "def inner(): return Parallel(2)(delayed(lambda: open('w').read())() for _ in 'a')\n"
        "print(*Parallel(2)(delayed(inner)() for _ in 'a')[0])",
        "late = (open('w').read() if n == 40 else '' for n in range(41))\n"
        "print(Parallel(2)(delayed(str)(text) for text in late)[-1]); del late",
    ]
    write({"w": "1"})
    printed = ["{'C': 1}", "said", "1.0", "1", "1"]
    assert new_process(outcomes, *works) == [(text, "ran") for text in printed]
    assert new_process(outcomes, *works) == [(text, "reused") for text in printed]
    write({"w": "2"})
    changed = [(text, "ran") for text in ("2.0", "2", "2")]
    assert new_process(outcomes, *works)[2:] == changed


def test_what_cannot_be_proved_of_workers_is_a_snapshot(new_process):
    write({"helper.py": "def f(): return 1"})
    works = [
        "np.random.seed(0); a = cross_val_score(Forest(2), X, y, cv=2, n_jobs=2)",
        "random.seed(0); b = Parallel(2)(delayed(lambda: random.random())() for _ in 'a')",
        "c = Parallel(2)(delayed(lambda: open('out', 'w').write('x'))() for _ in 'a')",
        "d = list(Parallel(2, return_as='generator')(delayed(abs)(n) for n in y))",
        "try: e = Parallel(2)(delayed(open)('absent') for _ in 'a')\nexcept OSError: e = 0",
        "Parallel(2)(delayed(abs)(n) for n in y); os.environ['LATE'] = '1'\n"
        "f = Parallel(2)(delayed(lambda: os.getenv('LATE'))() for _ in 'a')",
        "import helper; g = Parallel(2)(delayed(helper.f)() for _ in 'a')",
    ]
    causes = [cause for _, cause in new_process(outcomes, *works)]
    assert causes == ["draws unseeded random numbers"] * 2 + ["calls joblib.Parallel"] * 5


def test_workers_are_followed_in_the_cell_that_imports_joblib(new_process):
    work = "import joblib\nprint(joblib.Parallel(2)(joblib.delayed(abs)(n) for n in [-1]))"
    assert new_process(partial(outcomes, top="pass"), work) == [("[1]", "ran")]
