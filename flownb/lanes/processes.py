"""The process lane: reusable workers, each with a pipe of its own so that it can die alone."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from contextvars import Context
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from flownb.engine.context import current
from flownb.engine.errors import FlowError
from flownb.engine.events import Event, Started
from flownb.lanes import remote
from flownb.lanes.job import Job, WorkerDied
from flownb.lanes.local_modules import load_same_code, local_code
from flownb.lanes.threads import pool

_STOP = "stop"

Environment = tuple[str, list[str], dict[str, str], dict[str, str]]
"""The working folder, `sys.path`, `os.environ`, and the digests of the local modules in use."""


class WorkerProcess:
    def __init__(self) -> None:
        from loky.backend import get_context

        context = get_context("loky")
        self._pipe, theirs = context.Pipe()
        their_lifeline, self._lifeline = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(theirs, their_lifeline))
        self._sending = threading.Lock()
        self._environment: object = None
        self.code: dict[str, str] = {}
        self.imported: set[str] = set()  # by `warm`
        self.job: Job | None = None
        with theirs, their_lifeline, _starting:
            if _exiting.is_set():
                raise FlowError("no process can be started, as Python is exiting.")
            _start_with_sigint_blocked(self._process)
            _workers.add(self)

    def run(self, job: Job, call: remote.RemoteCall, code: dict[str, str]) -> remote.RemoteOutcome:
        self.code |= code
        # The raw environment, because decoding all of it would cost more than an empty task.
        seen = (os.getcwd(), sys.path[:], dict(vars(os.environ)["_data"]), code)
        update = None if seen == self._environment else (*seen[:2], dict(os.environ), code)
        self._environment = seen
        self.send((call, update))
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

    def reap(self) -> str:
        """End the process if it still lives, and return how it exited."""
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


_workers: set[WorkerProcess] = set()
_idle: list[WorkerProcess] = []
_starting, _warming = threading.Lock(), threading.Lock()
_exiting = threading.Event()


def submit(job: Job, context: Context) -> None:
    pool.submit(partial(_run, job))


def is_warm(modules: Collection[str], *, may_warm: bool) -> bool:
    """Whether the next job will find these modules imported. If not, a worker may begin to."""
    if (idle := _idle[-1:]) and idle[0].imported.issuperset(modules):
        return True
    if may_warm and _warming.acquire(blocking=False):
        pool.submit(lambda: _warm(modules))
    return False


def _warm(modules: Collection[str]) -> None:
    host = remote.RemoteHost(lambda event: None)
    job = Job(host, "imports", 1)
    job.fn, job.args = remote.import_all, (sorted(modules),)
    try:
        if worker := _run(job):
            worker.imported.update(modules)
    finally:
        _warming.release()


def request_stop(host: object) -> None:
    """Let the tasks of this run see `stop_requested()`."""
    for worker in list(_workers):
        if worker.job is not None and worker.job.host is host:
            with suppress(OSError):
                worker.send(_STOP)


def _run(job: Job) -> WorkerProcess | None:
    worker = None
    try:
        call, copied = remote.pack_call(job)
        code = local_code(job.modules)
        worker = _take_worker(code)
        job.kill = worker.kill
        try:
            if job.over:
                raise EOFError
            outcome = worker.run(job, call, code)
        except (EOFError, OSError):
            raise WorkerDied(f'the process running "{job.task}" died: {worker.reap()}') from None
        except BaseException:  # it is in mid-conversation, and so of no more use
            worker.reap()
            raise
        finally:
            job.kill = None
        if job.over:  # a kill may still be on its way
            worker.reap()
        else:
            _idle.append(worker)
        remote.unpack_outcome(job, outcome, copied)
    except BaseException as error:
        job.error = error
    job.host.finished(job)
    return worker


def _take_worker(code: dict[str, str]) -> WorkerProcess:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return WorkerProcess()
        if worker.alive() and all(worker.code.get(m, d) == d for m, d in code.items()):
            return worker
        worker.reap()


def kill_with_children(pid: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        elif os.getpgid(pid) == pid:
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGKILL)


def reap_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().reap()


def _shut_down() -> None:
    with _starting:  # or a background run could start another
        _exiting.set()
    for worker in list(_workers):
        worker.kill()
    reap_idle()


def _disown_workers() -> None:
    """Forget the workers in a forked child, since they are the parent's."""
    global _starting
    _starting = threading.Lock()
    _workers.clear()
    _idle.clear()


def _start_with_sigint_blocked(process: Any) -> None:
    """Start a worker, which the kernel's Ctrl-C would kill until it leaves the process group."""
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
        os.register_at_fork(after_in_child=lambda: _detach_forked_child(pipe))
    die_with_parent(lifeline)
    calls: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, calls), daemon=True).start()
    environment: Environment | None = None
    variables, applied = vars(os.environ)["_data"], None
    while True:
        host, call, update = calls.get()
        environment = update or environment
        assert environment is not None
        try:
            _apply_environment(environment, update is not None or variables != applied)
            applied = dict(variables)
        except Exception as error:
            pipe.send(remote.RemoteOutcome.of_setup_error(error))
            continue
        pipe.send(remote.execute(call, host))
        del call


def die_with_parent(lifeline: Any) -> None:
    """Have Linux kill this group when the parent goes, even if a task never frees the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _detach_forked_child(pipe: Connection) -> None:
    """Keep a task's forked child from writing to the pipe, or hiding that the worker has died."""
    current.set(None)
    pipe.close()


def _listen(pipe: Connection, calls: SimpleQueue[Any]) -> None:
    host = remote.RemoteHost(pipe.send)
    with suppress(EOFError, OSError):
        while True:
            message = pipe.recv()
            if message == _STOP:
                host.stopping = True
            else:
                host = remote.RemoteHost(pipe.send)
                calls.put((host, *message))
            del message
    kill_with_children(os.getpid())  # the parent has gone


def _apply_environment(environment: Environment, variables_differ: bool) -> None:
    folder, sys.path[:], variables, code = environment
    os.chdir(folder)
    if variables_differ:
        os.environ.clear()
        os.environ.update(variables, MPLBACKEND="agg")
    load_same_code(code)


# Runs before multiprocessing's own handler, which would wait for the workers for ever.
atexit.register(_shut_down)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_workers)
