"""The secrets that this process has met, and finding them in text and in stored values."""

import base64
import html
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from operator import eq
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from flownb.engine.context import unobserved
from flownb.values.pickling import Packed

MIN_LENGTH = 6  # shorter values would match by chance
MIN_PART = 12  # characters by which a secret that was clipped is still known
_MAX_ENTRIES = 200  # of a dict that may be a configuration
_MAX_KEY_LENGTH, _MAX_FILE_BYTES = 2000, 1 << 20
_SURE = r"SECRET|PASS(W|WOR)D|PASSPHRASE|CREDENTIAL|WEBHOOK|(API|ACCESS|PRIVATE)_?KEY|_PWD|^PWD_"
_SURE_NAME = re.compile(_SURE, re.IGNORECASE)
# In code, these often name something else, as `sort_key` does.
_LIKELY_NAME = re.compile(r"(^|_)((TOKEN|KEY|PASS|PW|PAT|AUTH)(_?\d+)?$|TOKEN_)", re.IGNORECASE)
_OF_A_PLACE = ("_FILE", "_PATH", "_DIR")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=.~-]{16,}")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_ENV_FILE = re.compile(r"\.env(?!.*(example|sample|template))(\..*|rc)?|.*\.env")
_ENV_LINE = re.compile(
    r"(?m)^[ \t]*(?:export +)?([\w.]+)[ \t]*=[ \t]*"
    r"""(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(.*?)(?: #.*)?$)"""
)
_LITERAL = re.compile(
    r"""(?:\b(\w+)["']?\]? *(?:: *str *)?[:=] *[rbf]?)?(["'])((?:\\.|(?!\2).)*+)\2"""
)
_ELLIPSES = ("...", "…")

_known: dict[str, str] = {}  # value → name
_forms: list[tuple[str, str]] = []  # each way of writing one, with its name
_environment: dict[Any, Any] = {}


def secrets() -> dict[str, str]:
    """Return each secret value with its name."""
    global _environment
    # The raw table: comparing it is quick, and is not a task reading its environment.
    raw = vars(os.environ)["_data"]
    if raw != _environment:
        _environment = dict(raw)
        _note_variables({os.fsdecode(k): os.fsdecode(v) for k, v in _environment.items()})
    return _known


def note(name: str, value: str) -> None:
    global _known, _forms
    if len(value) >= MIN_LENGTH and value not in _known:
        _forms = [*_forms, *((form, name) for form in dict.fromkeys(_forms_of(value)))]
        _known = _known | {value: name}


def is_secret(name: str, value: str) -> bool:
    """Whether a parameter, variable or entry is one, by its name and what its value looks like."""
    is_likely = _LIKELY_NAME.search(name) and _RANDOM_LOOKING.fullmatch(value)
    is_sure = _SURE_NAME.search(name) or name.lower() in ("pw", "pwd", "pass")
    return bool(is_likely or is_sure) and name != "PWD" and not name.upper().endswith(_OF_A_PLACE)


def note_parameters(values: Mapping[Any, Any], depth: int = 1) -> None:
    """Note the secrets among parameters, and in the small dicts that they hold."""
    for name, value in list(islice(values.items(), _MAX_ENTRIES)):
        if isinstance(value, dict) and depth:
            note_parameters(value, depth - 1)
        elif isinstance(value, str) and isinstance(name, str):
            _note_text(name, str(value), is_secret(name, value))


def note_variable(name: str, value: object) -> None:
    """Note a variable that surely is a secret, or holds some as the environment would.

    A name alone is not enough, as the `secret_word` of a game must still be printed.
    """
    if isinstance(value, str) and len(value) < _MAX_KEY_LENGTH and " " not in value:
        _note_text(name, value, is_secret(name, value) and bool(_RANDOM_LOOKING.fullmatch(value)))
    elif isinstance(value, dict) and len(value) <= _MAX_ENTRIES:
        note_parameters({n: v for n, v in list(value.items()) if type(n) is str and n.isupper()}, 0)


def _note_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        is_named = _SURE_NAME.search(name) or _LIKELY_NAME.search(name)
        is_address = name.endswith("_URL") and not _SURE_NAME.search(name)
        _note_text(name, value, bool(is_named) and not (name.endswith(_OF_A_PLACE) or is_address))


