"""The `flownb` command. What is slow to import is imported by the command that needs it."""

import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flownb import __version__
from flownb.cache import cleaning
from flownb.cache import history as run_history
from flownb.cache.store import open_store
from flownb.cli import notebook_file
from flownb.cli.common import JSON, SCHEDULER, print_json, print_table, tell, use_scheduler
from flownb.cli.queues import queue
from flownb.cli.request import STATUS, Request, UsageError
from flownb.cli.source_file import SourceFile
from flownb.cli.stopping import StopListener
from flownb.db.folder import store_folder
from flownb.engine.errors import FlowError
from flownb.engine.graph import AUTO, LANES
from flownb.flow import stop_file
from flownb.flow.progress import Progress
from flownb.flow.run import Run
from flownb.flow.why import explain
from flownb.values import secrets

if TYPE_CHECKING:
    from flownb.cli.execution import Execution
    from flownb.cli.screen import Screen

_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_CONNECT = click.option(
    "--connect", is_flag=True, help="Let plain cells reach databases and servers."
)


def _flow_arguments(command: Callable[..., Any]) -> Any:
    """Add the arguments that say which flow is meant, and which of its tasks."""
    for decorator in (
        click.option("--kernel", metavar="NAME", help="Use this kernel, not the notebook's own."),
        click.option("--every-cell", is_flag=True, help="Treat each code cell as a task."),
        click.option("-p", "params", metavar="NAME=VALUE", multiple=True, help="Set a parameter."),
        click.argument("tasks", nargs=-1, metavar="[TASK]..."),
        click.argument("file"),
    ):
        command = decorator(command)
    return command


def _request(file: str, params: tuple[str, ...], **rest: Any) -> tuple[SourceFile, Request]:
    source_file, request = SourceFile(file), Request(**rest)
    for text in params:
        name, equals, value = text.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"-p takes NAME=VALUE, not {text!r}.")
        request.params[name] = value
    secrets.note_parameters(request.params)
    for name in ("every_cell", "until", "kernel", "connect") if source_file.is_script else ():
        if getattr(request, name):
            raise UsageError(f"--{name.replace('_', '-')} applies to notebooks only.")
    return source_file, request


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="flownb %(version)s")
def cli() -> None:
    """Run notebooks and flows unattended.

    Exit status: 0 done, 1 failed, 2 wrong usage, 3 stopped.
    """


@cli.command()
@_flow_arguments
@click.option("--output", type=_NEW_FILE, help="Write the executed notebook, even on a failure.")
@click.option("--report", type=_NEW_FILE, help="Write graph, timeline and outputs as one page.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Threads at most (32).")
@click.option("--sequential", is_flag=True, help="One task at a time.")
@click.option("--force", is_flag=True, help="Redo the named tasks, or all.")
@click.option("--adopt", is_flag=True, help="Keep their stored items, whatever has changed.")
@click.option("--fail-fast", is_flag=True, help="Cancel the rest at the first failure.")
@click.option("--until", metavar="EXPR", help="Cancel the rest once this is true.")
@click.option("--resume", is_flag=True, help="Continue the unfinished run, however old.")
@click.option("--fresh", is_flag=True, help="Do not continue an unfinished run.")
@click.option(
    "--on", type=click.Choice([AUTO, *sorted(LANES)]), help="Put every task in this lane."
)
@SCHEDULER
@click.option("-q", "--quiet", is_flag=True, help="Print nothing unless something goes wrong.")
@JSON
def run(output: Path | None, report: Path | None, quiet: bool, as_json: bool, **given: Any) -> int:
    """Bring a notebook's or a Python file's tasks up to date."""
    from flownb.cli.screen import Screen

    scheduler, options = given.pop("scheduler"), _run_options(given)
    source_file, request = _request(**given, options=options)
    if output and source_file.is_script:
        raise UsageError("--output applies to notebooks only.")
    source_file.check_destinations(output, report)
    screen, stop = Screen(sys.stderr if as_json else sys.stdout, quiet=quiet), StopListener()
    source, store = source_file.load(), source_file.stop_file_store()
    use_scheduler(scheduler)
    with stop.listening(store, source_file.location, screen.refresh):
        execution = _execute(source, request, screen, stop)
        screen.sum_up()
        if output:
            source.write(output)
        if report:
            from flownb.cli.report import write

            write(report, screen, request.params, execution, store)
    if as_json:
        print_json(screen.items.as_data())
    return STATUS[screen.progress.state]


