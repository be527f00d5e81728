"""Tab completion on the lines of `%%task` and `%flow`."""

from typing import Any

from IPython.core import completer

from flownb.cells.notebook import Notebook
from flownb.engine.graph import AUTO, LANES
from flownb.ipython.arguments import COMMANDS, TASK

_VALUES = {"--on": (*LANES, AUTO), "--keep": ("1h", "today", "forever", "never")}
_VALUES |= dict.fromkeys(("auto", "every-cell"), ("on", "off"))


def matcher(notebook: Notebook) -> Any:
    if not hasattr(completer, "context_matcher"):  # IPython 7 cannot tell a matcher the line
        return lambda text: []

    @completer.context_matcher(identifier="flownb", priority=100)  # type: ignore[untyped-decorator]
    def complete(context: completer.CompletionContext) -> Any:
        *before, word = context.text_until_cursor.lstrip().rpartition("= ")[2].split(" ")
        word = word.rpartition(",")[2]
        found = [
            c for c in _candidates([w for w in before if w], word, notebook) if c.startswith(word)
        ]
        return {
            "completions": [completer.SimpleCompletion(text, type="keyword") for text in found],
            "matched_fragment": word,
            "suppress": bool(found),
        }

    return complete


def _candidates(before: list[str], word: str, notebook: Notebook) -> list[str]:
    if not before or before[0] not in ("%%task", "%flow"):
        return []
    tasks = [cell.name for cell in notebook.tasks]
    if before == ["%flow"]:
        return list(COMMANDS)
    parser = TASK if before[0] == "%%task" else COMMANDS.get(before[1])
    if parser is None or before[-1] in _VALUES:
        return list(_VALUES.get(before[-1], ()))
    if word.startswith("-"):
        return parser.flags
    return tasks if before[-1] == "--after" or parser is not TASK else []
