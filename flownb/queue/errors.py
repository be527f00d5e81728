"""These are a queue's errors and warnings, and the error by which a handler rejects an item."""

import logging

from flownb.engine.errors import FlowError

log = logging.getLogger("flownb.queue")


class BusinessError(Exception):
    """A handler raises this when the item itself is at fault, so that a retry cannot help."""


class QueueError(FlowError):
    """A queue was asked for something that it cannot do. Nothing was changed."""

    def _render_traceback_(self) -> list[str]:
        """Give IPython the message alone, since our frames would only hide it."""
        return [f"{type(self).__name__}: {self}"]


class LeaseLost(QueueError):
    """The item is no longer this worker's to change."""


class DuplicateKey(QueueError):
    """Two unfinished items would have the same key."""


class WrongSecret(QueueError):
    """The secret is missing, or is not the queue's."""


class Outage(QueueError):
    """`work` stopped because item after item failed."""
