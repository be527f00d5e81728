"""A function task's result: loaded only when needed, and safe from the tasks that read it."""

import copy
from collections.abc import Callable
from typing import Any

from flownb.values.fingerprint import Fingerprint, digest_again, fingerprint
from flownb.values.info import NOTHING, Known, know
from flownb.values.pickling import ATOMS

WORTH_RELEASING = 1 << 20  # bytes


class Value:
    __slots__ = (
        "_known",
        "_seen",
        "created",
        "digest",
        "live",
        "load",
        "readers",
        "size",
        "traits",
    )

    def __init__(self, digest: str, traits: dict[str, str], created: float = 0.0) -> None:
        self.digest = digest  # what the keys of its readers hold
        self.traits = traits
        self.created = created
        self.live: Any = NOTHING
        self.load: Callable[[], Any] | None = None  # if it is stored
        self.size = 0
        self.readers: list[str] = []  # the tasks that were given this very object
        self._seen: Fingerprint | None = None  # of the live object, which may differ once reloaded
        self._known: Known | None = None

    def hold(self, live: object, seen: Fingerprint | None) -> "Value":
        self.live, self._seen, self._known, self.readers = live, seen, None, []
        return self

    def get(self) -> Any:
        if self.live is NOTHING:
            assert self.load is not None
            self.hold(self.load(), None)
        return self.live

    @property
    def seen(self) -> Fingerprint:
        self._seen = self._seen or fingerprint(self.get())
        return self._seen

    @property
    def known(self) -> Known:
        self._known = self._known or know(self.get(), self.seen)
        return self._known

    def lend(self, reader: str, *, may_change: bool) -> Any:
        """The object itself, or a copy if the reader is likely to change it."""
        live = self.get()
        if type(live) in ATOMS:
            return live
        if may_change and not self.seen.blind:
            return copy.deepcopy(live)
        self.readers.append(reader)
        # Under copy-on-write, a shallow copy of a frame is free and protects all but its objects.
        is_pandas = self.known.kind == "frame" and hasattr(live, "iloc") and hasattr(live, "_mgr")
        return live.copy(deep=False) if is_pandas else live

    def was_changed(self) -> bool:
        if "iterator" in self.traits and self.seen.blind:
            return True
        return digest_again(self.live) != self.seen.digest

    def release(self) -> None:
        if self.load is not None:
            self.hold(NOTHING, None)
