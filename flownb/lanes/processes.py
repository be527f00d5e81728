"""The process lane: reusable workers, each with a pipe of its own so that it can die alone."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from contextvars import Context
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from flownb.engine.context import current
from flownb.engine.errors import FlowError
from flownb.engine.events import Event, Started
from flownb.lanes import shipping
from flownb.lanes.job import Job, user_traceback
from flownb.lanes.local_modules import load_same_code, local_code
from flownb.lanes.threads import pool
from flownb.values.pickling import pack

_STOP = "stop"

Surroundings = tuple[str, list[str], dict[str, str], dict[str, str]]
"""Working folder, `sys.path`, environment, and the digests of the local modules in use."""


class Worker:
    def __init__(self) -> None:
        from loky.backend import get_context

        context = get_context("loky")
        self._pipe, theirs = context.Pipe()
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(theirs, their_lifeline))
        self._sending = threading.Lock()
        self._surroundings: object = None
        self.code: dict[str, str] = {}
        self.job: Job | None = None
        with theirs, their_lifeline, _starting:
            if _exiting.is_set():
                raise FlowError("no process can be started, as Python is exiting.")
            _start_deaf(self._process)
            _workers.add(self)

    def run(self, job: Job, order: shipping.Order, code: dict[str, str]) -> shipping.Outcome:
        self.code |= code
        # The raw environment, because decoding all of it would cost more than an empty task.
        seen = (os.getcwd(), sys.path[:], dict(vars(os.environ)["_data"]), code)
        news = None if seen == self._surroundings else (*seen[:2], dict(os.environ), code)
        self._surroundings = seen
        self.send((order, news))
        self.job = job
        if job.host.stopping:
            self.send(_STOP)
        while isinstance(message := self._pipe.recv(), Event):
            message.time = job.host.now()
            if isinstance(message, Started):
                job.begin(message.where)
            elif not job.over:
                job.host.post(message)
        self.job = None
        return message  # type: ignore[no-any-return]

    def send(self, message: object) -> None:
        with self._sending:
            self._pipe.send(message)

    def alive(self) -> bool:
        return bool(self._process.is_alive())

    def kill(self) -> None:
        if self.alive():
            kill_with_children(self._process.pid)

    def bury(self) -> str:
        """Make sure that it is gone, and say how it went."""
        self._process.join(0.5 if self.job else 0)
        self.kill()
        self._process.join()
        self._pipe.close()
        self._lifeline.close()
        _workers.discard(self)
        code = self._process.exitcode
        if code is None:  # another thread is collecting it just now
            return "killed"
        return f"exit status {code}" if code >= 0 else f"killed by {signal.Signals(-code).name}"


_workers: set[Worker] = set()
_idle: list[Worker] = []
_starting = threading.Lock()
_exiting = threading.Event()


def submit(job: Job, context: Context) -> None:
    pool.submit(lambda: _run(job))


def request_stop(host: object) -> None:
    """Let the tasks of this run see `stop_requested()`."""
    for worker in list(_workers):
        if worker.job is not None and worker.job.host is host:
            with suppress(OSError):
                worker.send(_STOP)


def _run(job: Job) -> None:
    try:
        order, copied = shipping.prepare(job)
        code = local_code(job.modules)
        worker = _take_worker(code)
        job.kill = worker.kill
        try:
            if job.over:
                raise EOFError
            outcome = worker.run(job, order, code)
        except (EOFError, OSError):
            raise FlowError(f'the process running "{job.task}" died: {worker.bury()}') from None
        except BaseException:  # it is in mid-conversation, and so of no more use
            worker.bury()
            raise
        finally:
            job.kill = None
        if job.over:  # a kill may still be on its way
            worker.bury()
        else:
            _idle.append(worker)
        shipping.settle(job, outcome, copied)
    except BaseException as error:
        job.error = error
    job.host.finished(job)


def _take_worker(code: dict[str, str]) -> Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return Worker()
        if worker.alive() and all(worker.code.get(m, d) == d for m, d in code.items()):
            return worker
        worker.bury()


def kill_with_children(pid: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        elif os.getpgid(pid) == pid:
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGKILL)


def dismiss_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().bury()


def _shut_down() -> None:
    with _starting:  # or a background run could start another
        _exiting.set()
    for worker in list(_workers):
        worker.kill()
    dismiss_idle()


def _disown_workers() -> None:
    """In a forked child, they are the parent's."""
    global _starting
    _starting = threading.Lock()
    _workers.clear()
    _idle.clear()


def _start_deaf(process: Any) -> None:
    """Until it has left the kernel's process group, a worker would die of the kernel's Ctrl-C."""
    if sys.platform == "win32":
        process.start()
    else:
        resource_tracker.ensure_running()  # now, as it would lift the block
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(pipe: Connection, lifeline: Connection) -> None:
    if sys.platform != "win32":
        os.setsid()  # an interrupt meant for the kernel must not reach its workers
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # drops one that came before now
        signal.signal(signal.SIGINT, usual)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.register_at_fork(after_in_child=lambda: _leave_run(pipe))
    die_with(lifeline)
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, orders), daemon=True).start()
    surroundings: Surroundings | None = None
    variables, adopted = vars(os.environ)["_data"], None
    while True:
        host, order, news = orders.get()
        surroundings = news or surroundings
        assert surroundings is not None
        try:
            _adopt(surroundings, news is not None or variables != adopted)
            adopted = dict(variables)
        except Exception as error:
            pipe.send(shipping.Outcome(pack(error), user_traceback(error), 0.0, False))
            continue
        pipe.send(shipping.carry_out(order, host))
        del order


def die_with(lifeline: Any) -> None:
    """Have Linux kill this group when the parent goes, even if a task never frees the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _leave_run(pipe: Connection) -> None:
    """A task's forked child must neither write to the pipe nor hide that the worker has died."""
    current.set(None)
    pipe.close()


def _listen(pipe: Connection, orders: SimpleQueue[Any]) -> None:
    host = shipping.RemoteHost(pipe.send)
    with suppress(EOFError, OSError):
        while True:
            message = pipe.recv()
            if message == _STOP:
                host.stopping = True
            else:
                host = shipping.RemoteHost(pipe.send)
                orders.put((host, *message))
            del message
    kill_with_children(os.getpid())  # the parent has gone


def _adopt(surroundings: Surroundings, environment_differs: bool) -> None:
    folder, sys.path[:], environment, code = surroundings
    os.chdir(folder)
    if environment_differs:
        os.environ.clear()
        os.environ.update(environment, MPLBACKEND="agg")
    load_same_code(code)


# Runs before multiprocessing's own handler, which would wait for the workers for ever.
atexit.register(_shut_down)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_workers)
