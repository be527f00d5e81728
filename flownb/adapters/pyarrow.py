"""PyArrow, whose compiled code reaches files and object stores unseen."""

from flownb.adapters.base import Adapter, CallSite, Forecast
from flownb.engine.access import url
from flownb.engine.reasons import Code


class PyArrow(Adapter):
    is_self_contained = reads_files_in_c = True

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        if "filesystem" in call.keywords or call.dotted.startswith("pyarrow.flight."):
            forecast.is_snapshot(Code.USES_NETWORK())
            access = forecast.access
            (access.writes if call.name.startswith("write") else access.reads).add(url("*"))


ADAPTER = PyArrow()
