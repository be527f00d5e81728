"""A sweep: every combination of some parameters' values, and the table of their results."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

from flownb.engine.context import CancelScope
from flownb.engine.errors import FlowError
from flownb.flow.displayable import Displayable
from flownb.flow.progress import Progress
from flownb.values.fingerprint import fingerprint

if TYPE_CHECKING:
    import pandas as pd

MAX_COMBINATIONS = 10_000
Combination = dict[str, Any]


class Sweep(Displayable):
    def __init__(self, flow: str, params: Mapping[str, Any]) -> None:
        if not (isinstance(params, Mapping) and params):
            raise FlowError('a sweep needs parameters, such as `-p a=1,2` or params={"a": [1, 2]}.')
        self.flow, self.values = flow, {name: _values(name, v) for name, v in params.items()}
        if (count := math.prod(map(len, self.values.values()))) > MAX_COMBINATIONS:
            raise FlowError(
                f"that is {count:,} combinations, and a sweep takes {MAX_COMBINATIONS:,}."
            )
        self.combinations: list[Combination] = [
            dict(zip(params, values, strict=True)) for values in product(*self.values.values())
        ]
        self.tasks: Sequence[str] = ()
        self.results: dict[int, dict[str, Any]] = {}  # by the number of the combination
        self.errors: dict[int, str] = {}
        self.reused: set[int] = set()
        self.stop = CancelScope()
        self.closed = threading.Event()
        self.on_close: Callable[[], object] = lambda: None

    def add(self, number: int, results: dict[str, Any], error: str, *, is_reused: bool) -> None:
        self.errors.pop(number, None)
        self.errors |= {number: error} if error else {}
        self.reused |= {number} if is_reused and not error else set()
        self.results[number] = results

    def show(self, tasks: Sequence[str]) -> None:
        if clash := next((name for name in tasks if name in self.values), None):
            raise FlowError(f"`{clash}` is a parameter of the sweep. Name the tasks that use it.")
        self.tasks = tasks
        Displayable.viewer(self)

    def close(self) -> None:
        self.closed.set()
        self.on_close()

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = [
            combination | dict.fromkeys(self.tasks) | self.results.get(number, {})
            for number, combination in enumerate(self.combinations)
        ]
        frame = pd.DataFrame({name: _column([row[name] for row in rows]) for name in rows[0]})
        errors = [self.errors.get(number) for number in range(len(rows))]
        return frame.assign(**{"error" + "_" * ("error" in frame): _column(errors)})


def _column(values: list[Any]) -> Any:
    """pandas would spread a value that is itself a list or a frame over several cells."""
    import numpy as np
    import pandas as pd

    if all(value is None or pd.api.types.is_number(value) for value in values) and any(
        value is not None for value in values
    ):
        return pd.Series(values)
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        given = [given]
    found: dict[str, Any] = {}
    for value in given.tolist() if hasattr(given, "tolist") else given:
        found.setdefault(fingerprint(value).digest, value)
        if len(found) > MAX_COMBINATIONS:
            raise FlowError(f"`{name}` has more values than a sweep takes: {MAX_COMBINATIONS:,}.")
    if not found:
        raise FlowError(f"`{name}` has no values to sweep.")
    return list(found.values())


def first_error(progress: Progress, names: Mapping[str, str]) -> str:
    """Return why one of these tasks did not succeed. `names` gives what to call each."""
    rows = [progress.rows[task] for task in names if task in progress.rows]
    rows = [row for row in rows if row.error and not row.node.optional] or rows
    row = next((r for r in rows if r.state == "failed"), next((r for r in rows if r.error), None))
    return f"{names[row.node.name]}: {row.error}" if row else ""
