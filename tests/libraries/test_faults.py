"""Remote files, connections, paid calls, and what users can tell flownb."""

import os
import sqlite3
import threading
from contextlib import suppress

import duckdb
import pandas as pd
import pytest
import torch

import flownb
from flownb import RunStopped
from flownb.values import libraries
from tests.notebook import Notebook
from tests.proof.test_every_cell import started


def run(cells, show, options=""):
    book = Notebook(cells).run_all()
    book.run(options)
    return book.show(show), book.ran()


@pytest.mark.parametrize(
    "read",
    [
        "pl.read_csv('s3://bucket/x.csv')['x'][0]",
        "pl.scan_csv(f'{HTTP}/bucket/x.csv').collect().item()",
        "pl.read_csv(ADDRESS)['x'][0]",
        "pyarrow.dataset.dataset(ADDRESS, format='csv').to_table()['x'][0].as_py()",
        "pyarrow.csv.read_csv(S3().open_input_stream('bucket/x.csv'))['x'][0].as_py()",
        "int(pd.read_csv(ADDRESS).x[0])",
    ],
)
def test_an_object_that_was_replaced_is_read_again(read, s3, new_process):
    cells = f"""
import pandas as pd, polars as pl, pyarrow.csv, pyarrow.dataset, pyarrow.fs
HTTP = {os.environ["AWS_ENDPOINT_URL"]!r}
ADDRESS = "s3://bucket/x.csv"
def S3(): return pyarrow.fs.S3FileSystem(endpoint_override=HTTP, region="us-east-1")
---
%%task x
x = {read}
"""
    # Given a bucket and no region, PyArrow would ask Amazon for that.
    cells = cells.replace("dataset(ADDRESS,", "dataset('bucket/x.csv', filesystem=S3(),")
    for number in (1, 2):
        s3.put_object(Bucket="bucket", Key="x.csv", Body=f"x\n{number}\n", ACL="public-read")
        assert new_process(run, cells, "x")[0] == str(number)


def edited(cells, show, old, new):
    book = Notebook(cells).run_all()
    rows = book.run().progress.rows
    first = book.show(show)
    book.edit(old, new)
    book.run()
    return first, book.show(show), {name: row.upstream for name, row in rows.items()}


@pytest.mark.parametrize(
    "write",
    [
        "frame.to_csv('s3://bucket/out.csv')",
        "with s3fs.S3FileSystem().open('bucket/out.csv', 'w') as file: frame.to_csv(file)",
        "boto3.client('s3').put_object(Bucket='bucket', Key='out.csv', Body=frame.to_csv())",
    ],
)
def test_a_read_follows_the_write_of_its_object(write, s3, new_process):
    s3.put_object(Bucket="bucket", Key="other.csv", Body="x\n0\n")
    cells = f"""
import boto3, s3fs, pandas as pd
---
%%task write
frame = pd.DataFrame(dict(x=[1]))
{write}
---
%%task read
read = int(pd.read_csv("s3://bucket/out.csv").x[0])
---
%%task other
other = pd.read_csv("s3://bucket/other.csv")
"""
    first, then, waits = new_process(edited, cells, "read", "[1]", "[2]")
    assert (first, then) == ("1", "2")
    assert ("write" in waits["other"]) == ("s3://" not in write)


def failing(cells):
    with pytest.raises(Exception, match="typo"):
        run(cells, "0")


@pytest.mark.parametrize("connect", ["duckdb.connect()", "sqlite3.connect(':memory:')"])
def test_a_delete_is_done_again_on_a_new_database(connect, new_process):
    cells = f"""
import duckdb, sqlite3
con = {connect}
con.execute("create table t(x int)")
con.executemany("insert into t values (?)", [[n] for n in range(100)])
---
%%task drop
con.execute("delete from t where x < 50")
---
%%task rows
rows = con.execute("select count(typo) from t").fetchone()[0]
"""
    new_process(failing, cells)
    assert new_process(run, cells.replace("typo", "x"), "rows")[0] == "50"


class Watchful(sqlite3.Connection):
    """Fails if a second thread comes while the first is there."""

    company = threading.Barrier(2)

    def ask(self, number):
        with pytest.raises(threading.BrokenBarrierError):
            self.company.wait(0.1)
        self.company.reset()
        return number


def test_function_tasks_take_turns_at_a_connection():
    db, flow = sqlite3.connect(":memory:", check_same_thread=False, factory=Watchful), flownb.Flow()
    flow.task(lambda: db.ask(1), name="one")
    flow.task(lambda numbers: db.ask(numbers), name="many", each="numbers")
    assert flow.run(params={"numbers": [2, 3]})["many"] == [2, 3]


