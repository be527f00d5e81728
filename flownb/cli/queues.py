"""`flownb queue`: looking at work queues, steering them, and working one."""

import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from flownb.cli.common import JSON, SCHEDULER, print_json, print_table, tell, use_scheduler
from flownb.cli.request import STATUS, UsageError
from flownb.cli.stopping import StopListener
from flownb.db.folder import store_folder
from flownb.engine.errors import FlowError, suggest
from flownb.engine.graph import LANES
from flownb.flow.run import Run, RunFailed, RunStopped
from flownb.lanes.job import summary

if TYPE_CHECKING:
    from flownb.queue.queue import Queue

_STORE = click.option("--store", metavar="FOLDER", help="The store, if not this folder's.")
_URL = click.option("--url", envvar="FLOWNB_QUEUE_URL", help="A PostgreSQL database.")
_TAGS = click.option("--tags", metavar="FILTER", help='Such as "+vip;-test".')
_BATCH = click.option("--batch", metavar="NAME", help="Only the items of this add_once.")


@click.group()
def queue() -> None:
    """Look at work queues, steer them, and work one."""


def _of_a_queue(command: Callable[..., Any]) -> Any:
    """Make a command of a function whose first argument is the open queue."""

    @wraps(command)
    def with_queue(name: str, store: str | None, url: str | None, **options: Any) -> Any:
        from flownb.queue.errors import QueueError

        try:
            with _existing(name, store, url) as opened:
                return command(opened, **options)
        except QueueError as error:
            raise UsageError(str(error)) if type(error) is QueueError else error from None

    return queue.command()(click.argument("name")(_STORE(_URL(JSON(with_queue)))))


def _existing(name: str, store: str | None, url: str | None) -> "Queue":
    """Opening a queue would create it, so a slip in its name is caught first."""
    from flownb.queue.queue import Queue
    from flownb.queue.schema import Location, database_name

    if database_name(name) not in Location.of(url, store).database_names():
        known = Queue.list_all(url=url, store=store)["name"]
        where = _where(store, url)
        raise UsageError(f'there is no queue "{name}" in {where}.{suggest(name, known)}')
    return Queue(name, url=url, store=store)


def _where(store: str | None, url: str | None) -> object:
    return "that database" if url else store_folder(store)


def _choosing_items(command: Callable[..., Any]) -> Any:
    states = "pending, deferred, locked, completed or failed."
    for option in (
        click.option("--reveal", is_flag=True, help="Show what is encrypted."),
        _BATCH,
        _TAGS,
        click.option("--status", help="The status that your own code gave."),
        click.option("--state", multiple=True, help=states),
    ):
        command = option(command)
    return command


@queue.command("list")
@_STORE
@_URL
@JSON
def list_all(as_json: bool, **place: Any) -> None:
    """The queues, with their counts."""
    from flownb.queue.queue import Queue

    print_table(Queue.list_all(**place), as_json, f"No queues in {_where(**place)}.")


@_of_a_queue
@click.option("--by", type=click.Choice(["state", "tag", "status", "batch"]), default="state")
@_TAGS
@_BATCH
def report(opened: "Queue", as_json: bool, **options: Any) -> None:
    """Counts and work times."""
    print_table(opened.report(**options).reset_index(), as_json, "No items.")


@_of_a_queue
@_choosing_items
@click.option("--limit", type=click.IntRange(0), metavar="N", help="At most this many.")
@click.option("--offset", type=click.IntRange(0), default=0, metavar="N", help="Skip this many.")
def items(opened: "Queue", as_json: bool, state: Any, **options: Any) -> None:
    """One row for each item."""
    table = opened.items(state or None, **options)
    brief = table.filter("id key state status priority tags attempt error data".split())
    print_table(table if as_json else brief, as_json, "No items.")


@_of_a_queue
@click.argument("item", type=int, required=False, metavar="[ID]")
@click.option("--reveal", is_flag=True, help="Show what is encrypted.")
def history(opened: "Queue", as_json: bool, item: int | None, reveal: bool) -> None:
    """What has happened to one item, or to all."""
    print_table(opened.history(item, reveal=reveal), as_json, "No history.")


@_of_a_queue
@click.argument("file")
@_choosing_items
def export(opened: "Queue", file: str, as_json: bool, state: Any, **options: Any) -> None:
    """Write the items to an .xlsx or .csv file."""
    count = opened.export(file, state or None, **options)
    tell(as_json, {"exported": count}, f"Wrote {count:,} items to {file}.")


