"""What a piece of code touched while it ran: files, environment variables, the outside world."""

import copy
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

from flownb.analysis.paths import may_meet
from flownb.tracing import files
from flownb.values.fingerprint import digest_of

_LARGEST_LOG = 1 << 16  # bytes; hashing a file anew for every line added would be quadratic


@dataclass(slots=True)
class Effects:
    looks: dict[tuple[str, str], str] = field(default_factory=dict)  # (how, path) → state seen
    writes: dict[str, str] = field(default_factory=dict)  # path → state left
    appends: dict[str, str] = field(default_factory=dict)  # the writes that built on this state
    environ: dict[str, str] = field(default_factory=dict)  # name → digest of the value
    folder: str = ""  # the working folder, if it used any file
    snapshot: str = ""  # why its result is only a snapshot
    external: str = ""  # how it reached outside, in a way that may be unsafe to repeat
    every_run: bool = False
    largest: int | None = None  # larger files are judged by their times, not their content
    before: dict[str, str] = field(default_factory=dict)  # whether each written path was there
    pattern: str = ""  # of the globs that it has asked for
    cached: tuple[str, ...] = ()  # patterns of the files that its cached functions read
    in_memory: bool = False  # it opened a database that lives in this process
    seconds: float = field(default=math.inf, compare=False)  # that the code took
    closed: bool = False

    def fresh(self) -> "Effects":
        """A copy for one item to fill in."""
        if self.folder or self.cached:
            return copy.deepcopy(self)
        return Effects(snapshot=self.snapshot, external=self.external, every_run=self.every_run)

    def outside(self, cause: str, *, external: bool = True) -> None:
        self.snapshot = self.snapshot or cause
        if external:
            self.external = self.external or cause

    def queue(self) -> None:
        self.outside("uses a queue")
        self.every_run = True

    def looked(self, how: str, path: str) -> None:
        if (how, path) not in self.looks and path not in self.writes:
            state = files.content(path, largest=self.largest) if how == "read" else None
            self.looks[how, path] = state or files.look(how, path)
            self.folder = self.folder or os.getcwd()

    def wrote(self, path: str, *, keeps_content: bool = False) -> None:
        if path not in self.writes:
            self.writes[path] = ""
            self.before[path] = files.presence(path)
            self.folder = self.folder or os.getcwd()
            read = self.looks.pop(("read", path), None)
            if keeps_content or read not in (None, files.MISSING):
                self.appends[path] = read or files.content(path, largest=_LARGEST_LOG)

    def close(self) -> None:
        """The code has ended: note what it left behind."""
        self.closed = True
        for pattern in self.cached:
            if not any(may_meet(pattern, os.path.basename(path)) for _, path in self.looks):
                self.outside("takes a file's content from a function's cache", external=False)
                if "*" not in pattern:
                    self.looked("read", os.path.abspath(pattern))
        for path in list(self.writes):
            largest = _LARGEST_LOG if path in self.appends else self.largest
            state = self.writes[path] = files.content(path, largest=largest)
            self.looks.pop(("test", path), None)  # the answer is its own doing from now on
            if state == self.before[path] == files.MISSING:  # a scratch file
                del self.writes[path]
                self.appends.pop(path, None)
            elif path in self.appends:
                self.outside(f"adds to {files.shown(path)}")
        if self.writes:
            for how, path in list(self.looks):
                if path in self.before and path not in self.writes:
                    del self.looks[how, path]

    def changed_input(self, excused: Any = ()) -> str:
        """Which of the things that it read is different now, or nothing."""
        if self.folder and self.folder != os.getcwd():
            return "the working folder changed"
        for name, digest in self.environ.items():
            if variable(name) != digest:
                return f"environment variable {name} changed" if name else "the environment changed"
        for (how, path), state in self.looks.items():
            if path not in excused and not files.same(files.look(how, path, state), state):
                return (
                    f"{'folder' if how.startswith('list') else 'file'} {files.shown(path)} changed"
                )
        return ""

    def seen_again(self) -> "Effects":
        """The same, as if it had read its files and variables just now."""
        looks = {(how, path): files.look(how, path) for how, path in self.looks}
        return replace(self, looks=looks, environ={name: variable(name) for name in self.environ})

    def to_json(self) -> dict[str, Any]:
        if not (self.folder or self.snapshot or self.external or self.environ or self.writes):
            return {}
        stored = {name: getattr(self, name) for name in _STORED if getattr(self, name)}
        if self.looks:
            stored["looks"] = [[*look, state] for look, state in self.looks.items()]
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Effects":
        looks = {(how, path): state for how, path, state in stored.get("looks", ())}
        return cls(**{**stored, "looks": looks})


_STORED = ("writes", "appends", "environ", "folder", "snapshot", "external", "every_run")


def variable(name: str) -> str:
    """A digest of an environment variable. The empty name stands for the list of all names."""
    raw = vars(os.environ)["_data"]
    return digest_of(raw.get(vars(os.environ)["encodekey"](name)) if name else sorted(raw))
