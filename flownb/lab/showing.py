"""How the results of experiments are shown, in the look of the other views."""

from abc import ABC, abstractmethod
from typing import Any

from jinja2 import ChoiceLoader, PackageLoader

from flownb.engine.errors import FlowError
from flownb.flow.run import Record
from flownb.views import macros

_loaders = [PackageLoader("flownb.lab"), PackageLoader("flownb.views")]
LAB: Any = macros.environment.overlay(loader=ChoiceLoader(_loaders)).get_template("lab.html").module


class Finding(ABC):
    """Prints as its verdict, and displays as that with the evidence."""

    @property
    @abstractmethod
    def verdict(self) -> str: ...

    @abstractmethod
    def _evidence(self) -> str:
        """As HTML."""

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        return macros.frame(self._evidence())


def ended_run(run: object) -> Record:
    if not isinstance(run, Record):
        raise FlowError(
            f"{run!r} is not a run. Give what `flownb.run(…)`, `flow.history(-1)` or "
            "`run = %flow run` returns."
        )
    if run.state == "running":
        raise FlowError("the run has not ended. Call `run.wait()` first.")
    return run
