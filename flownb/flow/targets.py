"""Tasks that are known by the files they make."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ClassVar


class Target(ABC):
    """Something that a task makes."""

    @abstractmethod
    def exists(self) -> bool: ...


class LocalFileTarget(Target):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def open(self, mode: str = "r", **options: Any) -> Any:
        """As the built-in, with UTF-8 text. What is written appears whole, on closing, or never."""
        if mode not in ("r", "rb", "w", "wb"):
            raise ValueError(f'a target is opened with "r", "rb", "w" or "wb", not {mode!r}')
        if "b" not in mode:
            options.setdefault("encoding", "utf-8")
        if "r" in mode:
            return open(self.path, mode, **options)
        return _AtomicFile(Path(self.path), mode, options)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"LocalFileTarget({self.path!r})"


class _AtomicFile:
    """Not a subclass of a file, since those close, and so would commit, when they are dropped."""

    def __init__(self, path: Path, mode: str, options: dict[str, Any]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
        self._file: IO[Any] = open(self._partial, mode, **options)  # noqa: SIM115

    def close(self) -> None:
        if not self._file.closed:
            try:
                self._file.flush()
                os.fsync(self._file.fileno())
                self._file.close()
                os.replace(self._partial, self._path)
            finally:
                self._abandon()

    def _abandon(self) -> None:
        if "_file" in vars(self):
            with suppress(OSError):  # closing writes what is buffered, and the disk may be full
                self._file.close()
            self._partial.unlink(missing_ok=True)

    __del__ = _abandon

    def __enter__(self) -> "_AtomicFile":
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._abandon() if error else self.close()

    def __iter__(self) -> Any:
        return iter(self._file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class Task(ABC):
    """A step with `requires()`, `output()` and `run()`. Equal class and attributes mean one
    task."""

    options: ClassVar[Mapping[str, Any]] = {}
    """The keywords of `@flow.task`, such as `{"on": "process", "retries": 2}`."""

    input: Any
    """While it runs: what `requires()` gave, with each task replaced by its output."""

    def requires(self) -> Any:
        """A task, or a list or dict of tasks."""
        return None

    def output(self) -> Any:
        """A `Target`, or a list or dict of them."""
        return None

    @abstractmethod
    def run(self) -> Any: ...
