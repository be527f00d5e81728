"""Why a task runs, waits or ends: a code with fields, and the English for each code.

Logic looks only at `Reason.code` and `Reason.fields`. The store keeps a code's name, so a name
never changes once released, while its English may change freely.
"""

from collections.abc import Iterable
from enum import Enum, unique
from typing import Any


@unique
class Code(Enum):
    """Each value is a template for `str.format`. `{all:, }` joins all the fields with ", "."""

    CLAUSES = "{all:; }"
    CHAIN = "{all: ← }"
    RECORDED = "{0}"  # by store format 1, which kept only the English

    # Why a task has to run.
    NEW = "not run before"
    NEW_OR_EDITED = "it is new, or was edited"  # of a cell that is named after its code
    FORCED = "forced"
    REUSE_OFF = "reuse is off"
    NEVER_KEPT = "it is never kept"
    CHANGED = "{all:, } changed"
    MANY_CHANGED = "{0}, {1}, {2} and {3} more changed"
    INPUT_CHANGED = "`{0}` changed"
    EDITED = "`{0}` was edited"
    CELL_EDITED = "{0} was edited"
    YET_TO_RUN = "`{0}` has yet to run"
    DELETED = "{0} was deleted"
    OUT_OF_FLOW = "it has left the flow"
    MODULE_CHANGED = "a local module changed"
    PACKAGE_CHANGED = "{0} changed from {1} to {2}"
    GENERATOR_CHANGED = "the state of {0} changed"
    ALIAS_CHANGED = "what shares objects with `{0}` changed"
    NEW_ALIAS = "`{0}` shares an object that it changes"
    FILE_CHANGED = "file {0} changed"
    LOADED_CHANGED = "`{0}` of {1} changed"
    FOLDER_CHANGED = "folder {0} changed"
    WORKING_FOLDER_CHANGED = "the working folder changed"
    ENVIRONMENT_CHANGED = "the environment changed"
    ENVIRONMENT_VARIABLE_CHANGED = "environment variable {0} changed"
    OUTPUT_CHANGED = "its file {0} changed"
    OUTPUT_MISSING = "its file {0} is missing"
    SNAPSHOT_EXPIRED = "a snapshot, taken afresh: it {0}"
    NOT_FROM_TODAY = "its result is not from today"
    TOO_OLD = "its result is {0} old, which is longer than it is kept"
    EVERY_RUN = "it uses a queue"
    STORED_BY_FORMAT_1 = "the release that stored its result could not see all that it read"
    CLOCK_WAS_AHEAD = "its result is dated in the future"
    TIME_ZONE_CHANGED = "the time zone changed"
    NO_LONGER_TRUSTED = "{0} is no longer trusted"
    LIBRARY_USED_ABOVE = '"{0}" has run again, and {1} may hold what it did'
    NAMED_IN_SQL = "its SQL names `{0}`"
    STATE_IN_LIBRARY = "this kernel's {0} may lack what the task did to it"
    SETS_UP_KERNEL = "it changes a setting, which each kernel needs anew"
    COMPARED_BY_IDENTITY = "a cell can tell `{0}` from a stored copy, as with `is`"
    OLD_READING = "another cell uses `{0}`, which is a reading of the clock"
    STATE_MATTERS = "it uses {0}, on which another cell turns out to depend"
    WRITTEN_ABOVE = "a cell above has since written to what it uses"
    OPTION_NEEDED = '"{0}" needs what this cell sets with `{1}`'
    BEFORE_SETTER = 'its values are not stored, and cannot be made once "{0}" has called `{1}`'
    TABLES_NEEDED = '"{0}" would else write to the same tables twice'
    DAMAGED = "its stored value is damaged"
    FIGURE_NOT_STORED = "its figure was not stored"
    SECRET_CHANGED = (
        "its stored value is encrypted under the secret {0}, which has changed or is not set"
    )
    FAILED_ON_IT = "a snapshot, taken afresh: a task below it failed on the last one"
    INPUT_LOST = "an input has to be made again"
    INPUT_UNDEFINED = "it reads `{0}`, which no cell above defines"
    VALUE_UNSTORABLE = "its value, a {0}, cannot be stored: {1}"
    VARIABLE_UNSTORABLE = "`{0}` ({1}) cannot be stored: {2}"
    SETTING_UNSTORABLE = "the setting {0} cannot be stored: {1}"
    VALUE_NEEDED = '"{0}" needs `{1}` as this cell left it'
    VALUE_NEEDED_BY_PLAIN_CELL = "a plain cell needs `{0}` as this cell left it"
    FILE_NEEDED = '"{0}" needs {1} as this cell left it'
    CHANGE_UNDONE = "`{0}` was changed in place by a cell that no longer does so"
    CHANGED_WHILE_USED = '`{0}` changed in place while it and "{1}" were using it'
    WRITE_TOO_SOON = 'it had to wait for "{1}" before writing {0}'
    EFFECT_TOO_SOON = "it had to wait, as it {0}"
    STAYED_HERE = "it could not run in another process"
    CAUSED_BY = '{0} (by "{1}")'
    EXECUTED_AGAIN = "executed again: {0}"
    LEFT_OUT = "not executed for this answer, as it {0}"
    NOT_KNOWN = "not known, as it rests on {0}"
    TARGET_CUT_OFF = "it was cut off"
    TARGET_MISSING = "{0} is missing"
    TARGET_ADOPTED = "adopted: its target exists, though there is no record of it"

    # The parts of a key, as the subject of "changed".
    PART_CODE = "its code"
    PART_PARAMETER = "a parameter"
    PART_INPUT = "input `{0}`"
    PART_VARIABLE = "`{0}`"
    PART_FUNCTION = "function `{0}`"
    PART_CLASS = "class `{0}`"
    PART_ARGUMENTS = "its arguments"
    PART_ITEM = "its item's name"
    PART_ALIASES = "which inputs share objects"
    PART_SETTINGS = "a setting"

    # What a task does that makes its result a snapshot. Each follows "it".
    USES = "uses {0}"
    USES_OBJECT = "uses {0} {1}"
    USES_LIBRARY = "uses {0}, which may reach outside"
    USES_UNKNOWN_LIBRARY = (
        'uses {0}, which may reach outside (if not, call flownb.trust_library("{0}"))'
    )
    USES_UNHASHED = "uses a {0}, whose state cannot be read (see flownb.register_fingerprint)"
    USES_UNKEYED = "finds `{0}` by its name in SQL"
    LINGERS = "may still heed an earlier call of `{0}`, which only a restart of the kernel undoes"
    FREES = "may free `{0}`, which other code would notice"
    DEPENDS_ON_TIMING = "depends on how fast its parts run"
    USES_NETWORK = "uses the network"
    SENDS = "sends a {0} request"
    USES_DATABASE = "uses a database"
    USES_QUEUE = "uses a queue"
    USES_OTHER_MACHINE = "uses files or variables on another machine"
    USES_UNSEEN_FILE = "may use a file, through a library, whose name cannot be seen"
    USES_CACHED_FILE = "takes a file's content from a function's cache"
    WRITES_TO = "writes to {0}"
    WRITES_FILE = "writes {0}"
    APPENDS = "adds to {0}"
    STARTS_PROCESS = "starts a subprocess"
    STARTS_BACKGROUND_WORK = "may start something that runs in the background"
    ASKS_FOR_INPUT = "asks for input"
    WAITS_AT_BOOKMARK = "waits at a bookmark"
    READS_CLOCK = "reads the date or time"
    UNSEEDED = "draws unseeded random numbers"
    DRAWS_RANDOM = "draws random numbers"
    CALLS = "calls {0}"
    MAY_CALL = "may call {0}"
    IMPORTS_BY_NAME = "imports a module whose name is worked out"
    UNPICKLES = "unpickles a {0}"
    CHANGES_GLOBAL = "changes the global `{0}`"
    LEAVES_NOTHING = "leaves no value and no file"
    HAS_MAGIC = "has a magic or a shell command"
    RUNS_FLOW = "runs a flow"
    RAISES = "raises {0}"

    # Remarks on a result.
    SNAPSHOT = "a snapshot: it {0}"
    SLOW_SNAPSHOT = "it took {0:.0f} s, and will again in each new run unless it is given --keep"
    OLD_SNAPSHOT = "a snapshot from {0} ago: it {1}"
    ALREADY_RUN = "already run for a plain cell"

    # Items.
    ITEM_COUNTS = "{all:, }"
    ONE_ITEM = "1 item"
    ITEMS = "{0} items"
    ROW_LABEL_CHANGED = "its row's label changed"
    RETRY_ON_CHANGED_ITEM = (
        "its first attempt changed the item in place and then failed, so it cannot be retried. "
        "Have it work on a copy."
    )
    NEW_ITEMS = "new items"
    ITEMS_TO_RUN = "{0} of {1} items to run: {2}"
    ITEM_FAILED = "item {0}: {1}"
    ITEMS_FAILED = "some of its items failed"
    ITEMS_UNLISTED = "its items cannot be listed: {0}"
    CHANGES_ELEMENT = "it changes its element in place"
    ITEM_UNSTORABLE = "an item will run again, as {0}"
    ITEMS_ELSEWHERE = 'task "{0}" of {1} has the same'
    PAUSED_BY_SERVER = "paused whenever the server asked"
    PAUSE_TOO_LONG = "the server asks for a pause of more than {0:g} minutes in all"
    ITEMS_EXPIRED = (
        "{0:,} stored items would be fetched again ({1}). To keep them, give it --keep 1d or "
        "--keep forever. To repeat them, run `{2}` by name with --force."
    )
    WOULD_REPEAT_ITEMS = (
        "starting afresh would repeat {0:,} items that wrote outside in today's unfinished run. "
        "Give --resume to go on with that run, or --fresh to repeat them."
    )
    ITEMS_OUTDATED = (
        "{0:,} stored items would be fetched again ({1}). To keep them, run with --adopt. "
        "To repeat them, run `{2}` by name with --force."
    )

    # Why a cell waits for another.
    AFTER = "after `{0}`: {1}"
    BOTH = "{0}, and {1}"
    GIVES = "it gives `{all:, }`"
    TOLD_TO_FOLLOW = "--after says so"
    MUTATES = "it changes `{all:, }`"
    MAY_MUTATE = "it may change `{all:, }`"
    ASSIGNS = "it assigns `{0}`"
    CHECKS = "it checks `{0}`"
    READS_MUTATED = "it reads `{0}`, which this cell changes"
    READS_MAYBE_MUTATED = "it reads `{0}`, which this cell may change"
    WROTE_FILE = "it writes {0}"
    MAY_WRITE_FILE = "it may write {0}, which this cell uses"
    MAY_READ_FILE = "it may read {0}, which this cell writes"
    READ_FILE = "it reads {0}, which this cell writes"
    MAKES_FOLDER = "it makes a folder"
    MAY_WRITE_SERVICE = "both use {0}, and it may write"
    MAY_READ_SERVICE = "both use {0}, and this cell may write"
    OTHER_RUNS_ALONE = "that cell runs alone: {0}"
    THIS_RUNS_ALONE = "this cell runs alone: {0}"
    BOTH_NEED = "both need `{0}`"
    AT_WRITE_BARRIER = "waited for `{1}` before writing {0}"
    LIFT_BY_SEED = "{0}. Passing random_state= lifts this wait"
    LIFT_BY_COPY = "{0}. If it does not, pass a copy, or give both tasks --shared {1}"

    # Why a cell runs where it does.
    UNANALYSABLE = "it uses {0}, which cannot be analysed"
    MAGIC = "a magic or shell command"
    MAY_CHANGE_SETTING = "it may change a setting"
    ASKS_ABOUT_PAST = "it calls `{0}`"
    READS_LOG = "it reads a file that a logger writes"
    TAKES_OVER = "{0} may redirect what is printed, or change the folder"
    USES_LOCAL_STATE = "it uses `{0}`, which lives in this process"
    THREAD_BOUND = "a {0} works only on its own thread"
    MAY_OPEN_SQLITE = "{0} may open a SQLite connection, which works on one thread only"
    SEEDED_ON_ONE_THREAD = "{0} may heed a seed or an option only on the kernel's thread"
    MOVED_TO_SYNC = "moved to sync: {0}"
    RUNS_ALONE = "runs alone: {0}"
    KEPT_IN_KERNEL = "kept in the kernel: {0}"
    GIL_WAS_HELD = "sent to a process, as another task held the GIL"
    HOLDS_PYPLOT = "holds pyplot, as it may draw"

    # How a task ended, or what held it up.
    UPSTREAM_FAILED = '"{0}" failed'
    UPSTREAM_ENDED = '"{0}" was {1}'
    BLOCKED_BY = '"{0}" {1}, and {2}'
    CELL_ABOVE_FAILED = "a cell above it failed"
    CELL_REMOVED = "its cell was removed"
    CONDITION_MET = "the --until condition came true"
    TIMED_OUT = "timed out after {0:g} s"
    DEADLOCK = "deadlock: {all:; }"
    STALLED = "can make no progress: it waits for {0}"
    WAITS_FOR_ABANDONED = "Waiting for the calls that a stopped run left running."
    RUN_STOPPED = "the run was stopped"
    STOPPED_NOW = "stopped immediately"
    STOPPED_BEFORE_RETRY = "stopped before its retry, after {0}"
    OTHER_TASK_FAILED = "another task failed"
    INTERRUPTED = "interrupted"
    LEFT_AT_SAFE_POINT = "left at a safe point"
    WAITED_FOR = "waited for {0}"
    BLOCKED_LOOP = "blocked the event loop for {0:.2f} s"

    # What a run asks of the user before it can go on.
    TASK_ASKS = 'task "{0}": {1}'
    ASK_TO_DEFINE = (
        "`{0}` was changed in place, and no cell that flownb has seen defines it. "
        "Run the cell that does once more."
    )
    ASK_TO_EXECUTE = (
        "{0} (`{1}`) is needed again, as {2}, but it {3}. "
        "Run that cell yourself if that is safe, or give it %%task."
    )
    ASK_TO_RESTART = (
        '"{0}" would still heed a call of `{1}` that is not above it, and that cannot be undone. '
        "Restart the kernel and run all cells, or put that call above it."
    )
    ASK_FOR_FOREGROUND = 'task "{0}" needs the kernel\'s own thread. Run it in the foreground.'

    # Notes on a whole run.
    RESUMING = (
        "Resuming the run left unfinished at {0} on {1}. "
        "What it fetched is kept; --fresh would fetch it again."
    )
    NOTHING_TO_RESUME = (
        "Starting afresh, as the unfinished run had other parameters. "
        "To resume that one, give the same."
    )
    RESUMING_REDO = "going on with the forced redo of {0} ago; --fresh would drop that"
    NOT_RESUMING = (
        "Starting afresh. A run was left unfinished on {0}; --resume would have continued it."
    )

    __hash__ = object.__hash__  # an enum's own is a Python call

    def __call__(self, *fields: "str | float") -> "Reason":
        return Reason(self, *fields)