def test_cells_take_turns_at_a_session_but_not_at_an_engine(notebook):
    book = notebook("""
import sqlalchemy, sqlalchemy.orm
engine = sqlalchemy.create_engine("sqlite:///a.db")
session, ask = sqlalchemy.orm.Session(engine), "select 1"
---
%%task a
a = session.scalar(sqlalchemy.text(ask))
---
%%task b
b = session.scalar(sqlalchemy.text(ask))
---
%%task c
c = engine.connect().scalar(sqlalchemy.text(ask))
""")
    rows = book.run().progress.rows
    assert ["a" in rows[name].upstream for name in "bc"] == [True, False]


def test_function_tasks_with_duckdb_and_torch(tmp_path):
    def states():
        flow, path = flownb.Flow(), str(tmp_path / "a.csv")
        flow.task(lambda: pd.DataFrame({"x": [1]}), name="orders")
        flow.task(lambda orders: duckdb.sql("from orders").fetchall(), name="given")
        flow.task(lambda: duckdb.sql(f"from '{path}'").fetchall(), name="file")
        flow.task(lambda: duckdb.sql("from GLOBAL_FRAME").fetchall(), name="unseen")
        flow.task(lambda: (torch.manual_seed(0), torch.rand(1))[1], name="seeded")
        return {row.node.name for row in flow.run().progress.tasks() if row.state == "done"}

    (tmp_path / "a.csv").write_text("x\n1\n")
    assert (len(states()), states()) == (5, {"unseen"})
    (tmp_path / "a.csv").write_text("x\n22\n")
    assert states() == {"unseen", "file"}


GLOBAL_FRAME = pd.DataFrame({"x": [1]})


def test_kept_items_with_a_pydantic_model_and_tensors(llm, new_process):
    cells = """
import torch
from openai import OpenAI
from pydantic import BaseModel
class Label(BaseModel):
    topic: str
client, X = OpenAI(), torch.ones(2)
---
%%task labels --each n in range(3) --keep forever
asked = [{"role": "user", "content": str(X * n)}]
client.chat.completions.parse(model="m", messages=asked, response_format=Label)
"""
    show, before = "[reply.choices[0].message.parsed for reply in labels]", len(llm.calls)
    assert new_process(run, cells, show)[0] == new_process(run, cells, show)[0]
    assert len(llm.calls) == before + 3


def reasons(cells):
    return {name: row.reason for name, row in Notebook(cells).run_all().run().progress.rows.items()}


def test_a_library_can_be_trusted(new_process):
    cells = "import flownb, idna\nTRUST\n---\n%%task name\nname = idna.encode('ü.de')"
    doubting, trusting = (cells.replace("TRUST", t) for t in ("", 'flownb.trust_library("idna")'))
    assert 'flownb.trust_library("idna")' in new_process(reasons, doubting)["name"]
    ran = [new_process(run, each, "name")[1] for each in (trusting, trusting, doubting)]
    assert ran == [{"name"}, set(), {"name"}]
    with pytest.raises(flownb.FlowError, match="top-level module"):
        flownb.trust_library("a.b")
    assert not libraries.trusted


def test_a_fingerprint_can_be_registered():
    class Index:
        def __init__(self, version):
            self.version, self.reader = version, (n for n in [version])

    def row(index):
        flow = flownb.Flow()
        flow.task(lambda: index.version, name="look")
        return flow.run().progress.rows["look"]

    assert "flownb.register_fingerprint" in row(Index(1)).reason
    flownb.register_fingerprint(Index, lambda index: index.version)
    assert [row(Index(n)).state for n in (1, 1, 2)] == ["done", "reused", "done"]


def edited_under_every_cell(first):
    cells = ["from lxml import etree", first, "root.append(etree.Element('b'))"]
    book = started(cells).run_all()
    try:
        book.edit("'b'", "'c'")
    except RunStopped:
        return "asked"
    book.execute("print([child.tag for child in root])", "show")
    return book.printed.splitlines()[0]


def test_a_cell_is_executed_again_unasked_only_if_its_library_has_no_way_out(new_process):
    first = "root = etree.Element('a')\nroot.set('k', 'v')"
    assert new_process(edited_under_every_cell, first) == "['c']"
    piped = f"import os\nends = os.pipe()\n{first}"
    assert new_process(edited_under_every_cell, piped) == "['c']"
    with_device = f"import os\nends = os.openpty()\n{first}"
    assert new_process(edited_under_every_cell, with_device) == "asked"


