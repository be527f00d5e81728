"""Optuna. A study in memory with a seeded sampler follows from its code."""

import sys
from typing import Any

from flownb.adapters.base import Adapter, CallSite, Forecast
from flownb.engine.access import DATABASE
from flownb.engine.reasons import Code


class Optuna(Adapter):
    is_self_contained = True

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        is_ours = call.dotted.startswith("optuna.")
        given = {name for name in call.keywords if call.text(name) != "None"}
        if is_ours and call.name.endswith(("_study", "Storage")) and given & {0, "storage", "url"}:
            forecast.is_snapshot(Code.USES_DATABASE())
            forecast.access.writes.add(DATABASE)
        elif is_ours and _lacks_seed(call.name, given):
            forecast.is_snapshot(Code.UNSEEDED())
        elif call.name == "optimize" and (
            "timeout" in given or call.text("n_jobs") not in (None, "1")
        ):
            forecast.is_snapshot(Code.DEPENDS_ON_TIMING())

    def identity(self, obj: Any, traits: dict[str, str]) -> tuple[Any, ...] | None:
        """Leave out the times of its trials, and the name that it makes up."""
        optuna = sys.modules["optuna"]
        if isinstance(obj, optuna.trial.FrozenTrial):
            return ({n: v for n, v in vars(obj).items() if "datetime" not in n},)
        if not isinstance(obj, optuna.Study):
            return None
        if not isinstance(obj._storage, optuna.storages.InMemoryStorage):
            traits["client"] = "Study in a database"
            return (obj.study_name,)
        if getattr(getattr(obj.sampler, "_rng", None), "_rng", True) is None:
            traits["unsteady"] = "a sampler that has no seed"
        name = "" if obj.study_name.startswith("no-name-") else obj.study_name
        attributes = obj.user_attrs, obj._storage.get_study_system_attrs(obj._study_id)
        return name, obj.directions, obj.get_trials(False), attributes, obj.sampler, obj.pruner


def _lacks_seed(name: str, given: set[int | str]) -> bool:
    if name == "create_study":
        return "sampler" not in given
    return name.endswith("Sampler") and given.isdisjoint((0, "seed"))


ADAPTER = Optuna()
