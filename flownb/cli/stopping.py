"""Hears Ctrl-C, SIGTERM and `flownb stop`, and keeps the screen up to date meanwhile."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from flownb.engine.context import CancelScope, current
from flownb.flow.run import Run
from flownb.flow.stop_file import StopFile

if TYPE_CHECKING:
    from flownb.cli.screen import Screen

TICK_SECONDS = 0.05


class StopListener:
    def __init__(self) -> None:
        self.asked = False
        self.now = False
        self.scope = CancelScope()  # follows on the next tick, as a signal handler can do little

    def _on_signal(self, number: int, frame: object) -> None:
        # `timeout` sends its SIGTERM twice, so only an interrupt makes a stop immediate.
        self.now = self.now or (self.asked and number == signal.SIGINT)
        self.asked = True
        if self.now and current.get() is not None:  # a sync task has this thread
            raise KeyboardInterrupt

    @contextmanager
    def listening(self, store: Path, subject: object, tick: Callable[[], None]) -> Iterator[None]:
        stop_file, over = StopFile(store, subject), threading.Event()

        def watch() -> None:
            while not over.wait(TICK_SECONDS):
                if (now := stop_file.read()) is not None:
                    self.asked = True
                    if now and not self.now:
                        _interrupt_main_thread()
                if self.asked:
                    self.scope.cancel(now=self.now)
                tick()

        before = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
        watcher = threading.Thread(target=watch, name="flownb command", daemon=True)
        stop_file.open()
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
            stop_file.close()
            for number, handler in before.items():
                signal.signal(number, handler)

    def serve(self, run: Run, screen: "Screen") -> None:
        """Carry out a run in this process."""
        run.driver.open()
        screen.events = run.events
        self.scope.subscribe(run.driver.stop)
        if self.asked:
            self.scope.cancel(now=self.now)
        run.driver.serve()


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # which also ends a sleep
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
