import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from flownb.values.fingerprint import fingerprint

VALUES = """[
    1, 1.0, True, "1", b"1", None, (1,), [1], {1}, {1: 1}, {"a": 1, "b": 2}, {"b": 2, "a": 1},
    [[0]] * 2, [[0], [0]], ["ab", "c"], ["a", "bc"], lambda: 1, lambda: 1.0, lambda x=1: 1,
    np.arange(6), np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2), np.arange(6.0),
    np.arange(6).reshape(2, 3).T, np.arange(6)[::2], np.arange(6).astype("M8[D]"), np.array(1),
    np.array([[1], None], dtype=object), np.ma.masked_equal([1, 2], 1),
    np.ma.masked_equal([1, 2], 2),
    pd.Series([1, 2]), pd.Series([1, 2], name="n"), pd.Series([1, 2], [1, 0]),
    pd.Series(["a", None]),
    pd.Series(["a", "b"]), pd.Series(["a", "b"], dtype=object), pd.Series([1, None], dtype="Int64"),
    pd.Series(pd.Categorical(["a"], ["a", "b"])), pd.Series(pd.Categorical(["a"], ["a", "c"])),
    pd.Series(pd.date_range("2027", periods=2)),
    pd.Series(pd.date_range("2027", periods=2, tz="UTC")),
    pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), pd.DataFrame({"a": [1]}).rename_axis("i"),
    pa.table({"a": [1, 2]}), pa.table({"a": [1, 2]})[1:], pa.table({"a": [1, 2]})[:1],
    pl.DataFrame({"a": ["x"]}), pl.DataFrame({"a": ["y"]}), pl.Series("a", ["x"]),
]"""


def test_different_values_differ_and_each_is_the_same_in_another_process():
    digests = [
        fingerprint(value).digest
        for value in eval(VALUES, {"np": np, "pd": pd, "pa": pa, "pl": pl})
    ]
    assert len(set(digests)) == len(digests)
    code = (
        "import numpy as np, pandas as pd, polars as pl, pyarrow as pa\n"
        "from flownb.values.fingerprint import fingerprint\n"
        f"for value in {VALUES}: print(fingerprint(value).digest)"
    )
    env = {**os.environ, "PYTHONHASHSEED": "7"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == digests
    )


@pytest.mark.parametrize(
    "read",
    [
        repr,
        pd.DataFrame.describe,
        lambda f: f.values,
        lambda f: f.loc["2027-01-02"],
        lambda f: f.groupby("c").size(),
        lambda f: f.index.is_unique,
        lambda f: f.t.dt.year,
        lambda f: f.s.str.len(),
        lambda f: f.merge(f, on="m"),
    ],
)
def test_reading_a_frame_does_not_change_its_fingerprint(read):
    days = pd.date_range("2027", periods=3)
    frame = pd.DataFrame(
        {"n": [1, 2, 3], "s": list("abc"), "t": days, "m": pd.array([1, None, 2])}, days
    )
    frame["c"] = frame.s.astype("category")
    before = fingerprint(frame).digest
    read(frame)
    assert fingerprint(frame).digest == before


def test_a_value_that_refers_to_itself_or_cannot_be_read():
    loop = []
    loop.append(loop)
    assert not fingerprint(loop, by_value=True).blind
    assert fingerprint([(n for n in ())]).blind
