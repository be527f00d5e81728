"""The Jinja macros. Everything that passes through them is escaped unless marked otherwise."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from flownb.views import labels
from flownb.views.basics import GREY, duration

environment = Environment(
    loader=PackageLoader("flownb.views"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
environment.filters.update(duration=duration, one_line=labels.one_line)
environment.globals.update(GREY=GREY, STYLES=labels.STYLES)


# Compiled now, so that neither a task cell nor a run pays for it.
GRAPH: Any = environment.get_template("graph.svg").module
PARTS: Any = environment.get_template("parts.html").module
RUN: Any = environment.get_template("run.html").module


def frame(*parts: str) -> str:
    """Wrap pieces of HTML in the element that holds every static view."""
    return str(PARTS.frame(parts))


def svg_uri(svg: str) -> str:
    return "data:image/svg+xml;base64," + b64encode(svg.encode(errors="replace")).decode()
