"""A Python file that holds a `Flow`."""

import ast
import inspect
import sys
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from flownb.cells.parameters import Text, convert, listed
from flownb.cli.request import Request, UsageError, as_usage_errors
from flownb.engine.context import CancelScope, run_guard
from flownb.engine.errors import FlowError, suggest
from flownb.flow.flow import Flow
from flownb.flow.options import RunOptions
from flownb.flow.run import RunStopped
from flownb.flow.sweep import Sweep
from flownb.flow.work import Work
from flownb.lanes.job import user_traceback

_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
_EXAMPLES = {
    type(value).__name__.removeprefix("Posix").removeprefix("Windows"): value
    for value in ("", 1, 1.5, True, date(2027, 1, 31), datetime(2027, 1, 31, 9), Path("data"))
}


def load(path: Path, name: str) -> Flow:
    """Return the flow of this variable, else the only one, else `flow`."""
    flows = {key: value for key, value in _execute(path).items() if isinstance(value, Flow)}
    if not flows:
        raise UsageError(f"{path} has no `flownb.Flow` among its top-level variables.")
    if not name and len(set(flows.values())) == 1:
        return next(iter(flows.values()))
    if (name or "flow") not in flows:
        choices = ", ".join(f"{path}:{key}" for key in flows)
        raise UsageError(f"say which flow is meant: {choices}.")
    return flows[name or "flow"]


def _execute(path: Path) -> dict[str, Any]:
    """Execute it as `__main__`, to share results with `python FILE`, but without its main block."""

    def refuse() -> None:
        raise UsageError(
            f'{path} starts a run as it is loaded. Put that under `if __name__ == "__main__":`.'
        )

    module = ModuleType("__main__")
    module.__file__ = str(path.absolute())
    sys.modules["__main__"], sys.argv = module, [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    guard = run_guard.set(refuse)
    try:
        tree = ast.parse(path.read_bytes(), module.__file__)
        for statement in tree.body:
            if isinstance(statement, ast.If) and ast.unparse(statement.test) in _GUARDS:
                statement.body = [ast.copy_location(ast.Pass(), statement)]
        exec(compile(tree, module.__file__, "exec", dont_inherit=True), vars(module))
    except FlowError:
        raise
    except Exception as error:
        raise FlowError(f"cannot load {path}:\n{user_traceback(error).rstrip()}") from None
    finally:
        run_guard.reset(guard)
    return vars(module)


@as_usage_errors()
def work_for(flow: Flow, request: Request) -> Work:
    params = {
        name: convert(name, Text(text), _default(flow, name))
        for name, text in request.params.items()
    }
    work = flow.work(request.tasks, RunOptions.parse({**request.options, "params": params}))
    for name in request.tasks:
        if name not in flow.tasks:
            raise FlowError(f'there is no task "{name}".{suggest(name, flow.tasks)}')
    return work


@as_usage_errors()
def sweep(flow: Flow, request: Request, stop: CancelScope) -> Any:
    """Return the table, or None if it was stopped."""
    params = {
        name: [convert(name, each, _default(flow, name)) for each in listed(Text(text))]
        for name, text in request.params.items()
    }
    found = Sweep(flow.name, params)
    found.stop = stop
    with suppress(RunStopped):
        flow.run_sweep(found, request.tasks, RunOptions.parse(request.options))
        return found.table()
    return None


def _default(flow: Flow, name: str) -> object:
    """Return the parameter's default in some task, else a value of its annotated type."""
    for task in flow.tasks.values():
        if name in task.defaults or name in task.inputs:
            with suppress(ValueError, KeyError):
                parameter = inspect.signature(task.fn).parameters[name]
                if parameter.default is not parameter.empty and parameter.default is not None:
                    return parameter.default
                annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
                return _EXAMPLES[annotation]
    return None
