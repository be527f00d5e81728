"""A function's loaded code and the globals that it uses. Its source may have changed since."""

import dis
from dataclasses import dataclass
from functools import lru_cache
from inspect import CO_COROUTINE, CO_GENERATOR
from types import CodeType

import xxhash


@dataclass(frozen=True, slots=True)
class Bytecode:
    digest: str  # the same wherever the code stands, and however it is laid out
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # module, level, names
    returns: bool  # anything but None
    iterated: frozenset[str]  # the reads that do more than follow `in`


def read(code: CodeType) -> Bytecode:
    # Code objects compare equal across different constants' types, so identity is part of the key.
    return _read(code, id(code))


@lru_cache(maxsize=16384)
def _read(code: CodeType, identity: int) -> Bytecode:
    reads: dict[str, None] = {}
    writes: dict[str, None] = {}
    imports: list[tuple[str, int, tuple[str, ...]]] = []
    # A NOP only marks a line, so jumps are counted in the instructions that remain.
    real: list[dis.Instruction] = []
    index = {}
    for instruction in dis.get_instructions(code):
        index[instruction.offset] = len(real)
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            real.append(instruction)
    steps: list[object] = []
    iterated: set[str] = set()
    returns = bool(code.co_flags & (CO_GENERATOR | CO_COROUTINE))
    for number, instruction in enumerate(real):
        name, value = instruction.opname, instruction.argval
        if isinstance(value, CodeType):
            inner = read(value)
            reads |= dict.fromkeys(inner.reads)
            writes |= dict.fromkeys(inner.writes)
            imports += inner.imports
            iterated |= inner.iterated
            value = inner.digest
        elif instruction.opcode in dis.hasjrel:
            value = index[value]
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            reads[value] = None
            if real[number + 1].opname != "CONTAINS_OP":
                iterated.add(value)
        elif name in ("LOAD_ATTR", "IMPORT_FROM"):  # perhaps a global of another module
            iterated.add(value)
        elif name.startswith("RETURN_"):
            source = real[number - 1] if name == "RETURN_VALUE" else instruction
            returns |= not source.opname.endswith("_CONST") or source.argval is not None
        elif name == "LOAD_CONST" and _is_imported(value, real[max(0, number - 2) : number]):
            imports.append((value, 0, ("__name__",)))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            writes[value] = None
        elif name == "IMPORT_NAME":
            imports.append((value, real[number - 2].argval, real[number - 1].argval or ()))
        elif name == "STORE_NAME" and value == "__firstlineno__":
            steps.pop()
        steps.append((name, value, instruction.argrepr.count("NULL")))
    handlers = [
        (index.get(e.start), index.get(e.end), index[e.target], e.depth)
        for e in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames)
    text = repr((steps, handlers, shape, code.co_flags & ~_NESTED, code.co_freevars))
    digest = xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
    return Bytecode(
        digest, tuple(reads), tuple(writes), tuple(imports), returns, frozenset(iterated)
    )


def _is_imported(constant: object, before: list[dis.Instruction]) -> bool:
    """Whether a constant is the module's name in a call such as `import_module("conf")`."""
    loaded = [step.argval for step in before if step.opname != "PUSH_NULL"][-1:]
    is_name = isinstance(constant, str) and constant.partition(".")[0].isidentifier()
    return is_name and loaded in (["import_module"], ["__import__"])


_NESTED = 0x10
