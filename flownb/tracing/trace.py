"""What a piece of code touched while it ran: files, environment variables, the outside world."""

import copy
import glob
import json
import linecache
import math
import os
import threading
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, takewhile
from pathlib import PurePath
from types import FrameType
from typing import Any, NoReturn

from flownb.adapters import adapter
from flownb.engine.access import Access, file, may_meet, url
from flownb.engine.context import unobserved
from flownb.engine.reasons import Code, Reason, code_of
from flownb.tracing import files, suspects
from flownb.values.digests import digest_of
from flownb.values.info import kind_of
from flownb.values.libraries import is_a

_MAX_HASHED_LOG = 1 << 16  # bytes; hashing a file anew for every line added would be quadratic
_installing = threading.Lock()


class EffectRefused(BaseException):
    """It is no `Exception`, so that the code's own handlers let it through."""


@dataclass(slots=True)
class Trace:
    reads: dict[tuple[str, str], str] = field(default_factory=dict)  # (how, path) → state seen
    writes: dict[str, str] = field(default_factory=dict)  # path → state left
    appends: dict[str, str] = field(default_factory=dict)  # the writes that built on this state
    cleared: Sequence[str] = ()  # the folders that it removed with all in them
    environ: dict[str, str] = field(default_factory=dict)  # name → digest of the value
    folder: str = ""  # the working folder, if it used any file
    relative: dict[str, bool] = field(default_factory=dict)  # by path: whether it was given so
    knows_folder: bool = False  # so its result may hold the working folder's path
    snapshot: Reason | None = None  # why its result is only a snapshot
    external: Reason | None = None  # how it reached outside, in a way that may be unsafe to repeat
    was_seen_outside: bool = False  # as opposed to being expected there
    every_run: bool = False
    max_hashed: int | None = None  # larger files are known by their times, not their content
    before: dict[str, str] = field(default_factory=dict)  # whether each written path was there
    read_back: Collection[str] = ()  # those of them that it then read
    pattern: str = ""  # of the globs that it has asked for
    cached: tuple[str, ...] = ()  # patterns of the files that its cached functions read
    members: Collection[str] = ()  # the attributes and calls that its code names
    in_memory: bool = False  # it opened a database that lives in this process
    seconds: float = field(default=math.inf, compare=False)  # that the code took
    # Called before the first write to each file, with its path and whether its content is lost.
    barrier: Callable[[str, bool], None] | None = None
    # Patterns that an unknown library is given, each with whether it may write there.
    suspects: Mapping[str, bool] = field(default_factory=dict)
    exposed: Sequence[str] = ()  # files that a program which it starts may change
    stamps: dict[str, str] | None = None  # of all those files, when the code began
    watched: Sequence[str] = ()  # the libraries whose adapters are to report to it
    may_change_state: bool = False  # of such a library, as a cell may and a function may not
    follows_workers: bool = False  # joblib's will report to it
    # Called with the words of a query, which a library is about to look up as variables.
    on_look_up: Callable[[set[str]], None] | None = None
    # A trace hears of an effect before it happens, so raising `EffectRefused` prevents it.
    refuses_writes: bool = False
    refuses_outside: bool = False
    refusal: Reason | None = None
    draws: object = None  # what the adapters said of NumPy's generator when the code began
    unseeded: Sequence[object] = ()  # the latest objects that gave themselves such a generator
    only_wasted: bool = False  # whatever was drawn from it meanwhile went unused
    closed: bool = False

    @property
    def access(self) -> Access:
        return Access({file(path) for _, path in self.reads}, set(map(file, self.writes)))

    @property
    def inputs(self) -> list[tuple[tuple[str, str], str]]:
        """What it read of files, without the times, which change when the content does not."""
        return sorted((read, state.partition(" ")[0]) for read, state in self.reads.items())

    @property
    def may_have_written(self) -> bool:
        """Whether it did more outside than read. A write to a server has a code of its own."""
        return code_of(self.external) not in (None, Code.USES_NETWORK, Code.USES_DATABASE)

    def locate(self, given: str) -> str:
        """Return a path as an absolute one, and note whether it would move with the folder."""
        path, is_relative = os.path.abspath(given), not os.path.isabs(given)
        has_left = is_relative and self.folder and self.folder != os.getcwd()
        if self.relative.setdefault(path, is_relative) != is_relative or has_left:
            self.knows_folder = True
        return path

    def copy(self) -> "Trace":
        if self.folder or self.cached or self.environ:
            return copy.deepcopy(self)
        return Trace(
            snapshot=self.snapshot,
            external=self.external,
            every_run=self.every_run,
            members=self.members,
            watched=self.watched,
            suspects=self.suspects,
        )

    def add(self, other: "Trace") -> None:
        """Count what another piece of code has touched as this one's doing too."""
        self.reads |= other.reads
        self.writes |= other.writes
        self.appends |= other.appends
        self.environ |= other.environ
        self.folder = self.folder or other.folder
        self.knows_folder |= other.knows_folder
        self.snapshot = self.snapshot or other.snapshot
        self.external = self.external or other.external
        self.every_run |= other.every_run

    def refuse_effects(self, refuses: bool = True) -> None:
        self.refuses_writes = self.refuses_outside = refuses

    def refuse(self, cause: Reason) -> NoReturn:
        self.refusal = self.refusal or cause
        raise EffectRefused(cause)

    def outside(self, cause: Reason, *, external: bool = True) -> None:
        if external and self.refuses_outside:
            self.refuse(cause)
        self.snapshot = self.snapshot or cause
        if external:
            self.external, self.was_seen_outside = self.external or cause, True

    def queue(self) -> None:
        self.outside(Code.USES_QUEUE())
        self.every_run = True

    def read(self, how: str, path: str) -> None:
        if path in self.writes:
            if how == "read" and path not in self.read_back:
                self.read_back = {*self.read_back, path}
        elif (how, path) not in self.reads:
            state = files.content(path, largest=self.max_hashed) if how == "read" else None
            self.reads[how, path] = state or files.state(how, path)
            self.folder = self.folder or os.getcwd()

    def _read_matching(self, given: str, *, is_glob: bool) -> None:
        """Note a read of a file, of a folder with all in it, or of all that a glob matches."""
        parts = PurePath(given).parts
        fixed = list(takewhile(lambda part: not (is_glob and glob.has_magic(part)), parts))
        base = os.path.join(*fixed) if fixed else "."
        if len(parts) - len(fixed) == 1 and "**" not in given:
            self.read(f"list {parts[-1]}", self.locate(base))
        else:
            for folder, inner, _ in os.walk(base):
                inner[:] = [name for name in inner if files.matches(name, "*")]
                self.read(f"list /{parts[-1]}" if is_glob else "list *", self.locate(folder))
        for match in glob.glob(given, recursive=True) if is_glob else [given]:
            inside = glob.glob(os.path.join(glob.escape(match), "**"), recursive=True)
            for path in filterfalse(os.path.isdir, [match, *inside]):
                self.read("read", self.locate(path))

    def use_natively(self, given: str, *, is_written: bool) -> None:
        """Note a path, glob or URL that compiled code has been handed."""
        if "://" in given:
            self.outside(Code.WRITES_TO(url(given).name) if is_written else Code.USES_NETWORK())
        elif is_written:
            self.write(self.locate(os.path.expanduser(given)))
        elif "\0" not in given:
            linecache.checkcache(given)  # which would go on answering from the old content
            is_glob = glob.has_magic(given) and not os.path.exists(given)
            self._read_matching(os.path.expanduser(given), is_glob=is_glob)

    def look_up(self, words: set[str], caller: FrameType) -> None:
        """Note the words of a query that `caller` runs, each of which may be a variable of its."""
        if self.on_look_up and "__file__" not in caller.f_globals:
            return self.on_look_up(words)
        for name in (words & caller.f_globals.keys()) - caller.f_locals.keys():
            if kind_of(caller.f_globals[name]) not in ("fixed", "module", "definition"):
                self.outside(Code.USES_UNKEYED(name), external=False)
        return None

    def watch(self) -> None:
        """Get ready for what raises no event, just before the code runs."""
        if self.suspects or self.exposed:
            with unobserved():
                self.stamps = suspects.stamps([*self.suspects, *self.exposed])
        self.watch_libraries()

    def watch_libraries(self) -> None:
        for library in self.watched:
            try:
                with unobserved(), _installing:
                    adapter(library).watch()
            except ImportError:  # the code may yet install it
                self.outside(Code.USES_LIBRARY(library), external=False)
        self.draws = self._used_draws()

    def _used_draws(self) -> object:
        return next(filter(None, (adapter(name).used_draws() for name in self.watched)), None)

    def write(self, path: str, *, keeps_content: bool = False) -> None:
        if path in self.writes:
            return
        if self.refuses_writes:
            self.refuse(Code.WRITES_FILE(files.shown(path)))
        if self.barrier:
            self.barrier(path, not keeps_content)
        self.writes[path] = ""
        self.before[path] = files.presence(path)
        self.folder = self.folder or os.getcwd()
        read = self.reads.pop(("read", path), None)
        for how in files.STATUS:
            keeps_content |= self.reads.pop((how, path), files.MISSING) != files.MISSING
        if keeps_content or read not in (None, files.MISSING):
            self.appends[path] = read or files.content(path, largest=_MAX_HASHED_LOG)

    def make_folder(self, path: str) -> None:
        if self.refuses_writes and os.path.isdir(path):  # it has no effect
            return
        barrier, self.barrier = self.barrier, None  # nothing is lost by it
        self.write(path)
        self.barrier = barrier

    def close(self) -> None:
        """Note what the code has left behind, now that it has ended."""
        self.closed, self.barrier, self.on_look_up, self.members = True, None, None, ()
        if self.draws:
            self.only_wasted, self.draws = self.draws == self._used_draws(), None
        if self.unseeded and any(map(_has_drawn, self.unseeded)):
            self.outside(Code.UNSEEDED(), external=False)
        self.unseeded = ()
        if self.stamps is not None:
            for path, before in suspects.changed(self.exposed, self.stamps):
                self.reads.pop(("read", path), None)
                if path not in self.writes:  # the program may have built on what was there
                    self.writes[path], self.before[path] = "", files.PRESENT
                    self.appends[path], self.folder = before, self.folder or os.getcwd()
            for given, before, is_written in suspects.used(self.suspects, self.stamps):
                if (path := self.locate(given)) in self.writes:
                    continue
                self.folder = self.folder or os.getcwd()
                if is_written:
                    self.writes[path], self.before[path] = "", before
                else:
                    self.reads.setdefault(("read", path), before)
        for pattern in self.cached:
            if not any(may_meet(pattern, os.path.basename(path)) for _, path in self.reads):
                self.outside(Code.USES_CACHED_FILE(), external=False)
                if "*" not in pattern:
                    self.read("read", self.locate(pattern))
        for path in list(self.writes):
            if path in files.log_files():  # it will grow, so it only has to be there
                self.writes[path] = files.PRESENT
                self.appends.pop(path, None)
                continue
            largest = _MAX_HASHED_LOG if path in self.appends else self.max_hashed
            state = self.writes[path] = files.content(path, largest=largest)
            self.reads.pop(("test", path), None)  # the answer is its own doing from now on
            if state == self.before[path] == files.MISSING:  # a scratch file
                del self.writes[path]
                self.appends.pop(path, None)
            elif path in self.appends:
                self.outside(Code.APPENDS(files.shown(path)))
        if self.writes:
            for how, path in list(self.reads):
                if path in self.before and path not in self.writes:
                    del self.reads[how, path]

    def changed_input(self, excused: Container[str] = ()) -> Reason | None:
        """Return which of the things that it read is different now, if any."""
        if self.folder and self.folder != os.getcwd():
            return Code.WORKING_FOLDER_CHANGED()
        for name, digest in self.environ.items():
            if environ_digest(name) != digest:
                return (
                    Code.ENVIRONMENT_VARIABLE_CHANGED(name) if name else Code.ENVIRONMENT_CHANGED()
                )
        return self.changed_file(excused)

    def changed_file(self, excused: Container[str]) -> Reason | None:
        for (how, path), state in self.reads.items():
            if path not in excused and not files.same(files.state(how, path, state), state):
                if how.startswith(files.LOAD):
                    name = json.loads(how.removeprefix(files.LOAD))[0]
                    return Code.LOADED_CHANGED(name, files.shown(path))
                code = Code.FOLDER_CHANGED if how.startswith("list") else Code.FILE_CHANGED
                return code(files.shown(path))
        return None

    def read_again(self) -> "Trace":
        """Return the same trace, as if it had read its files and variables just now."""
        reads = {(how, path): files.state(how, path) for how, path in self.reads}
        environ = {name: environ_digest(name) for name in self.environ}
        return replace(self, reads=reads, environ=environ)

    def to_json(self) -> dict[str, Any]:
        if not (self.folder or self.snapshot or self.external or self.environ or self.writes):
            return {}
        stored = {
            "reads": [[*read, state] for read, state in self.reads.items()],
            "snapshot": self.snapshot and self.snapshot.to_json(),
            "external": self.external and self.external.to_json(),
            **{name: getattr(self, name) for name in _STORED_AS_IS},
        }
        paths = {*(path for _, path in self.reads), *self.writes, *self.cleared}
        if self.folder and not self.knows_folder and paths <= self.relative.keys():
            stored["movable"] = {path: self.relative[path] for path in paths}
        return {name: value for name, value in stored.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Trace":
        trace = cls(**{name: stored[name] for name in _STORED_AS_IS if name in stored})
        trace.reads = {(how, path): state for how, path, state in stored.get("reads", ())}
        trace.relative = dict(stored.get("movable", ()))
        for name in stored.keys() & {"snapshot", "external"}:
            setattr(trace, name, Reason.from_json(stored[name]))
        return trace


_STORED_AS_IS = (
    "writes",
    "appends",
    "cleared",
    "environ",
    "folder",
    "every_run",
    "was_seen_outside",
)


def _has_drawn(owner: object) -> bool:
    """Whether one of an object's NumPy generators has moved on from its seed."""
    own = (v for v in getattr(owner, "__dict__", {}).values() if is_a(type(v), "numpy.Generator"))
    streams = (generator.bit_generator for generator in own)
    return any(repr(bits.state) != repr(type(bits)(bits.seed_seq).state) for bits in streams)


def digest_if_set_to(value: object) -> str:
    """Return what `environ_digest` gives for this value. Anything but text stands for none."""
    return digest_of(vars(os.environ)["encodevalue"](value) if isinstance(value, str) else None)


def environ_digest(name: str) -> str:
    """Return a digest of an environment variable, or for the empty name, of the list of names."""
    raw = vars(os.environ)["_data"]
    return digest_of(raw.get(vars(os.environ)["encodekey"](name)) if name else sorted(raw))