ENGLISH = {code: code.value for code in Code}
MUST_RUN = {
    Code.BEFORE_SETTER,
    Code.CHANGE_UNDONE,
    Code.CHANGED_WHILE_USED,
    Code.COMPARED_BY_IDENTITY,
    Code.DAMAGED,
    Code.FILE_NEEDED,
    Code.LEFT_OUT,
    Code.LIBRARY_USED_ABOVE,
    Code.OLD_READING,
    Code.OPTION_NEEDED,
    Code.OUTPUT_CHANGED,
    Code.STATE_MATTERS,
    Code.TABLES_NEEDED,
    Code.TARGET_ADOPTED,
    Code.TARGET_CUT_OFF,
    Code.TARGET_MISSING,
    Code.VALUE_NEEDED,
    Code.VALUE_NEEDED_BY_PLAIN_CELL,
    Code.WRITE_TOO_SOON,
    Code.WRITTEN_ABOVE,
}
"""After any other reason against the result in memory, one from the store may still do."""


class Reason(str):
    """A code with its fields. It is also its own English, so events and views take it as text."""

    code: Code
    fields: tuple[Any, ...]

    def __new__(cls, code: Code, *fields: Any) -> "Reason":
        reason = super().__new__(cls, ENGLISH[code].format(*fields, all=_Joined(fields)))
        reason.code, reason.fields = code, fields
        return reason

    @property
    def must_run(self) -> bool:
        return self.code in MUST_RUN

    def __reduce__(self) -> tuple[Any, ...]:
        return Reason, (self.code, *self.fields)

    def to_json(self) -> list[Any]:
        fields = self.fields and [f.to_json() if isinstance(f, Reason) else f for f in self.fields]
        return [self.code._name_, *fields]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Reason":
        fields = (cls.from_json(f) if isinstance(f, list) else f for f in stored[1:])
        return cls(Code[stored[0]], *fields)


