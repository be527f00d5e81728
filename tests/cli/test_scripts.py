import subprocess
import sys
from pathlib import Path

from distributed import LocalCluster

from tests.cli.command import LOAD, count, data, flownb, notebook, refusal, states

SALES = """
from datetime import date
import flownb

flow = flownb.Flow("sales")

def scaled(n):
    return n * 10

@flow.task
def orders(shop="001", rows=2):
    print(repr(shop), rows)
    return scaled(rows)

@flow.task
def total(orders, day: date = None):
    print(day and day.month)
    return 100 / orders

if __name__ == "__main__":
    print(flow.run().summary())
"""


def test_a_script_shares_its_results_with_python_itself():
    Path("sales.py").write_text(SALES)
    assert states("why", "sales.py") == dict.fromkeys(["orders", "total"], "out of date")
    assert states("run", "sales.py", "orders") == {"orders": "done"}
    said = subprocess.check_output([sys.executable, "sales.py"], text=True)
    assert said.endswith("1 reused, 1 done\n")
    assert flownb("why", "sales.py").stdout == "up to date: orders, total\n"
    assert len(data("history", "sales.py")) == 2
    assert data("clean")["results"] == 2


def test_parameters_take_their_type_from_a_default_or_an_annotation():
    Path("sales.py").write_text(SALES)
    said = flownb("run", "sales.py", "-pshop=007", "-prows=007", "-pday=2027-05-01").stdout
    assert "[orders] '007' 7\n" in said
    assert "[total] 5\n" in said
    assert "Did you mean `shop`?" in refusal("run", "sales.py", "-p", "shp=1")
    assert "Did you mean `total`?" in refusal("run", "sales.py", "totl")
    failed = flownb("run", "sales.py", "-prows=0", "--quiet", status=1).stdout
    assert "return 100 / orders" in failed
    assert "[orders]" not in failed


def test_which_flow_is_meant():
    Path("two.py").write_text(
        "import flownb\na, b = flownb.Flow('a'), flownb.Flow('b')\nb.task(lambda: 1, name='one')"
    )
    assert "two.py:a, two.py:b" in refusal("run", "two.py")
    assert states("run", "two.py:b") == {"one": "done"}


def test_looking_at_a_script_never_runs_its_flow():
    Path("eager.py").write_text(
        "import flownb\nflow = flownb.Flow()\n"
        "flow.task(lambda: open('ran', 'w').write('x'), name='one')\nflow.run()"
    )
    assert "starts a run as it is loaded" in refusal("why", "eager.py")
    assert count("ran") == 0


def test_the_scheduler_option_sends_dask_tasks_to_that_cluster():
    path = notebook(LOAD, "%%task where --on dask\nwhere = os.getpid()", "print('pid', where)")
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        said = flownb("run", path, "--scheduler", cluster.scheduler_address).stdout
        assert f"pid {cluster.workers[0].pid}\n" in said