def _note_text(name: str, value: str, is_named: bool) -> None:
    if match := _URL_PASSWORD.search(value):
        note(name, match[1])
        note(name, unquote(match[1]))
    elif is_named:  # of a URL, the host is shared with others that are no secret
        note(name, re.sub(r"^\w+://[^/]*/", "", value))


def note_file(path: str) -> None:
    """Note the secrets in a file, if it is a `.env` file."""
    if _ENV_FILE.fullmatch(os.path.basename(path)):
        with unobserved(), suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) < _MAX_FILE_BYTES:
                lines = _ENV_LINE.findall(Path(path).read_text("utf-8-sig", "replace"))
                _note_variables({n: a.replace("\\n", "\n") + b + c.strip() for n, a, b, c in lines})


def note_nearby_files() -> None:
    """A script reads its `.env` before any run begins, where nothing sees it."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    for folder in {"", os.path.dirname(script)}:
        note_file(os.path.join(folder, ".env"))


def _forms_of(value: str) -> Iterator[str]:
    data = value.encode(errors="replace")
    yield from (value, quote(data), quote(data, safe=""), quote_plus(data))
    yield from (json.dumps(value)[1:-1], repr(value)[1:-1], repr(data)[2:-1])
    yield from (html.escape(value), html.escape(value, quote=False))
    # Output is logged a line at a time.
    yield from (line for line in map(str.strip, value.splitlines()) if len(line) >= MIN_LENGTH)
    for shift in range(3):  # inside longer text, such as `user:password`
        whole = base64.b64encode(bytes(shift) + data).decode()
        inner = whole[(4 * shift + 2) // 3 : 4 * (shift + len(data)) // 3]
        yield from (inner, inner.replace("+", "-").replace("/", "_"))


def mask(text: str) -> str:
    secrets()
    spans, size = [], len(text)
    for form, name in _forms:
        if form[:MIN_LENGTH] in text:
            spans += [(start, end, name) for start, end in _starts(form, text)]
        if form[-MIN_LENGTH:] in text:
            backwards = _starts(form[::-1], text[::-1])
            spans += [(size - end, size - start, name) for start, end in backwards]
    if not spans:
        return text
    parts, done = [], 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        parts += [text[done:start], f"[{name}]"] if start >= done else []
        done = max(done, end)
    return "".join(parts) + text[done:]


def _starts(form: str, text: str) -> Iterator[tuple[int, int]]:
    """Find a secret, or enough of its start to tell that its end was cut off."""
    end = 0
    while (start := text.find(form[:MIN_LENGTH], end)) >= 0:
        end = start + sum(takewhile(bool, map(eq, form, text[start : start + len(form)])))
        if end - start >= min(MIN_PART, len(form)) or text.startswith(_ELLIPSES, end):
            yield start, end
        else:
            end = start + 1


def mask_code(source: str) -> str:
    """Mask also the literals that are named as secrets are, or look like a key."""

    def hide(match: re.Match[str]) -> str:
        name, literal = match[1] or "", match[3]
        is_key = _RANDOM_LOOKING.fullmatch(literal.rpartition(" ")[2]) and not (
            re.search(r"\.[a-z]\w{0,7}$", literal)  # a file's name
        )
        if is_key or _URL_PASSWORD.search(literal) or is_secret(name, literal):
            return f"{source[match.start() : match.start(3)]}[hidden]{match[2]}"
        return match[0]

    return mask(_LITERAL.sub(hide, source))


def held_by(packed: Packed) -> dict[str, str]:
    """Return the secrets that are in a pickle, each with its name."""
    known = secrets()
    names = {name for form, name in _forms if _is_in(form, packed.data)}
    for buffer in packed.buffers:
        if (kind := getattr(getattr(buffer.obj, "dtype", None), "kind", "S")) in "SUVu":
            encoding = "utf-32-le" if kind == "U" else "utf-8"
            patterns = ((re.escape(v.encode(encoding, "replace")), n) for v, n in known.items())
            names.update(name for pattern, name in patterns if re.search(pattern, buffer))
    return {value: name for value, name in known.items() if name in names} if names else {}


def _is_in(form: str, data: bytes) -> bool:
    start = form[: 2 * MIN_PART]
    # The second is how NumPy holds text.
    return start.encode(errors="replace") in data or start.encode("utf-32-le", "replace") in data
