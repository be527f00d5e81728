"""`flownb.load`: a stored value of a notebook, a script or a flow."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flownb.cache import history
from flownb.cache.store import Store, open_store
from flownb.db.folder import flow_name, store_folder
from flownb.engine.context import observer, unobserved
from flownb.engine.errors import FlowError
from flownb.flow.flow import Flow
from flownb.flow.options import task_name
from flownb.flow.past_run import Definitions, Values
from flownb.flow.run import UnknownTask
from flownb.tracing import files

_IF_NAMELESS = 'If nbclient ran it, which tells a kernel no name, its flow is "notebook".'


class _Query(NamedTuple):
    name: str
    flow: str | None  # if it is given, the path is that of its store, and not of a file
    run: int | None
    params: dict[str, str] | None


def load(
    source: str | os.PathLike[str] | Flow,
    name: object,
    *,
    run: int | None = None,
    params: Mapping[str, object] | None = None,
) -> Any:
    """Return a task's or a variable's stored value. Nothing is executed.

    It is that of the latest run that succeeded, or of the latest with these `params`, or of the
    `run` of this number, where -1 is the last. A task that loads a value depends on it.
    """
    if run is not None and params is not None:
        raise FlowError("load takes `run` or `params`, not both.")
    flow = source if isinstance(source, Flow) else None
    shown = None if params is None else {n: history.shown(n, v) for n, v in params.items()}
    query = _Query(task_name(name), flow.name if flow else None, run and int(run), shown)
    trace = observer.get()
    with unobserved():
        given = os.path.expanduser(source.folder if isinstance(source, Flow) else source)
        path = trace.locate(given) if trace else os.path.abspath(given)
        how, state = f"{files.LOAD}{json.dumps(query)}", files.MISSING
        try:
            values, place = _find(path, query, flow.definitions_of if flow else None)
            value = values.get(query.name, place)
            state = values.digest(place)
        finally:
            if trace:
                trace.reads[how, path], trace.folder = state, trace.folder or os.getcwd()
    return value


def state_of(how: str, path: str) -> str:
    """Return a digest of what a recorded `load` would give now."""
    try:
        values, place = _find(path, _Query(*json.loads(how.removeprefix(files.LOAD))), None)
    except FlowError:
        return files.MISSING
    return values.digest(place)


def _find(path: str, query: _Query, definitions: Definitions | None) -> tuple[Values, Any]:
    file, title = Path(path), query.flow or files.shown(path)
    file = file if query.flow else file.parent.resolve() / file.name
    beside = store_folder(os.environ.get("FLOWNB_STORE") or file.parent / ".flownb")
    for folder in [file] if query.flow else [beside, store_folder()]:
        if (folder / "results.db").exists():
            store, flow = open_store(folder), query.flow or flow_name(file, folder)
            if runs := history.runs_of(store, flow, or_source=not query.flow):
                break
    else:
        is_there = query.flow or file.exists()
        hint = f" {_IF_NAMELESS}" * (file.suffix == ".ipynb")
        raise FlowError(
            f"{title} has yet to be run.{hint}" if is_there else f"there is no file {title}."
        )
    first, lacking = None, None
    for past in _chosen(store, runs, query, title):  # the latest may have been of other tasks only
        values = Values(store, past, definitions)
        try:
            place = values.place(query.name)
        except UnknownTask as error:
            first = first or error
            continue
        if values.has_result(place) or not past.is_swept:
            return values, place
        lacking = lacking or (values, place)
    if lacking:
        return lacking
    hint = " Run it once more, if it last ran under flownb 0.1." * (not values.names)
    raise UnknownTask(f"{first}{hint}")


def _chosen(
    store: Store, runs: list[history.Past], query: _Query, title: str
) -> list[history.Past]:
    """Return the runs that may be meant, latest first."""
    if query.run is not None:
        return [history.numbered(runs, query.run)]
    done, params = [run for run in reversed(runs) if run.state == "done"], query.params
    if params is None:
        found = [run for run in done if not run.is_swept]
        if not found:
            hint = " Give `params` for a combination of its sweep." * bool(done)
            raise FlowError(f"no ordinary run of {title} has succeeded.{hint}")
        return found
    found = [
        run
        for run in done
        if all(history.is_same(_parameter(store, run, name), text) for name, text in params.items())
        and (params or not run.is_swept)
    ]
    found = [run for run in found if run.params.keys() <= params.keys()] or found
    asked = ", ".join(f"{name}={text}" for name, text in params.items()) or "no parameters"
    if not found:
        raise FlowError(
            f"no run of {title} with {asked} has succeeded. Run it with those, or leave out any "
            "that kept a default which is not a constant in a notebook."
        )
    if other := next((run for run in found if run.params != found[0].params), None):
        differing = {name for name, _ in other.params.items() ^ found[0].params.items()}
        if unnamed := sorted(differing - params.keys()):
            raise FlowError(
                f"{title} has run with {asked} and several `{unnamed[0]}`. Give that too."
            )
    return found


def _parameter(store: Store, run: history.Past, name: str) -> str:
    """Return what a run was given, or else its default, if that is known and not in doubt."""
    if name in run.params:
        return run.params[name]
    binders = (step for step in history.steps(store, run) if name in step.get("names", ()))
    defaults = {step.get("defaults", {}).get(name, "\0") for step in binders}
    return str(defaults.pop()) if len(defaults) == 1 else "\0"
