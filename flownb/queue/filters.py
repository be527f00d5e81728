"""Which items a claim or a report is about: a tag filter such as `+vip;-test*`, and a batch."""

import fnmatch
import glob
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import lru_cache

from flownb.db.database import Row
from flownb.queue import inputs
from flownb.queue.errors import QueueError

Tags = str | Iterable[str] | None
_LINES_PER_QUERY = 50_000


@lru_cache(maxsize=1024)
def decode_tags(stored: str) -> tuple[str, ...]:
    return tuple(json.loads(stored))


class Filter:
    """The terms, and what has been learnt about one queue's lines by matching them."""

    def __init__(self, terms: tuple[str, ...], batch: str | None) -> None:
        self.batch = batch
        self._tests = [_parse(term) for term in terms]
        self.lines: list[int] = []
        self._next_line = 0
        # The first matching items, in order. While no item joins or moves in line, claims can
        # only remove items, so the list stays right and is used up instead of being asked again.
        self.candidates: list[Row] = []
        self.order_version = -1

    def matching_lines(self, query: Callable[..., list[Row]], last_line: int) -> list[int]:
        """The matching lines. Lines never change, so each is looked at once."""
        while (first := self._next_line) <= last_line:
            last = min(last_line, first + _LINES_PER_QUERY)
            rows = query(
                "select id, batch, tags from lines where id between ? and ? order by id",
                [first, last],
            )
            self.lines += [
                line for line, batch, tags in rows if self._matches(batch, decode_tags(tags))
            ]
            self._next_line = last + 1
        return self.lines

    def has(self, line: int) -> bool:
        at = bisect_left(self.lines, line)
        return self.lines[at : at + 1] == [line]

    def _matches(self, batch: str | None, tags: tuple[str, ...]) -> bool:
        return self.batch in (None, batch) and all(
            any(map(matches, tags)) == wanted for wanted, matches in self._tests
        )


def filter_terms(tags: Tags) -> tuple[str, ...]:
    """Text is split at each `;`. In a list every entry is one term, whatever it holds."""
    if tags is None:
        return ()
    if not isinstance(tags, str):
        listed = tags if isinstance(tags, Iterable) else [tags]
        return tuple(inputs.text("a filter's term", term) for term in listed)
    terms = [term.strip() for term in re.findall(r"((?:\\.?|[^;\\])*)(?:;|$)", tags, re.DOTALL)]
    while terms and not terms[-1]:
        terms.pop()
    for term in terms:
        if re.search(r"[\s,][+-][^\s+-]", term):
            raise _malformed(term, "seems to be two terms with no `;` between them")
    return tuple(terms)


def _parse(term: str) -> tuple[bool, Callable[[str], object]]:
    pattern = term[1:].strip() if term.startswith(("+", "-")) else term
    if not pattern:
        raise _malformed(term, "names no tag")
    if pattern[0] in "+-":
        raise _malformed(term, "has two signs")
    pieces = re.findall(r"\\.?|.", pattern, re.DOTALL)
    if pieces[-1] == "\\":
        raise _malformed(term, "ends in a backslash")
    wildcard = "".join(piece if piece == "*" else glob.escape(piece[-1]) for piece in pieces)
    return not term.startswith("-"), re.compile(fnmatch.translate(wildcard)).match


def _malformed(term: str, problem: str) -> QueueError:
    return QueueError(
        f'the tag filter\'s term {term!r} {problem}. Write it like "+vip;-test;+region:*", '
        "with a backslash before any + - ; or * that is part of a tag."
    )
