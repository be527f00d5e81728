"""The command lines of `%%task` and `%flow`."""

import ast
import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn

from flownb.cells.parameters import Text
from flownb.engine.errors import FlowError, suggest

_EXPRESSIONS = ("--each", "--until")  # what follows these is Python, up to the next option
_BRACES = re.compile(r"((?:^|\s)-p\s+\w+=)([^\s'\"{]*\{(?:[^{}]|\{[^{}]*\})*\}\S*)")


class _Argparse(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlowError(f"{self.prog}: {message}. See `{self.prog} --help`.")


class Parser:
    def __init__(self, prog: str, description: str) -> None:
        self.prog, self.description = prog, description
        self._options: dict[str, dict[str, Any]] = {}
        self.option("--help", action="store_true", help="show this text")

    def option(self, flag: str, **settings: Any) -> "Parser":
        self._options[flag] = settings
        return self

    @property
    def flags(self) -> list[str]:
        return [flag for flag in self._options if flag.startswith("-")]

    @cached_property
    def argparse(self) -> _Argparse:
        parser = _Argparse(self.prog, None, self.description, add_help=False, allow_abbrev=False)
        for flag, settings in self._options.items():
            parser.add_argument(flag, **settings)
        # It would otherwise lay out the usage text anew for every cell.
        parser.usage = parser.format_usage().removeprefix("usage: ").replace("%", "%%")
        return parser

    def read(self, line: str) -> Namespace | None:
        """Parse a line. Returns None if it only asks for help, which is printed."""
        if line.isidentifier():  # the usual line, for which argparse has a much quicker way
            return self.argparse.parse_args([line])
        expressions = []
        for flag in set(_EXPRESSIONS) & set(self.flags):
            if match := re.search(rf"(?:^|\s){flag}[ =](.*?)(?=\s+--[a-z]|\s+-p\s|$)", line):
                expressions.append(f"{flag}={match[1].strip()}")
                line = line.replace(match[0], " ")
        if "-p" in self.flags:  # an expression may hold spaces and quotation marks
            line = _BRACES.sub(lambda found: found[1] + shlex.quote(found[2]), line)
        splitter = shlex.shlex(re.sub(r"(^|\s)#\s.*", "", line), posix=True)
        splitter.whitespace_split, splitter.commenters, splitter.escape = True, "", ""
        try:
            words = list(splitter)
        except ValueError:
            self.argparse.error("a quotation mark is not closed")
        if "--help" in words or "-h" in words:
            print(self.argparse.format_help())
            return None
        for word in words:
            flag = word.partition("=")[0]
            if re.match(r"--?[^\W\d]", word) and flag not in self.flags:
                raise FlowError(f"{self.prog} has no option `{flag}`.{suggest(flag, self.flags)}")
        return self.argparse.parse_intermixed_args([*words, *expressions])


def parameter(text: str) -> tuple[str, Text]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise FlowError(f"-p takes NAME=VALUE, not {text!r}.")
    return name, Text(value)


def expanded(given: Text, evaluate: Callable[[str], Any]) -> Any:
    """Return the value of `{expression}`, or text with such parts filled in. A literal is left."""
    with suppress(ValueError, SyntaxError, TypeError):
        ast.literal_eval(given)
        return given
    if whole := re.fullmatch(r"\{((?:[^{}]|\{[^{}]*\})*)\}", given):
        return evaluate(whole[1])
    return Text(re.sub(r"\{([^\W\d][^{}]*)\}", lambda part: str(evaluate(part[1])), given))


_KEEP = "how long a result may be reused: 1h, today, forever or never"
TASK = (
    Parser("%%task", "Make this cell a step of the notebook's flow.")
    .option("name", nargs="?", help="default: the last variable that the cell assigns")
    .option("--on", metavar="LANE", help="sync, thread, async, process, dask or auto")
    .option("--after", metavar="A,B", action="append", help="tasks to follow, without data")
    .option("--retries", metavar="N", help="further attempts, with back-off")
    .option("--timeout", metavar="T", help="for each attempt, such as 30 or 5m")
    .option("--optional", action="store_true", help="its failure does not fail the run")
    .option("--uses", metavar="NAME[:N]", action="append", help="a resource with N holders at most")
    .option("--keep", metavar="TIME", help=_KEEP)
    .option("--shared", metavar="A,B", action="append", help="live variables, with no order")
    .option("--each", metavar="'X in EXPR'", help="run once for each item")
    .option("--limit", metavar="N", help="items in flight")
    .option("--rate", metavar="10/s", help="item starts per time")
    .option("--allow-failures", metavar="N|P%", help="failed items tolerated")
)


def _command(name: str, description: str) -> Parser:
    return Parser(f"%flow {name}", description)


def _tasks(parser: Parser, count: str = "*") -> Parser:
    return parser.option("tasks", nargs=count, metavar="TASK")


def _with_parameters(parser: Parser) -> Parser:
    return parser.option(
        "-p", metavar="NAME=VALUE", action="append", default=[], help="override a variable"
    )


COMMANDS = {
    "run": _with_parameters(_tasks(_command("run", "Bring tasks up to date.")))
    .option("--sequential", action="store_true", help="one task at a time")
    .option("--workers", metavar="N", help="threads at most (default 32)")
    .option("--force", action="store_true", help="redo the named tasks, or all")
    .option("--adopt", action="store_true", help="keep their stored items, whatever has changed")
    .option("--fail-fast", action="store_true", help="cancel the rest at the first failure")
    .option("--until", metavar="EXPR", help="cancel the rest once this is true")
    .option("--background", action="store_true", help="keep working meanwhile")
    .option("--resume", action="store_true", help="continue the unfinished run, however old")
    .option("--fresh", action="store_true", help="do not continue an unfinished run"),
    "sweep": _tasks(_command("sweep", "Run every combination of some parameters' values."))
    .option("-p", metavar="NAME=A,B", action="append", default=[], help="or NAME={expression}")
    .option("--sequential", action="store_true", help="one task at a time")
    .option("--fresh", action="store_true", help="do not continue an unfinished sweep"),
    "graph": _tasks(_command("graph", "Draw the flow, with what is out of date.")),
    "timings": _command("timings", "Show the last run's timing table."),
    "history": _command("history", "List earlier runs, or show one.").option(
        "run", nargs="?", type=int, help="its number; -1 is the last"
    ),
    "why": _with_parameters(_tasks(_command("why", "Say what would run, and the root cause."))),
    "compare": _tasks(
        _command("compare", "Run sequentially and concurrently, without reuse.")
    ).option("--on", metavar="LANE,LANE", help="compare these lanes instead"),
    "stop": _command("stop", "Ask the background run to stop.").option(
        "--now", action="store_true", help="stop immediately"
    ),
    "debug": _command("debug", "Run a task again in the kernel, so that %debug works.")
    .option("task", metavar="TASK")
    .option("item", nargs="?", metavar="ITEM", help="its value, key or number"),
    "auto": _command("auto", "Start each task in the background when its cell is executed.").option(
        "switch", choices=["on", "off"]
    ),
    "every-cell": _command("every-cell", "Make the cells below tasks, with no %%task.").option(
        "switch", choices=["on", "off"]
    ),
    "use": _command("use", "Put the cells below in a flow of this name.")
    .option("name", metavar="NAME")
    .option("--keep", metavar="TIME", help=_KEEP)
    .option("--fresh", action="store_true", help="never resume by itself"),
    "remove": _tasks(_command("remove", "Drop tasks from the flow."), "+"),
    "clean": _tasks(_command("clean", "Free stored results.")),
}


def overview() -> str:
    lines = [f"  {name:<12}{p.description}" for name, p in COMMANDS.items()]
    return "\n".join(["usage: %flow COMMAND [--help]", "", *lines])
