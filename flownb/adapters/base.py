"""The questions that an adapter can answer. The defaults are right for an unknown library."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from flownb.engine.access import Access, Resource
from flownb.engine.reasons import Reason


@dataclass(frozen=True)
class SettingGroup:
    """A group of settings. It exists once its module is loaded."""

    module: str
    get: Callable[[Any], dict[str, Any]]
    put: Callable[[Any, str, Any], object]
    per_thread: bool = False


class Forecast(Protocol):
    """The prediction for some code, as an adapter adds to it."""

    access: Access
    settings: set[str]
    changes_values_of: set[str]
    runs_sql: bool

    def is_snapshot(self, reason: Reason) -> None: ...


@dataclass
class CallSite:
    """A call in code that has the library within reach."""

    dotted: str  # empty for a method
    name: str
    keywords: Collection[int | str]  # with the positions that are given
    text: Callable[[int | str], str | None]  # of an argument, with `*` for what is not known
    is_discarded: bool


class Adapter:
    # Whether its results follow from its arguments, and from files and sockets that are watched.
    is_self_contained = False
    reaches: tuple[str, ...] = ()  # the libraries that it works through
    companions: tuple[str, ...] = ()  # those that it leaves in its values, and that hold only data
    reads_files_in_c = False
    imports_early = True  # `watch` may import it ahead of the cell that does
    takes_turns = False  # it serves one thread at a time
    ignores_set_order = False  # of its objects' attributes
    generator: Resource | None = None  # its global one, from which any call may draw
    state: Resource | None = None  # that cannot be read back, but is seen to change
    settings: Mapping[str, SettingGroup] = {}

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        """Add what a call does."""

    def is_query(self, chain: tuple[str, ...]) -> bool:
        """Whether a call with these dotted names leaves its server as it was, whatever its name."""
        return False

    def watches(self, name: str) -> bool:
        """Whether `watch` will report the files that its function or method of this name uses."""
        return False

    # Its values.

    def is_data(self, kind: type) -> bool:
        """Whether instances are plain data, although the library is not self-contained."""
        return False

    def is_handle(self, client: Any) -> bool:
        """Whether a client follows from the code that made it, and from that code's files."""
        return False

    def identity(self, obj: Any, traits: dict[str, str]) -> tuple[Any, ...] | None:
        """Return what to hash in place of an object, and add any traits that it has."""
        return None

    def parts(self, obj: Any) -> Iterable[Any] | None:
        """Return the objects that it holds, if the garbage collector would not tell."""
        return None

    def ties(self, obj: Any) -> tuple[Iterable[int], Iterable[Any]]:
        """Return the addresses of its memory, and the objects that only the original reaches."""
        return (), ()

    def pickled(self, obj: Any, memo: dict[Any, Any]) -> Any:
        """Return what to pickle it as. `memo` lasts for one pickle."""
        return NotImplemented

    # Its generator or state.

    def get(self) -> Any:
        """Return its generator's state, or what changes with its `state`. None if there is none."""

    def put(self, value: Any) -> None:
        """Set its generator's state, or with None, start its `state` afresh."""

    def is_untouched(self) -> bool:
        """Whether nothing has been drawn from its generator since the import."""
        return False

    def used_draws(self) -> object:
        """Return what changes with NumPy's generator, but for the draws that it does not use."""

    # While it runs.

    def watch(self) -> None:
        """Have its compiled code report to the running trace from now on."""

    def counts(self, callers: Collection[str], path: str | None) -> bool | None:
        """Judge an event beneath one of its calls: True for a read of that file, False for none."""
        return None
