"""The base of all that has a view."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    """Displays itself in a notebook. The views are a layer above, and are plugged in here."""

    viewer: ClassVar[Callable[[Any], None]]

    def _ipython_display_(self) -> None:
        Displayable.viewer(self)
