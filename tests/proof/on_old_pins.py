"""The cases against plain IPython, for libraries so old that it may give other values.

`make test-colab` runs this on Colab's pins.
"""

import re
import shutil
from pathlib import Path

import pytest

from tests.cells import test_cases as promises
from tests.notebook import Notebook
from tests.proof import test_cases as proofs

VIEW = (
    "import pandas as pd\n---\n%%task df\ndf = "
    "pd.DataFrame({'v': [1.0, 2.0], 'w': [3.0, 4.0]})\n---\n"
)
WITHOUT_COPY_ON_WRITE = [
    {"name": name, "cells": VIEW + cells, "show": "r", "edit": ["7", "8"]}
    for name, cells in {
        "a write through a column": "%%task a\ncol = df['v']\n---\n%%task b\ncol[0] = 7\n---\n"
        "%%task r\nr = df.v.sum()",
        "a column follows its frame": "%%task a\ncol = df['v']\n---\n%%task b\ndf.loc[0, 'v'] = 7\n"
        "---\n%%task r\nr = col.sum()",
        "a write through a slice": "%%task a\ntop = df.iloc[:1, :1]\n---\n"
        "%%task b\ntop.values[0] = 7\n---\n%%task r\nr = df.v.sum()",
        "chained assignment in a plain cell": "df['v'][0] += 7\n---\n%%task r\nr = df.v.sum()",
        "in place on a column": "%%task a\ndf['v'].replace(1.0, 7, inplace=True)\n---\n"
        "%%task r\nr = df.v.sum()",
    }.items()
]
PINNED = re.compile("matplotlib|numpy|pandas|polars|pydantic|scipy|sklearn|[%!][a-su-z]")
CASES = [
    *promises.CASES,
    # On Python 3.12 that IPython cannot itself parse `x = !command`.
    *(c for c in proofs.CASES if PINNED.search(c["cells"]) and "= !" not in c["cells"]),
    *WITHOUT_COPY_ON_WRITE,
]


def in_plain_ipython(case, edited):
    cells = case["cells"].replace(*case["edit"]) if edited and "edit" in case else case["cells"]
    promises.write(case.get("files", {}) | (case.get("change", {}) if edited else {}))
    return Notebook(cells, plain=True).run_all().show(case["show"])


def empty_the_folder():
    for path in Path().iterdir():
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, new_process):
    wanted = {}
    # Plain IPython has neither items nor flownb's own magic.
    for name in () if "--each" in case["cells"] or "%flow" in case["cells"] else ("want", "then"):
        wanted[name] = new_process(in_plain_ipython, case, name == "then")
        empty_the_folder()
    proofs.test_case(case | wanted, True, new_process)
