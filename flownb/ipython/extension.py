"""`%load_ext flownb`, and undoing it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from IPython.core.magic import no_var_expand

from flownb.engine.context import unobserved
from flownb.engine.errors import FlowError
from flownb.flow import interrupts
from flownb.ipython import arguments, completion
from flownb.ipython.hooks import ShellHooks
from flownb.ipython.magics import Commands, briefly
from flownb.ipython.session import Session
from flownb.tracing.output import shell as running_shell

if TYPE_CHECKING:
    from flownb.cells.flow import CellFlow

_loaded: dict[int, tuple[Session, ShellHooks, Any]] = {}  # by shell


def load_ipython_extension(shell: Any, kind: type[Session] = Session) -> None:
    if id(shell) in _loaded:
        return
    session = kind(shell)
    commands = Commands(session)

    @no_var_expand
    def task(line: str, cell: str) -> None:
        with _as_magic():
            session.declare(line, cell)

    @no_var_expand
    def flow(line: str) -> Any:
        with _as_magic():
            return commands(line)

    task.__doc__, flow.__doc__ = arguments.TASK.argparse.format_help(), arguments.overview()
    shell.register_magic_function(task, "cell")
    shell.register_magic_function(flow, "line")
    hooks, matcher = ShellHooks(session), completion.matcher(session.notebook)
    hooks.install()
    shell.Completer.custom_matchers.append(matcher)
    _loaded[id(shell)] = (session, hooks, matcher)


@contextmanager
def _as_magic() -> Iterator[None]:
    try:
        with interrupts.held(), unobserved():  # the store's files are not the calling cell's doing
            yield
    except FlowError as error:
        raise briefly(error) from None


def unload_ipython_extension(shell: Any) -> None:
    session, hooks, matcher = _loaded.pop(id(shell))
    hooks.remove()
    if work := session.active:
        work.driver.stop(now=True)
        work.driver.closed.wait()
    with session.notebook.lock:  # nobody will load a value on demand any more
        session.notebook.namespace.load(session.notebook.namespace.published)
    if processes := sys.modules.get("flownb.lanes.processes"):
        processes.reap_idle()
    session.close()
    shell.Completer.custom_matchers.remove(matcher)
    for kind, name in (("cell", "task"), ("line", "flow")):
        del shell.magics_manager.magics[kind][name]
        vars(shell.magics_manager.user_magics).pop(name, None)


def current_session() -> Session:
    if id(running_shell()) not in _loaded:
        raise FlowError(
            "there is no notebook flow here. In a notebook, run `%load_ext flownb` first."
        )
    return _loaded[id(running_shell())][0]


def current_flow() -> "CellFlow":
    """Return the flow that the notebook's task cells belong to."""
    return current_session().flow()
