"""The base of the experiments' reports, which look like the other views."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal

from jinja2 import ChoiceLoader, PackageLoader

from flownb.engine.errors import FlowError
from flownb.flow.run import RunRecord
from flownb.views import macros

if TYPE_CHECKING:
    import pandas as pd

_loaders = [PackageLoader("flownb.lab"), PackageLoader("flownb.views")]
LAB: Any = macros.environment.overlay(loader=ChoiceLoader(_loaders)).get_template("lab.html").module


class LabReport(ABC):
    """An experiment's result. It prints as its verdict, and displays with the evidence too."""

    _COLUMNS: tuple[str, ...]

    @property
    @abstractmethod
    def verdict(self) -> str: ...

    @abstractmethod
    def _rows(self) -> list[tuple[object, ...]]: ...

    @property
    def table(self) -> "pd.DataFrame":
        """The evidence as data: a row for each crash point, order or number of workers."""
        import pandas as pd

        return pd.DataFrame(self._rows(), columns=list(self._COLUMNS))

    @abstractmethod
    def _repr_html_(self) -> str: ...

    def __repr__(self) -> str:
        return self.verdict


class Experiment(LabReport):
    """A search for a fault. Not finding one is no proof, unless nothing was left untested."""

    untested: str  # what the search could not cover, or nothing

    @property
    @abstractmethod
    def found(self) -> bool:
        """Whether the fault was seen."""

    @property
    def status(self) -> Literal["found", "absent", "not tested"]:
        return "found" if self.found else "not tested" if self.untested else "absent"

    @property
    def safe(self) -> bool:
        return self.status == "absent"


def require_ended(run: object) -> RunRecord:
    if not isinstance(run, RunRecord):
        raise FlowError(
            f"{run!r} is not a run. Give what `flownb.run(…)`, `flow.history(-1)` or "
            "`run = %flow run` returns."
        )
    if run.state == "running":
        raise FlowError("the run has not ended. Call `run.wait()` first.")
    return run
