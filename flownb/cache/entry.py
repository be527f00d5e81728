"""A stored result, as it is read from its row."""

from dataclasses import dataclass, field
from typing import Any

from flownb.cache import value_files
from flownb.engine import events as ev
from flownb.tracing.trace import Trace

NOTHING_TOUCHED = Trace()  # shared by the many results that touched nothing
UNDRAWN = {"flownb": "undrawn"}  # in the metadata of a figure whose picture has yet to come


@dataclass(slots=True)
class CacheEntry:
    id: int
    key: str
    created: float
    info: dict[str, Any]
    inline: bytes = b""
    sealed: bool = False
    facts: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.facts = self.info.get("facts", {})  # format 1 has none until it is translated

    @property
    def trace(self) -> Trace:
        stored = self.info.get("trace")
        return Trace.from_json(stored) if stored else NOTHING_TOUCHED

    @property
    def output(self) -> ev.Output:
        if "output" not in self.info:
            return []
        return [
            ev.Printed(0.0, "", *part) if isinstance(part[0], str) else ev.Displayed(0.0, "", *part)
            for part in self.info["output"]
        ]

    @property
    def lacks_a_picture(self) -> bool:
        displays = (part for part in self.info.get("output", ()) if not isinstance(part[0], str))
        return any(UNDRAWN.items() <= metadata.items() for _, metadata in displays)

    @property
    def seconds(self) -> float:
        return float(self.info.get("seconds", 0.0))

    def size_of(self, value: int) -> int:
        place = self.info["values"][value]
        return int(place[1]) if len(place) == 2 else value_files.size_of(place)


def output_to_json(part: ev.Printed | ev.Displayed) -> list[Any]:
    if isinstance(part, ev.Printed):
        return [part.text, part.stream]
    # A widget lives only as long as its kernel.
    return [{k: v for k, v in part.data.items() if "jupyter.widget" not in k}, part.metadata]
