"""Notebooks that are Python files with `# %%` between their cells, as jupytext writes them.

jupytext itself is no dependency, since installing it changes how JupyterLab opens files.
"""

import ast
import re
import tokenize
from contextlib import suppress
from pathlib import Path
from typing import Any

_MARKER = re.compile(r"\s*# ?%%+(\s.*)?")
_MAGIC = r"(?:# ?)*(?:%{1,2}[a-zA-Z]|[!?]\s*[\w.~$\\/{]|[^\W\d]\w*\s*=\s*(?:%[a-zA-Z]|!\w))"
_COMMENTED_MAGIC = re.compile(rf"(\s*)# ?({_MAGIC}.*)")
_USES_EXTENSION = re.compile(r"(?m)^(# ?)?(%(re)?load_ext +flownb|%%task\b)")
_HEADER = re.compile(r"\A(?:#[^\n]*\n)*?# ---\n((?:#[^\n]*\n)*?)# ---\n")


def text_of(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def is_notebook(text: str) -> bool:
    """A script that holds a `Flow` may have markers too, for its editor."""
    if not any(map(_MARKER.fullmatch, text.split("\n"))):
        return False
    with suppress(SyntaxError):
        words = (
            getattr(n, f, "") for n in ast.walk(ast.parse(text)) for f in ("id", "attr", "name")
        )
        return bool(_USES_EXTENSION.search(text)) or {"Flow", "flow"}.isdisjoint(words)
    return True


def read(text: str) -> dict[str, Any]:
    """Return the notebook as its JSON would have it."""
    header, metadata = _HEADER.match(text), {}
    if header and (name := re.search(r"kernelspec:\n(?:#     .*\n)*?#     name: (.+)", header[1])):
        metadata["kernelspec"] = {"name": name[1].strip("'\" "), "display_name": name[1]}
    parts: list[tuple[str, list[str]]] = [("", [])]
    quote = ""
    for line in text[header.end() if header else 0 :].split("\n"):
        if not quote and (marker := _MARKER.fullmatch(line)):
            parts.append((marker[1] or "", []))
            continue
        options, lines = parts[-1]
        is_code = _kind(options) == "code" and "language=" not in options
        magic = is_code and not quote and _COMMENTED_MAGIC.fullmatch(line)
        if magic or (is_code and lines and re.match(rf"\s*{_MAGIC}.*\\$", lines[-1])):
            line = re.sub(r"# ?", "", line, count=1)
        else:
            quote = _quote_after(line, quote)
        lines.append(line)
    cells = [_cell(options, lines) for options, lines in parts]
    return {
        "nbformat": 4,
        "nbformat_minor": 4,
        "metadata": metadata,
        "cells": cells[not cells[0]["source"] :],
    }


def _kind(options: str) -> str:
    found = re.search(r"(?:^|\s)\[(markdown|md|raw)\]", options)
    return "code" if not found else "raw" if found[1] == "raw" else "markdown"


def _quote_after(line: str, quote: str) -> str:
    """Return the triple quote that is still open at the end of this line."""
    for token in re.findall(r"""\\.|\"{3}|'{3}|["'#]""", line):
        if not quote and token == "#":
            break
        if not quote and token[0] != "\\":
            quote = token
        elif quote and token.startswith(quote):
            quote = ""
    return quote if len(quote) == 3 else ""


def _cell(options: str, lines: list[str]) -> dict[str, Any]:
    kind, source = _kind(options), "\n".join(lines).strip("\n")
    given = dict(re.findall(r"""(\w+)=(\[.*?\]|"(?:\\.|[^"])*")""", options))
    if kind != "code" or "language" in given:
        source = re.sub(r"(?m)^# ?", "", source)
    if kind == "code" and "language" in given:  # a cell magic such as `%%bash`
        words = (ast.literal_eval(given[key]) for key in ("language", "magic_args") if key in given)
        source = f"%%{' '.join(words)}\n{source}"
    metadata = {"tags": ast.literal_eval(given["tags"])} if "tags" in given else {}
    outputs: dict[str, Any] = {"outputs": [], "execution_count": None} if kind == "code" else {}
    return {"cell_type": kind, "source": source, "metadata": metadata, **outputs}
