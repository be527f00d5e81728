"""What comes back from the store is what went in, in type, content and sharing, or is remade."""

import pytest

from tests.notebook import Notebook

SETUP = """
import argparse, array, collections, dataclasses, datetime as dt, decimal, enum, fractions
import functools, ipaddress, itertools, math, pathlib, re, types, typing, uuid, zoneinfo
import numpy as np, pandas as pd, polars as pl, pyarrow as pa, pydantic, scipy.sparse
from sklearn.linear_model import Ridge
shared = [1]
@dataclasses.dataclass(slots=True)
class Slotted:
    xs: list
class Pair(typing.NamedTuple):
    xs: list
class Model(pydantic.BaseModel):
    n: int
    xs: typing.Any = None
class Tally(collections.Counter): pass
class Point(tuple):
    def __new__(cls, x, y=0): return super().__new__(cls, (x, y))
class Percent(float):
    def __new__(cls, n): return super().__new__(cls, n / 100)
class Doubled(collections.namedtuple("Doubled", "n")):
    def __new__(cls, n): return super().__new__(cls, 2 * n)
class Gathering(collections.OrderedDict):
    def __setitem__(self, key, n): super().__setitem__(key, [*self.get(key, []), n])
class Shouted(list):
    def extend(self, words): super().extend(word + "!" for word in words)
class Marked(set):
    def __init__(self, words): super().__init__(word + "?" for word in words)
class Bad(Exception):
    def __init__(self, row): super().__init__(f"row {row}")
class Colour(enum.Enum):
    RED = 1
def tagged(obj):
    obj.tag = shared
    return obj
def caused(error):
    error.__cause__ = KeyError(1)
    return error
"""
# Each is an expression, and what to ask of its value `v` besides its type and its text.
VALUES = """
[np.nan, math.nan, float("nan"), -0.0] => v.count(np.nan), v.count(math.nan), v.count(v[2])
{"a": shared, "b": shared} => v["a"] is v["b"] is shared
collections.OrderedDict(b=shared, a=2) => v["b"] is shared
collections.defaultdict(list, a=shared) => v["a"] is shared, v.default_factory
collections.deque([shared], maxlen=2) => v[0] is shared
collections.ChainMap({"a": shared}) => v["a"] is shared
tagged(Tally("aab")) => v.tag is shared
tagged(Point(1, 2)), Percent(50), Doubled(1) => v[0].tag is shared
Gathering(a=1), Shouted("a"), Marked("a") => 1
array.array("h", [1, 2]) => v.typecode
bytearray(b"a") => 1
Slotted(shared) => v.xs is shared, type(v) is Slotted, hasattr(v, "__dict__"), Slotted.xs
Pair(shared) => v.xs is shared, type(v) is Pair
Model(n=1, xs=shared) => v.xs is shared, sorted(v.model_fields_set), type(v) is Model
caused(Bad(3)) => str(v), v.__cause__, type(v) is Bad
caused(OSError(2, "gone", "f")) => v.filename, v.__cause__
[Colour.RED] => v[0] is Colour.RED
types.SimpleNamespace(xs=shared) => v.xs is shared
argparse.Namespace(xs=shared) => v.xs is shared
types.MappingProxyType({"a": shared}) => v["a"] is shared
functools.partial(max, shared) => v.args[0] is shared
itertools.repeat(shared) => next(v) is shared
dt.datetime(2027, 10, 31, 2, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")) => v.utcoffset()
decimal.Decimal("1.10"), fractions.Fraction(1, 3), range(1, 9, 2), slice(2) => 1
pathlib.Path("a"), uuid.UUID(int=1), ipaddress.ip_address("10.0.0.1"), re.compile("a", re.I) => 1
np.asfortranarray(np.eye(2)) => v.flags.f_contiguous, v.flags.writeable
np.broadcast_to(np.arange(2), (2, 2)) => v.flags.writeable
np.ma.array([1, 2], mask=[0, 1], fill_value=7) => v.fill_value
np.zeros(1, [("a", ">i2"), ("b", "M8[D]")]) => v.dtype
np.array([shared, None], dtype=object) => v[0] is shared
tagged(pd.DataFrame({"a": [shared]})) => v.tag is shared, v.a[0] is shared
pd.Series([1], pd.date_range("2027", periods=1, freq="W", tz="UTC"), name=("a", 1)) => v.index.freq
pd.Series(pd.Categorical(["b"], ["c", "b"], True)) => v.dtype
pd.Series([1]).set_flags(allows_duplicate_labels=False) => v.flags
pd.Series([1, None], dtype="Int8") => v[1] is pd.NA
pl.DataFrame({"a": [2, 1]}).sort("a") => v.schema
pa.table({"a": [1]}, metadata={"k": "v"}) => v.schema.metadata
scipy.sparse.csr_array(np.eye(2)) => v.toarray().tolist()
Ridge().fit([[0], [1]], [0, 1]) => v.coef_
""".strip().split("\n")


def kernel(plain):
    made = [f"%%task v{n}\nv{n} = {line.partition(' => ')[0]}" for n, line in enumerate(VALUES)]
    book = Notebook([SETUP, *made], plain=plain).run_all()
    book.run()
    ask = "(lambda v: (type(v), repr(v), {}))(v{})"
    seen = [book.show(ask.format(line.partition(" => ")[2], n)) for n, line in enumerate(VALUES)]
    return dict(zip(VALUES, seen, strict=True)), book.ran()


@pytest.mark.filterwarnings("ignore")
def test_values_come_back_as_they_went_in(new_process):
    wanted, _ = new_process(kernel, True)
    assert new_process(kernel, False)[0] == wanted
    seen, made_again = new_process(kernel, False)
    assert seen == wanted
    assert len(made_again) <= 3
