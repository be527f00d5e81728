"""Polars: frames by their Arrow buffers, lazy plans by their making, and its hidden generator."""

import importlib.util
import io
import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from itertools import chain
from typing import Any

from flownb.adapters.base import Adapter, CallSite, Forecast
from flownb.engine.access import POLARS_RANDOM
from flownb.engine.context import observer, unobserved
from flownb.engine.reasons import Code

_USES_FILE = re.compile(r"(read|scan|sink|write)_(avro|csv|ipc|ipc_stream|json|ndjson|parquet)")
_BEYOND_FILES = ("read_database_uri", "scan_iceberg", "Catalog")


class Polars(Adapter):
    is_self_contained = reads_files_in_c = True
    imports_early = False  # a cell may set its number of threads before the import
    _is_watching = False

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        if call.dotted and call.name == "set_random_seed":
            forecast.access.binds.add(POLARS_RANDOM)
            forecast.access.writes.add(POLARS_RANDOM)
        elif call.name in ("sample", "shuffle") and {"seed", "random_state"}.isdisjoint(
            call.keywords
        ):
            forecast.access.writes.add(POLARS_RANDOM)
        elif call.name in _BEYOND_FILES:
            forecast.is_snapshot(Code.CALLS(call.name))
        elif call.dotted.startswith("polars.") and call.name in ("sql", "SQLContext"):
            forecast.runs_sql = True

    def watches(self, name: str) -> bool:
        return "polars" in sys.modules and bool(_USES_FILE.fullmatch(name))

    def watch(self) -> None:
        if self._is_watching:
            return
        polars = import_module("polars")
        for owner in (polars, polars.DataFrame, polars.LazyFrame):
            for name in filter(_USES_FILE.fullmatch, list(vars(owner))):
                setattr(owner, name, _watching(getattr(owner, name), owner is not polars))
        self._is_watching = True

    def is_handle(self, client: Any) -> bool:
        return True

    def identity(self, obj: Any, traits: dict[str, str]) -> tuple[Any, ...] | None:
        if type(obj).__name__ not in ("DataFrame", "Series") or not importlib.util.find_spec(
            "pyarrow"
        ):
            return None
        newest = sys.modules["polars"].CompatLevel.newest()
        frame = obj if hasattr(obj, "schema") else obj.to_frame()
        chunks = [column.chunks for column in frame.to_arrow(compat_level=newest).columns]
        return repr(frame.schema), chunks


def _watching(real: Callable[..., Any], is_method: bool) -> Callable[..., Any]:
    @wraps(real)
    def watching(*args: Any, **options: Any) -> Any:
        if (trace := observer.get()) and not trace.closed:
            named = (options[name] for name in options.keys() & {"source", "file", "path"})
            given = next(chain(args[is_method:], named), None)
            with unobserved():
                for path in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(path, str | os.PathLike):
                        trace.use_natively(os.fspath(path), is_written=is_method)
                    elif not (path is None or isinstance(path, bytes | io.IOBase)):
                        trace.outside(Code.USES_UNSEEN_FILE(), external=False)
                if options.get("lazy") or options.get("partition_by"):
                    trace.outside(Code.USES_UNSEEN_FILE(), external=False)
        return real(*args, **options)

    watching.__module__ = real.__module__ if is_method else "polars"
    return watching


ADAPTER = Polars()
