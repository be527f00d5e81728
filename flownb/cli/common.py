"""The options and the kinds of output that several commands share."""

import json
import os
from typing import Any

import click

JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
SCHEDULER = click.option("--scheduler", metavar="ADDRESS", help="The dask lane's cluster.")


def use_scheduler(address: str | None) -> None:
    """Fails now if it cannot be reached. A kernel inherits the address."""
    if address:
        from flownb.lanes import cluster

        os.environ[cluster.ADDRESS] = address
        cluster.connect().close()


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(frame: Any, as_json: bool, when_empty: str) -> None:
    if as_json:
        print_json(json.loads(frame.to_json(orient="records", date_format="iso")))
    elif frame.empty:
        print(when_empty)
    else:
        shown = frame.dropna(axis="columns", how="all").fillna(float("nan"))
        for name in shown.select_dtypes(["datetime", "datetimetz"]):
            shown[name] = shown[name].dt.strftime("%Y-%m-%d %H:%M:%S")
        print(
            shown.to_string(index=False, na_rep="", float_format="{:.2f}".format, max_colwidth=80)
        )
