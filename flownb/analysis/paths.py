"""Guesses from source at the files that code will use, as patterns with `*` for the unknown."""

import ast
import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Placeholder(NamedTuple):
    name: str


class Exact(str):
    """Text that is known whole, so that a `*` in it is a glob's."""

    __slots__ = ()


Template = tuple[str | Placeholder, ...]
ANYTHING: Template = ("*",)
NOT_A_FILE = "\0"

_OPEN = frozenset({"open", "ZipFile", "File", "TarFile", "memmap", "open_memmap"})
_READS_SELF = frozenset("read_text read_bytes exists is_file is_dir stat".split())
_WRITES_SELF = frozenset("write_text write_bytes touch unlink".split())
_LISTS = frozenset("iterdir listdir scandir walk".split())
_READS = re.compile(
    r"(read|scan)_(?!sql|clipboard|database)\w+|load(txt|_workbook|mat)?|genfromtxt|fromfile|"
    r"imread|ExcelFile|ParquetFile|dataset|memory_map|load_model|isfile|isdir|getsize"
)
_WRITES = re.compile(
    r"to_(csv|excel|feather|hdf|html|json|latex|markdown|orc|parquet|pickle|stata|xml)|"
    r"(write|sink)_\w+|save(fig|txt|z|z_compressed|mat|_model)?|tofile|imsave|ExcelWriter"
)
_WRITES_LAST = frozenset("dump write_table write_feather write_to_dataset urlretrieve".split())
_SYSTEM_WRITES = frozenset(
    "remove rename replace rmdir rmtree move copy copy2 copyfile copytree".split()
)
_MODES = {"read": set("ra+*"), "write": set("wax+*")}
_PATH_WORDS = ("path", "path_or_buf", "filepath_or_buffer", "file", "fname", "filename", "source")


def template(node: ast.AST | None, local: Mapping[str, Template]) -> Template:
    match node:
        case ast.Constant(value=value):
            return (str(value),)
        case ast.Name(id=name):
            return local.get(name, (Placeholder(name),))
        case ast.JoinedStr(values=parts):
            return tuple(piece for part in parts for piece in template(part, local))
        case ast.FormattedValue(value=value, format_spec=None, conversion=-1):
            return template(value, local)
        case ast.BinOp(op=ast.Add() | ast.Div() as op, left=left, right=right):
            between = ("/",) if isinstance(op, ast.Div) else ()
            return (template(left, local) + between + template(right, local))[:64]
        case ast.Call(func=func, args=args):
            name = getattr(func, "attr", None) or getattr(func, "id", "")
            if name in ("StringIO", "BytesIO"):
                return (NOT_A_FILE,)
            if name == "open" and isinstance(func, ast.Attribute):
                return template(func.value, local)
            if name in ("str", "open", "ExcelWriter", "ExcelFile") and args:
                return template(args[0], local)
            if args and (name == "Path" or (name == "join" and "path" in ast.dump(func))):
                return tuple(p for arg in args for p in ("/", *template(arg, local)))[1:]
    return ANYTHING


def fill(text: Template, value_of: Callable[[str], object]) -> str:
    values = (value_of(part.name) if isinstance(part, Placeholder) else part for part in text)
    pieces = [str(v) if isinstance(v, str | int | os.PathLike) else "*" for v in values]
    return "".join(pieces) if "*" in pieces else Exact("".join(pieces))


def file_uses(
    name: str, library: str, text: Callable[[int | str], str | None]
) -> list[tuple[str, str]]:
    """Return what a call does to files, as ("read", "write" or "mkdir", pattern)."""
    first = next((t for key in (0, *_PATH_WORDS) if (t := text(key)) is not None), None)
    subject = first if library else text(-1)
    uses: list[tuple[str, str | None]] = []
    if name in _OPEN:
        mode = text("mode") or text(1 if library else 0) or "r"
        uses = [(how, subject) for how, flags in _MODES.items() if set(mode) & flags]
    elif name in _READS_SELF or name in _WRITES_SELF:
        uses = [("read" if name in _READS_SELF else "write", subject)]
    elif name in ("mkdir", "makedirs"):
        uses = [("mkdir", subject)]
    elif name in _LISTS or name in ("glob", "iglob", "rglob"):
        uses = [("read", "*" if name in _LISTS else f"{text(-1)}/" * (not library) + str(first))]
    elif name in _WRITES_LAST or (library, name) == ("torch", "save"):
        uses = [("write", text(1))]
    elif library == "linecache":
        uses = [("read", first)]
    elif name in _SYSTEM_WRITES and library in ("os", "shutil"):
        tree = "tree" in name
        uses = [("write", "*" if tree else first), ("write", text(1))]
        uses += [("read", first)] if text(1) and not tree else []
    elif _READS.fullmatch(name) or _WRITES.fullmatch(name):
        uses = [("read" if _READS.fullmatch(name) else "write", first)]
        uses += [("read", first)] if text("mode") == "a" else []
    return [(how, p) for how, p in uses if p and NOT_A_FILE not in p]