def resumed(cells, divisor):
    """Run the cells, of which the last fails if the divisor is 0."""
    book = Notebook([*cells[:-1], f"{cells[-1]}, 1 / {divisor}"]).run_all()
    with suppress(flownb.RunFailed):
        book.run("--resume")
        return book.show("last")


UNSTORED_ABOVE_A_SETTER = [
    "import pikepdf",
    "%%task make\npdf = pikepdf.new()\npage = pdf.add_blank_page()",
    "%%task normal\npdf.save('a.pdf')",
    "%%task level\npikepdf.settings.set_flate_compression_level(1)",
    "%%task last\npdf.save('b.pdf')\nlast = len(pdf.pages)",
]
IN_A_REGISTRY = [
    "from prometheus_client import REGISTRY, Counter",
    "%%task count\nCounter('jobs', 'done').inc(3)",
    "%%task last\nlast = REGISTRY.get_sample_value('jobs_total')",
]


@pytest.mark.parametrize(
    ("cells", "want"),
    [(UNSTORED_ABOVE_A_SETTER, "(1, 1.0)"), (IN_A_REGISTRY, "(3.0, 1.0)")],
    ids=["above a setter", "in a registry"],
)
def test_a_resumed_run_makes_an_unknown_librarys_state_again(cells, want, new_process):
    assert new_process(resumed, cells, 0) is None
    assert new_process(resumed, cells, 1) == want


def test_a_task_runs_alone_while_its_library_may_capture_what_is_printed(notebook):
    book = notebook(
        "import click\nfrom click.testing import CliRunner\n---\n"
        "%%task mine\nmine = CliRunner().invoke(click.command()(lambda: print('mine'))).output\n"
        "---\n%%task other\nprint('other')"
    )
    book.run()
    rows = book.runs[-1].progress.rows
    assert rows["mine"].spans[-1].end <= rows["other"].spans[0].start
    assert book.show("mine") == repr("mine\n")


def printed_after_each(edits, cells):
    """Run all cells under every-cell, and then only each edited one and the last."""
    book, printed = started(cells).run_all(), []
    for old, new in edits:
        book.edit(old, new)
        try:
            book.execute(cells[-1], f"c{len(cells) - 1}")
            printed.append(book.printed.splitlines()[0])
        except RunStopped:
            printed.append("asked")
            book.execute(cells[-2], f"c{len(cells) - 2}")
    return printed


def test_an_option_set_for_a_block_does_not_call_for_a_restart(new_process):
    cells = [
        "import xarray as xr\ndata = xr.DataArray([1, 2, 3], coords={'n': [1, 2, 3]})",
        "inner = (data + data[:2]).size",
        "with xr.set_options(arithmetic_join='outer'):\n    outer = (data + data[:1]).size",
        "print(inner, outer)",
    ]
    assert new_process(printed_after_each, [("[:2]", "[2:]")], cells) == ["1 3"]


@pytest.mark.parametrize(
    ("effect", "want"), [("", ["000", "00", "0000"]), ("os.system('true')", ["asked"] * 3)]
)
def test_a_cell_that_came_back_from_the_store_asks_only_if_it_reached_outside(
    effect, want, new_process
):
    cells = [
        "import os, bitarray.util",
        "size = 2",
        f"bits = bitarray.util.ones(size)\nbits.invert()\n{effect}",
        "print(bits.to01())",
    ]
    edits = [("= 2", "= 3"), ("= 3", "= 2"), ("= 2", "= 4")]
    assert new_process(printed_after_each, edits, cells) == want


def test_a_logger_still_prints_after_it_was_put_back(kernel):
    one = kernel()
    one.execute("%flow every-cell on", "top")
    cells = [
        "from loguru import logger",
        "logger.info('began')",
        "rows = 1\nlogger.info('loaded {}', rows)",
        "logger.info('before')\nlogger.configure(extra=dict(rows=rows))\nlogger.info('after')",
        "logger.info('kept {}', rows)",
    ]
    for place, text in enumerate(cells):
        one.execute(text, f"c{place}")
    for rows in "231":
        edited = one.execute(cells[2].replace("1", rows), "c2").text("stderr")
        last = one.execute(cells[4], "c4").text("stderr")
        assert "closed file" not in edited + last
        assert f"kept {rows}" in last