class _Joined(tuple[Any, ...]):
    __slots__ = ()

    def __format__(self, separator: str) -> str:
        return separator.join(self)


def code_of(text: str | None) -> Code | None:
    """Return the code of a reason, or None for other text, such as an error's message."""
    return text.code if isinstance(text, Reason) else None


def joined(*texts: str | None) -> str:
    """Return those of the texts that say something, as the clauses of one sentence."""
    said = [text for text in texts if text]
    return Code.CLAUSES(*said) if len(said) > 1 else next(iter(said), "")


def clauses(text: str) -> tuple[str, ...]:
    """Undo `joined`."""
    if isinstance(text, Reason) and text.code is Code.CLAUSES:
        return tuple(clause for field in text.fields for clause in clauses(field))
    return (text,) if text else ()


def one_wait_a_cell(texts: Iterable[str]) -> list[str]:
    """Merge the reasons to wait for the same cell into the first of them."""
    merged: dict[object, Any] = {}
    for text in dict.fromkeys(texts):
        has_advice = code_of(text) in (Code.LIFT_BY_SEED, Code.LIFT_BY_COPY)
        wait: Any = text.fields[0] if isinstance(text, Reason) and has_advice else text
        key = wait.fields[:1] if code_of(wait) is Code.AFTER else text
        if key in merged:  # advice that lifts one cause no longer lifts the wait
            earlier = merged[key] if merged[key].code is Code.AFTER else merged[key].fields[0]
            merged[key] = Code.AFTER(wait.fields[0], Code.BOTH(earlier.fields[1], wait.fields[1]))
        else:
            merged[key] = text
    return list(merged.values())
