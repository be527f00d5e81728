"""The globals of local modules as they were before any cell changed them.

Importing a module again does not reset it, so this is the only way back for a cell that stands
above the first change.
"""

import pickle
import sys

from flownb.analysis import settings
from flownb.analysis.fingerprint import fingerprint
from flownb.analysis.known import NOTHING, kind_of


class Originals:
    def __init__(self) -> None:
        self.altered: set[str] = set()  # not as they were, just now
        self._kept: dict[str, tuple[str, bytes]] = {}  # digest and state

    def __contains__(self, name: str) -> bool:
        return name in self._kept

    def keep(self, name: str, digest: str = "", *, even_if_large: bool = True) -> None:
        is_large = kind_of(settings.read(name)) in ("frame", "array")
        if name in self.altered or (is_large and not even_if_large):
            return
        digest = digest or digest_now(name)
        if digest != self._kept.get(name, ("",))[0] and (state := state_of(name)) is not None:
            self._kept[name] = (digest, state)

    def digest(self, name: str) -> str:
        """Of the original, if the global is something else just now."""
        return self._kept[name][0] if name in self.altered and name in self._kept else ""

    def put_back(self, name: str) -> bool:
        if not self.digest(name):
            return False
        settings.put(name, pickle.loads(self._kept[name][1]))
        self.altered.remove(name)
        return True


def digest_now(name: str) -> str:
    module, _, variable = name[1:-1].rpartition(".")
    return fingerprint(getattr(sys.modules.get(module), variable, NOTHING)).digest


def state_of(name: str) -> bytes | None:
    try:
        return pickle.dumps(settings.read(name), 5)
    except Exception:
        return None  # it goes on living in its module, where keys still see it
