"""Runs one of each kind of task in the working folder, and prints the stored keys as JSON."""

import json
import os
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

import flownb

RATES = {"a": 1.5, "b": None}
flow = flownb.Flow("functions")


class Order:
    def __init__(self, size):
        self.size = size


def twice(n):
    return 2 * n


@flow.task
def orders(count):
    return [Order(twice(n)) for n in range(count)]


@flow.task(each="orders")
def sizes(orders):
    return orders.size + len(RATES)


@flow.task
async def total(sizes, count):
    return sum(sizes) / count


@dataclass
class Numbers(flownb.Task):
    last: int = 3

    def output(self):
        return flownb.LocalFileTarget("numbers.txt")

    def run(self):
        with self.output().open("w") as file:
            file.write(str(self.last))


CELLS = [
    "%load_ext flownb",
    "import decimal, random\ndef half(n): return n / 2",
    "%%task rows\nrows = [{'n': n} for n in range(2)]\nfirst = rows[0]",
    "%%task changed\nrows[0]['n'] = first['n'] + 5",
    "%%task halves --each row in rows\nhalf(row['n'])",
    "decimal.getcontext().prec = 3\nrandom.seed(1)",
    "%%task drawn\ndrawn = decimal.Decimal(random.random()) + len(halves)",
    "%flow run",
]

if __name__ == "__main__":
    flow.run(params={"count": 2})
    flownb.run(Numbers())
    shell = InteractiveShell.instance()
    for cell in CELLS:
        shell.run_cell(cell).raise_error()
    db = sqlite3.connect(Path(os.environ["FLOWNB_STORE"], "results.db"))
    print(json.dumps(sorted(map(" ".join, db.execute("select task, key from results")))))