def _execute(
    source: Any, request: Request, screen: "Screen", stop: StopListener
) -> "Execution | None":
    with closing(screen):
        if isinstance(source, notebook_file.NotebookFile):
            from flownb.cli.execution import Execution

            execution = Execution(source, request)
            execution.run(screen, stop)
            return execution
        from flownb.cli import scripts
        from flownb.queue.listeners import listen

        listen(screen.warn, screen.items.add_work)
        stop.serve(Run(scripts.work_for(source, request)), screen)
    return None


def _run_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take the options of a run out of `given`."""
    for one, other in (("sequential", "workers"), ("resume", "fresh")):
        if given[one] and given[other]:
            raise UsageError(f"give --{one} or --{other}, not both.")
    names = ("workers", "force", "adopt", "fail_fast", "resume", "on")
    taken = {name: given.pop(name) for name in names}
    options = {name: value for name, value in taken.items() if value}
    options |= {"watched": True} if os.isatty(0) else {}
    options |= {"workers": 1} if given.pop("sequential") else {}
    return options | ({"resume": False} if given.pop("fresh") else {})


@cli.command()
@_flow_arguments
@click.option("--sequential", is_flag=True, help="One task at a time.")
@click.option("--fresh", is_flag=True, help="Do not continue an unfinished sweep.")
@JSON
def sweep(sequential: bool, fresh: bool, as_json: bool, **given: Any) -> int:
    """Run every combination of the values in each -p NAME=A,B, and print a row for each."""
    from flownb.cli import scripts
    from flownb.cli.screen import Screen

    options: dict[str, Any] = {"workers": 1} if sequential else {}
    options |= {"resume": False} if fresh else {}
    source_file, request = _request(**given, options=options, sweep=True)
    if not request.params:
        raise UsageError("a sweep needs parameters, such as -p depth=2,4,8.")
    screen, stop = Screen(sys.stderr, quiet=True), StopListener()
    with stop.listening(source_file.stop_file_store(), source_file.location, screen.refresh):
        if source_file.is_script:
            table = scripts.sweep(source_file.load(), request, stop.scope)
        else:
            execution = _execute(source_file.load(), request, screen, stop)
            table = execution and execution.table
    if table is None:
        cause = " ".join(["the sweep did not end.", *screen.progress.notes])
        return _complain(cause, "stopped" if stop.asked else "failed")
    print_table(table, as_json, "", ".6g")
    return STATUS["failed" if table.iloc[:, -1].notna().any() else "done"]


@cli.command()
@_flow_arguments
@_CONNECT
@JSON
def why(as_json: bool, **given: Any) -> None:
    """Say what a run would do, and why. No task runs."""
    from flownb.cli.screen import as_data

    source_file, request = _request(**given)
    events = source_file.preview(request)
    if as_json:
        print_json(as_data(Progress(events)))
    else:
        print(explain(events, request.tasks))


@cli.command()
@_flow_arguments
@_CONNECT
@click.option("-o", "--output", type=_NEW_FILE, help="A file that ends in .svg, .png or .dot.")
@click.option("--format", "kind", type=click.Choice(["text", "svg", "png", "dot"]))
@JSON
def graph(output: Path | None, kind: str | None, as_json: bool, **given: Any) -> None:
    """Draw the flow, with what is out of date. No task runs."""
    from flownb.cli.screen import as_data
    from flownb.views import graph as drawing
    from flownb.views import text

    ways: dict[str, Callable[[Progress], str | bytes]] = {
        "text": lambda progress: text.graph(progress) + "\n",
        "svg": drawing.svg,
        "png": drawing.png,
        "dot": drawing.dot,
    }
    source_file, request = _request(**given)
    kind = kind or (output.suffix[1:].lower() if output else "text")
    if kind not in ways:
        raise UsageError(f"cannot tell a format from {output}. End it in .svg, .png or .dot.")
    source_file.check_destinations(output)
    progress = Progress(source_file.preview(request))
    if output or not as_json:
        try:
            drawn = ways[kind](progress)
        except drawing.NotDrawn as error:  # type: ignore[attr-defined]
            raise FlowError(f"{error} --format dot has no limit.") from None
        data = drawn.encode() if isinstance(drawn, str) else drawn
        (output.write_bytes if output else sys.stdout.buffer.write)(data)
    if as_json:
        print_json(as_data(progress))


def _store_and_flows(file: str | None) -> tuple[Any, list[Any]]:
    folder, flows = SourceFile(file).store_and_flows() if file else (store_folder(), [None])
    return open_store(folder) if folder.is_dir() else None, flows


@cli.command()
@click.argument("file", required=False)
@click.option("--run", "number", type=int, metavar="N", help="Show this run; -1 is the last.")
@JSON
def history(file: str | None, number: int | None, as_json: bool) -> None:
    """List the earlier runs of a file's flow, or all in this folder's store."""
    import pandas as pd

    from flownb.cli.screen import as_data
    from flownb.views import text

    store, flows = _store_and_flows(file)
    runs = run_history.table(store, flows if file else None) if store else pd.DataFrame()
    if number is None:
        runs = runs if as_json else runs.round({"seconds": 2})
        return print_table(runs.reset_index(), as_json, "No runs yet.", ".6g")
    past = [run for flow in set(runs.get("flow", ())) for run in run_history.runs_of(store, flow)]
    try:
        progress = Progress(run_history.events(store, run_history.numbered(sorted(past), number)))
    except FlowError as error:
        raise UsageError(f"{error} Leave out --run to see the runs' numbers.") from None
    return print_json(as_data(progress)) if as_json else print(text.timings(progress))


@cli.command()
@click.argument("file", required=False)
@click.argument("tasks", nargs=-1, metavar="[TASK]...")
@JSON
def clean(file: str | None, tasks: tuple[str, ...], as_json: bool) -> None:
    """Free the stored results of a file's flow, or all in this folder's store."""
    store, flows = _store_and_flows(file)
    freed = [cleaning.clean(store, flow, tasks) for flow in flows] if store else []
    count, size = sum(count for count, _ in freed), sum(size for _, size in freed)
    said = f"Freed {count:,} stored results ({size / 1e6:,.1f} MB)."
    tell(as_json, {"results": count, "bytes": size}, said)


@cli.command()
@click.argument("file", required=False)
@click.option("--now", is_flag=True, help="Stop immediately.")
@click.option("--wait", is_flag=True, help="Return only when it has ended.")
@JSON
def stop(file: str | None, now: bool, wait: bool, as_json: bool) -> None:
    """Stop a file's run, or every run and queue worker that uses this folder's store."""
    source_file = SourceFile(file) if file else None
    store = source_file.stop_file_store() if source_file else store_folder()
    runs = {
        box: card
        for box, card in stop_file.listening(store).items()
        if not source_file or notebook_file.locate(Path(card["subject"])) == source_file.location
    }
    for box in runs:
        stop_file.ask_to_stop(box, now=now)
    while wait and any(map(stop_file.is_open, runs)):
        time.sleep(0.05)
    said = [
        f"Asked {card['subject']} (process {card['pid']} on {card['host']}) to stop{' now' * now}."
        for card in runs.values()
    ]
    nothing = f"Nothing is running with the store {store}."
    tell(as_json, list(runs.values()), "\n".join(said) or nothing)


cli.add_command(queue)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = cli(prog_name="flownb", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = STATUS["misused"]
    except click.ClickException as error:
        status = _complain(" ".join(error.format_message().split()), "misused")
    except click.Abort:
        status = _complain("interrupted.", "stopped")
    except (FlowError, OSError) as error:
        status = _complain(error, "misused" if isinstance(error, UsageError) else "failed")
    sys.exit(status)


def _complain(cause: object, state: str) -> int:
    print(f"flownb: {cause}", file=sys.stderr)
    return STATUS[state]
