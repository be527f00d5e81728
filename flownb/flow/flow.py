"""`Flow`: a named set of tasks, and the ways to run it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from flownb.cache import cleaning, history
from flownb.cache.store import open_store
from flownb.db.folder import store_folder
from flownb.engine import events as ev
from flownb.engine.errors import FlowError
from flownb.flow import interrupts
from flownb.flow import run as runs
from flownb.flow.cached_work import CachedWork
from flownb.flow.displayable import Displayable
from flownb.flow.function_keys import FunctionKeys
from flownb.flow.function_sweep import FunctionSweep
from flownb.flow.functions import FunctionTask, FunctionWork, declare
from flownb.flow.options import NO_OPTIONS, Options, RunOptions, parse_keep, task_name
from flownb.flow.past_run import PastRun
from flownb.flow.run import Run
from flownb.flow.runnable import tokens_for
from flownb.flow.sweep import Sweep
from flownb.flow.why import Why, explain
from flownb.flow.work import Work
from flownb.tracing.output import shell

if TYPE_CHECKING:
    import pandas as pd

F = TypeVar("F", bound=Callable[..., Any])


class Flow(Displayable):
    """A workflow. `store=None` keeps and checks nothing; `keep` is its tasks' default."""

    def __init__(
        self,
        name: str = "flow",
        *,
        store: str | os.PathLike[str] | None = "",
        keep: str | float | None = None,
    ) -> None:
        self.name = name
        self.store = store
        self.keep = None if keep is None else parse_keep(keep)
        self.tasks: dict[str, FunctionTask] = {}
        self._shell = shell()
        self._declared_in: dict[str, object] = {}  # by task: what the cell before it gave

    @overload
    def task(self, fn: F, /, **options: Any) -> F: ...
    @overload
    def task(self, /, **options: Any) -> Callable[[F], F]: ...
    def task(
        self,
        fn: Any = None,
        /,
        *,
        name: str | None = None,
        needs: Iterable[object] | None = None,
        on: str | None = None,
        **options: Any,
    ) -> Any:
        """Add a function as a task, directly or as a decorator. Returns the function.

        Each of its parameters names another task or a key of a run's `params`, unless `needs`
        lists what to pass by position. The other keywords are the options of `%%task`.
        """
        if fn is None:
            return partial(self.task, name=name, needs=needs, on=on, **options)
        if not callable(fn):
            raise FlowError(f'a task is a function, not {fn!r}. To name one, write name="…".')
        name = name or task_name(fn)
        old = self.tasks.get(name)
        if old is not None and not self._redefines(fn, old):
            raise FlowError(f'flow "{self.name}" already has a task "{name}". Give one a new name.')
        if needs is not None:
            needs = (needs,) if type(needs) is str else tuple(needs)
            for need in needs:
                if type(need) is not str:
                    needs = tuple(map(task_name, needs))
                    break
        parsed = Options.parse({"on": on, **options}) if options else NO_OPTIONS
        position = old.position if old else len(self.tasks)
        self.tasks[name] = declare(fn, name, position, on and _lane(on), needs, parsed)  # type: ignore[arg-type]
        if self._shell is not None:
            self._declared_in[name] = self._shell.last_execution_result
        return fn

    def _redefines(self, fn: Callable[..., Any], old: FunctionTask) -> bool:
        """Whether a notebook is executing the cell that declared this task once more."""
        return (
            self._shell is not None
            and self._declared_in[old.name] is not self._shell.last_execution_result
            and getattr(fn, "__qualname__", None) == getattr(old.fn, "__qualname__", None)
        )

    def run(self, *tasks: object, **options: Any) -> Run:
        """Bring the named tasks, or all, up to date. Raises `RunFailed` or `RunStopped`.

        The keywords are `params`, `workers`, `force`, `adopt`, `fail_fast`, `resume` and `reuse`.
        """
        return runs.run_here(self._work(tasks, options))

    def start(self, *tasks: object, **options: Any) -> Run:
        """Start a run in the background, and return it at once."""
        return runs.run_in_background(self._work(tasks, options))

    async def run_async(self, *tasks: object, **options: Any) -> Run:
        """Run as `run` does, with async tasks on the caller's event loop."""
        return await runs.run_on_loop(self._work(tasks, options))

    def preview(self, *tasks: object, **options: Any) -> list[ev.Event]:
        """Return the plan as events, with what is up to date and why the rest would run."""
        return self._work(tasks, options).preview()

    def _work(self, tasks: Sequence[object], options: dict[str, Any]) -> Work:
        with interrupts.held():  # it takes the store's lock
            return self.work([task_name(task) for task in tasks], RunOptions.parse(options))

    def work(self, wanted: Sequence[str], options: RunOptions) -> Work:
        return self._work_of(self.tasks, wanted, options)

    def _work_of(
        self, tasks: Mapping[str, FunctionTask], wanted: Sequence[str], options: RunOptions
    ) -> Work:
        if self.store is None or not options.reuse:
            return FunctionWork(self.name, options, tasks, wanted)
        return CachedWork(self.name, options, tasks, wanted, self.folder, self.keep)

    def sweep(self, *tasks: object, params: Mapping[str, Any], **options: Any) -> "pd.DataFrame":
        """Run every combination of the values in `params`, and return a table with a row for each.

        It has a column for each parameter and each named task, or else for each last task that a
        parameter reaches, and one for the error of a combination that failed.
        """
        sweep = Sweep(self.name, params)
        self.run_sweep(sweep, [task_name(task) for task in tasks], RunOptions.parse(options))
        return sweep.table()

    def run_sweep(self, sweep: Sweep, wanted: Sequence[str], options: RunOptions) -> None:
        FunctionSweep(sweep, self.tasks, wanted, options).run(self._work_of)

    def definitions_of(self, task: str) -> Mapping[Any, Any]:
        """Return the classes and functions that a task's stored value may refer to."""
        keys, tasks = FunctionKeys(), self.tasks
        reached = [task] if task in tasks else []
        for name in reached:  # grows
            reached += [other for other in tasks[name].inputs if other in tasks.keys() - reached]
        return tokens_for([d for name in reached for d in keys.key(tasks[name]).definitions])[1]

    def why(self, *tasks: object, **options: Any) -> Why:
        """Say what a run would do, each task with the chain to its root cause. Nothing runs."""
        return explain(self.preview(*tasks, **options), [task_name(task) for task in tasks])

    def history(self, run: int | None = None) -> Any:
        """Return a table of earlier runs, or one by its number, whose `[task]` is a value."""
        store = open_store(self.folder)
        if run is None:
            return history.table(store, [self.name])
        past = history.numbered(history.runs_of(store, self.name), int(run))
        return PastRun(store, past, self.definitions_of)

    def clean(self, *tasks: object) -> tuple[int, int]:
        """Free stored results. Returns how many went, and their size in bytes."""
        return cleaning.clean(
            open_store(self.folder), self.name, [task_name(task) for task in tasks]
        )

    @property
    def folder(self) -> Path:
        if self.store is None:
            raise FlowError(f'flow "{self.name}" has store=None, so nothing is kept.')
        return store_folder(self.store, is_in_use=self._has_run_in)

    def _has_run_in(self, folder: Path) -> bool:
        query = "select 1 from runs where flow = ? limit 1"
        return (folder / "results.db").exists() and bool(open_store(folder).sql(query, self.name))

    def __repr__(self) -> str:
        return f"<Flow {self.name!r}: {len(self.tasks)} tasks>"


@lru_cache(maxsize=8)
def _lane(name: str) -> str | None:
    return Options.parse({"on": name}).on
