"""Digests of text and of other digests.

A digest may end with *details*: "+" and a further digest, of something that store format 1 did not
hash, such as a function's annotations. Without its details, a digest is the one that format 1 had,
and that is how the results which were paid for then are still found.
"""

import re

from xxhash import xxh3_128_hexdigest

_DETAILS = re.compile(r"\+[0-9a-f]{32}")


def digest_of(*parts: object) -> str:
    """Return a digest of plain text and numbers, and of containers of them."""
    return digest_text(ascii(parts))


def digest_text(text: str) -> str:
    whole = xxh3_128_hexdigest(text.encode())
    if "+" in text and (plain := without_details(text)) != text:
        return f"{xxh3_128_hexdigest(plain.encode())}+{whole}"
    return whole


def as_details(*parts: object) -> str:
    return "+" + xxh3_128_hexdigest(ascii(parts).encode())


def without_details(text: str) -> str:
    return _DETAILS.sub("", text)
