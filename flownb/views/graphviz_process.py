"""The long-lived helper process in which Graphviz runs.

In this process it would hold the GIL against running tasks, could not be given up on, and would
write its font warnings into the cell.
"""

from importlib.util import find_spec

from flownb.engine.errors import FlowError
from flownb.lanes.helper import HelperDied, HelperProcess

LAYOUT_TIMEOUT = 10.0  # seconds

_HELPER = """
import pickle, sys, pygraphviz
while True:
    source, form = pickle.load(sys.stdin.buffer)
    pickle.dump(pygraphviz.AGraph(string=source).draw(format=form, prog="dot"), sys.stdout.buffer)
    sys.stdout.flush()
"""


class NotDrawn(FlowError):
    """The graph is past a limit, or Graphviz is missing."""


_helper = HelperProcess("-c", _HELPER)


def draw(source: str, form: str) -> bytes:
    """Convert DOT source to one of Graphviz's output formats."""
    if find_spec("pygraphviz") is None:
        raise NotDrawn(
            "The graph needs pygraphviz, which has no wheel for this machine. Install "
            "Graphviz, and then run `pip install pygraphviz`."
        )
    try:
        return bytes(_helper.call((source, form), LAYOUT_TIMEOUT))
    except HelperDied:
        raise NotDrawn(
            f"Graphviz failed on this graph, or needed over {LAYOUT_TIMEOUT:g} s. "
            "Name some tasks to see their part of it."
        ) from None