@_of_a_queue
def pause(opened: "Queue", as_json: bool) -> None:
    """Let no worker claim another item."""
    opened.pause()
    tell(as_json, {"paused": True}, f'Paused "{opened.name}".')


@_of_a_queue
def resume(opened: "Queue", as_json: bool) -> None:
    """Let workers claim items again."""
    opened.resume()
    tell(as_json, {"paused": False}, f'Resumed "{opened.name}".')


@_of_a_queue
@click.argument("ids", nargs=-1, metavar="[ID]...")
@_TAGS
@_BATCH
@click.option("--key", "keys", multiple=True, help="The failed item with this key.")
@click.option("--restart", is_flag=True, help="Forget their status, and start from the first step.")
def retry(opened: "Queue", as_json: bool, ids: Any, keys: Any, **options: Any) -> None:
    """Bring back the failed items with these ids or keys, or all."""
    if key := next((text for text in ids if not re.fullmatch(r"[1-9][0-9]*", text)), ""):
        raise UsageError(f"{key} is not an item's id. For a key, write --key {key}.")
    ids = [*map(int, ids), *(_failed_with(keys, opened) if keys else ())]
    retried = opened.retry(ids or None, **options)
    named = f", by id: {', '.join(map(str, retried))}" if ids and retried else ""
    tell(as_json, {"retried": retried}, f"Failed items brought back: {len(retried):,}{named}.")


def _failed_with(keys: Iterable[str], opened: "Queue") -> Iterator[int]:
    failed = opened.items("failed", reveal=True)
    parts = (key if isinstance(key, tuple) else [key] for key in failed["key"])
    latest = dict(zip((",".join(map(str, key)) for key in parts), failed["id"], strict=True))
    for key in keys:
        if key not in latest:
            raise UsageError(f'queue "{opened.name}" has no failed item with the key {key}.')
        yield int(latest[key])


@_of_a_queue
@click.option("--older-than", required=True, metavar="AGE", help="Such as 90d or 12h.")
def purge(opened: "Queue", older_than: str, as_json: bool) -> None:
    """Delete the items that finished long ago, with their history."""
    count = opened.purge(older_than)
    tell(as_json, {"purged": count}, f"Deleted {count:,} finished items.")


@_of_a_queue
@click.argument("handler", metavar="MODULE:HANDLER")
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="Items at once.")
@click.option("--on", type=click.Choice(sorted(LANES)), help="The workers' lane.")
@SCHEDULER
@_TAGS
@click.option("--batch", "batch_name", metavar="NAME", help="Only the items of this add_once.")
@click.option("--claim", "batch", type=int, default=1, metavar="N", help="Items taken together.")
@click.option("--stop-after", type=int, default=5, metavar="N", help="Failures in a row; 0: never.")
@click.option("--until-empty", is_flag=True, help="End when nothing is due.")
def work(opened: "Queue", as_json: bool, handler: str, **orders: Any) -> int:
    """Call a function with each item, and wait for more until stopped."""
    from flownb.cli.screen import Screen
    from flownb.queue.errors import Outage, log
    from flownb.queue.pool import MONITOR_TASK, WorkerPool, WorkOptions

    use_scheduler(orders.pop("scheduler"))
    orders |= {"wait": not orders.pop("until_empty"), "stop_after": orders["stop_after"] or None}
    screen = Screen(sys.stderr if as_json else sys.stdout, unnamed=MONITOR_TASK)
    log.setLevel(logging.INFO)  # which tells of each item that fails
    log.addHandler(to_screen := logging.Handler())
    to_screen.emit = lambda record: screen.say(record.getMessage())  # type: ignore[method-assign]
    pool = WorkerPool(opened._storage, _find(handler), WorkOptions.parse(orders))
    run, store = Run(pool), store_folder(click.get_current_context().params["store"])
    stop = StopListener()
    with stop.listening(store, f'the workers of queue "{opened.name}"', screen.refresh):
        stop.serve(run, screen)
        screen.close()
    try:
        worked = pool.result(run)
    except RunStopped:
        worked = pool.value()
    except Outage:
        if as_json:
            print_json(asdict(pool.value()))
        raise
    except RunFailed as error:
        raise FlowError(str(error)) from None
    among = ", of those that match the filter" * bool(orders["tags"] or orders["batch_name"])
    tell(as_json, asdict(worked), f"{worked.summary()}{among}.")
    return STATUS["stopped" if worked.paused and worked.left else run.state]


def _find(handler: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(handler.replace(".py:", ":"))
    except Exception as error:
        raise UsageError(f"cannot load the handler {handler}: {summary(error)}.") from None
