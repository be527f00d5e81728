"""`flownb queue`: looking at work queues, steering them, and working one."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from flownb.cli.common import JSON, SCHEDULER, print_json, print_table, use_scheduler
from flownb.cli.outcome import STATUS, Misuse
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
    return click.argument("name")(_STORE(_URL(JSON(command))))


@contextmanager
def _opened(name: str, **place: Any) -> Iterator["Queue"]:
    """Opening a queue would create it, so a slip in its name is caught first."""
    from flownb.queue.errors import QueueError
    from flownb.queue.queue import Queue

    known = list(Queue.list_all(**place)["name"])
    if name not in known:
        where = "that database" if place["url"] else store_folder(place["store"])
        raise Misuse(f'there is no queue "{name}" in {where}.{suggest(name, known)}')
    try:
        with Queue(name, **place) as opened:
            yield opened
    except QueueError as error:
        raise Misuse(str(error)) if type(error) is QueueError else error from None


def _tell(as_json: bool, data: dict[str, Any], sentence: str) -> None:
    if as_json:
        print_json(data)
    else:
        print(sentence)


@queue.command("list")
@_STORE
@_URL
@JSON
def list_all(as_json: bool, **place: Any) -> None:
    """The queues, with their counts."""
    from flownb.queue.queue import Queue

    print_table(Queue.list_all(**place), as_json, "No queues.")


@queue.command()
@_of_a_queue
@click.option("--by", type=click.Choice(["state", "tag", "status", "batch"]), default="state")
@_TAGS
@_BATCH
def report(by: str, tags: str | None, batch: str | None, as_json: bool, **which: Any) -> None:
    """Counts and work times."""
    with _opened(**which) as opened:
        table = opened.report(by, tags=tags, batch=batch)
    print_table(table.reset_index(drop=table.index.name is None), as_json, "No items.")


@queue.command()
@_of_a_queue
@click.option("--state", multiple=True, help="pending, deferred, locked, completed or failed.")
@click.option("--status", help="The status that your own code gave.")
@_TAGS
@_BATCH
@click.option("--limit", type=click.IntRange(0), metavar="N", help="At most this many.")
@click.option("--offset", type=click.IntRange(0), default=0, metavar="N", help="Skip this many.")
@click.option("--reveal", is_flag=True, help="Show what is encrypted.")
def items(
    name: str, store: str | None, url: str | None, as_json: bool, state: Any, **options: Any
) -> None:
    """One row for each item."""
    with _opened(name, store=store, url=url) as opened:
        table = opened.items(state or None, **options)
    table = table.reset_index(drop=table.index.name is None)
    brief = table.filter("id key state status priority tags attempt error data".split())
    print_table(table if as_json else brief, as_json, "No items.")


@queue.command()
@_of_a_queue
def pause(as_json: bool, **which: Any) -> None:
    """Let no worker claim another item."""
    with _opened(**which) as opened:
        opened.pause()
    _tell(as_json, {"paused": True}, f'Paused "{opened.name}".')


@queue.command()
@_of_a_queue
def resume(as_json: bool, **which: Any) -> None:
    """Let workers claim items again."""
    with _opened(**which) as opened:
        opened.resume()
    _tell(as_json, {"paused": False}, f'Resumed "{opened.name}".')


@queue.command()
@_of_a_queue
@click.argument("ids", nargs=-1, type=int, metavar="[ID]...")
@_TAGS
@_BATCH
@click.option("--restart", is_flag=True, help="Forget their status, and start from the first step.")
def retry(
    name: str, store: str | None, url: str | None, as_json: bool, ids: Any, **options: Any
) -> None:
    """Bring back these failed items, or all."""
    with _opened(name, store=store, url=url) as opened:
        retried = opened.retry(ids or None, **options)
    _tell(as_json, {"retried": retried}, f"Brought back {len(retried):,} failed items.")


@queue.command()
@_of_a_queue
@click.option("--older-than", required=True, metavar="AGE", help="Such as 90d or 12h.")
def purge(older_than: str, as_json: bool, **which: Any) -> None:
    """Delete the items that finished long ago, with their history."""
    with _opened(**which) as opened:
        count = opened.purge(older_than)
    _tell(as_json, {"purged": count}, f"Deleted {count:,} finished items.")


@queue.command()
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
def work(
    name: str, store: str | None, url: str | None, as_json: bool, handler: str, **orders: Any
) -> int:
    """Call a function with each item, and wait for more until stopped."""
    from flownb.cli.screen import Screen
    from flownb.cli.stopping import Stop
    from flownb.queue.shift import TALLY, Orders, Shift

    use_scheduler(orders.pop("scheduler"))
    orders |= {"wait": not orders.pop("until_empty"), "stop_after": orders["stop_after"] or None}
    screen, stop = Screen(sys.stderr if as_json else sys.stdout), Stop()
    with _opened(name, store=store, url=url) as opened:
        shift = Shift(opened, _find(handler), Orders.parse(orders))
        run = Run(shift)
        with stop.heard(store_folder(store), f'the workers of queue "{name}"', screen.refresh):
            stop.serve(run, screen)
            screen.close()
        try:
            worked = shift.conclude(run)
        except RunStopped:
            worked = shift.value(TALLY)
        except RunFailed as error:
            raise FlowError(str(error)) from None
    counts = f"{worked.completed:,} completed, {worked.failed:,} failed, {worked.left:,} left"
    _tell(as_json, asdict(worked), f"{counts}{'; the queue is paused' * worked.paused}.")
    return STATUS[run.state]


def _find(handler: str) -> Any:
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(handler.replace(".py:", ":"))
    except Exception as error:
        raise Misuse(f"cannot load the handler {handler}: {summary(error)}.") from None
