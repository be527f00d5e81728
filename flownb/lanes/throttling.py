"""Reads a server's request to wait out of the error that an HTTP client has raised."""

import time
from contextlib import suppress
from typing import Any

_BUSY = (429, 503)
_MAX_CAUSES = 8


def retry_after(error: BaseException | None) -> float | None:
    """Return the seconds that a 429 or 503 asks for, if this error is one or was caused by one."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        # requests and httpx keep both on the response; aiohttp and urllib, on the error itself.
        for holder in (getattr(error, "response", None), error):
            with suppress(Exception):  # any error at all comes by here
                if (seconds := _asked_by(holder)) is not None:
                    return seconds
        error = error.__cause__ or error.__context__
    return None


def _asked_by(holder: Any) -> float | None:
    from email.utils import parsedate_to_datetime

    if (getattr(holder, "status_code", None) or holder.status) not in _BUSY:
        return None
    text = holder.headers.get("Retry-After").strip()
    if text.replace(".", "", 1).isdigit():
        return float(text)
    return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
