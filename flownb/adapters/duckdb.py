"""DuckDB. Its compiled code opens files unseen, so its calls are wrapped and their SQL is read.

All its databases in memory are one resource. That cannot be stored, so it is brought back by
emptying them and running again the cells that wrote to them. Any other database is a snapshot.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from flownb.adapters.base import Adapter, CallSite, Forecast
from flownb.engine.access import DATABASE, Kind, Resource, file, url
from flownb.engine.context import observer, unobserved
from flownb.engine.reasons import Code

STATE = Resource(Kind.STATE, "DuckDB's tables", "duckdb")
_IN_MEMORY = (None, "", ":memory:")
_RUNS_SQL = "execute executemany from_query query sql".split()
_TAKES_EXPRESSIONS = "aggregate filter order project query select table_function".split()
_READS = re.compile(r"read_\w+|from_(csv_auto|parquet)")
_FETCHES = re.compile(r"fetch\w*|to_arrow_\w+|arrow|df|pl|tf|torch")
_WRITES_FILE = "to_csv to_parquet write_csv write_parquet".split()
_WRITES = """append begin commit create create_function create_view insert insert_into register
    register_filesystem remove_function rollback to_table to_view unregister update""".split()
_TOKEN = re.compile(
    r"""--.*|/\*[\s\S]*?\*/|'(?:''|[^'])*'|"(?:""|[^"])*"|[\w./*-]*\w\.[a-z]+\b|\w+|\S"""
)
_QUERIES = frozenset(
    "( describe from pivot select show summarize table unpivot values with".split()
)
_BEFORE_A_TABLE = ", describe from join pivot summarize table unpivot".split()
_UNSTEADY = re.compile(
    r"random|(gen_random_)?uuid(v[47])?|now|today|(get_)?current_\w*(date|time|timestamp)|"
    r"localtime(stamp)?|transaction_timestamp|tablesample|getenv|analyze"
)
_READER = re.compile(r"read_\w+|\w+_scan|glob|parquet_\w+|sniff_csv|st_read|query(_table)?")
_epochs = count(1)


@dataclass(eq=False)
class _Database:
    is_known: bool  # it is in memory, and every change to it was made by a cell and was seen
    maker: object = None  # the trace that it was made under
    is_written: bool = False  # since it was last asked
    has_result: bool = False  # that is yet to be fetched, perhaps by the next cell
    views: dict[str, set[str]] = field(default_factory=dict)  # the words in each


class DuckDB(Adapter):
    is_self_contained = True
    state = STATE

    def __init__(self) -> None:
        self._databases: WeakKeyDictionary[Any, _Database] = WeakKeyDictionary()  # by connection
        self._epoch: int | None = None
        self._default: Any = None  # held, or its wrapper object would come and go

    def predict(self, call: CallSite, forecast: Forecast) -> None:
        forecast.runs_sql |= call.name in (*_RUNS_SQL, "table", "view")
        first = call.text(0) or call.text("database")
        if call.dotted.endswith("duckdb.connect") and first not in _IN_MEMORY:
            forecast.access.reads.add(DATABASE)
        for path, is_written in _files(_tokens(first or "")) if call.name in _RUNS_SQL else ():
            used = forecast.access.writes if is_written else forecast.access.reads
            used.add(url(path) if "://" in path else file(path))

    def is_handle(self, client: Any) -> bool:
        if type(client).__name__ == "DuckDBPyConnection":
            return client in self._databases and self._databases[client].is_known
        return self._default is not None  # a relation, whose maker was seen to use its connection

    def get(self) -> Any:
        # One that was made, filled and dropped by a single cell has left nothing.
        for database in list(self._databases.values()):
            if (database.is_written or database.has_result) and database.is_known:
                self._epoch = next(_epochs)
            database.is_written = database.has_result = False
        return self._epoch

    def put(self, value: Any) -> None:
        import duckdb

        known = {connection: d for connection, d in self._databases.items() if d.is_known}
        with unobserved():
            for connection in known:
                with suppress(duckdb.TransactionException, duckdb.ConnectionException):
                    connection.rollback()
            for database, connection in {d: c for c, d in known.items()}.items():
                with suppress(duckdb.ConnectionException):  # it has been closed
                    _empty(connection)
                database.is_known, database.views = True, {}
        self.get()
        self._epoch = None

    def watch(self) -> None:
        if self._default is not None:
            return
        import duckdb

        self._default = duckdb.default_connection()
        made = "from duckdb_tables() select 1 union from duckdb_views() select 1 where not internal"
        self._databases[self._default] = _Database(not self._default.execute(made).fetchall())
        watched = [*_RUNS_SQL, *_TAKES_EXPRESSIONS, *_WRITES_FILE, *_WRITES]
        watched += ["connect", "cursor", "duplicate", "close"]
        for owner in (duckdb, duckdb.DuckDBPyConnection, duckdb.DuckDBPyRelation):
            for name in [
                n
                for n in vars(owner)
                if n in watched or _READS.fullmatch(n) or _FETCHES.fullmatch(n)
            ]:
                setattr(
                    owner, name, self._watching(name, getattr(owner, name), owner is not duckdb)
                )

    def _watching(self, name: str, real: Callable[..., Any], is_method: bool) -> Any:
        @wraps(real)
        def watching(*args: Any, **options: Any) -> Any:
            caller, trace = sys._getframe(1), observer.get()
            trace = None if trace is None or trace.closed else trace
            default = sys.modules["duckdb"].default_connection()
            subject = args[0] if is_method else options.get("connection") or default
            given = [*args[is_method:], *options.values()]
            with unobserved():
                self._note(name, subject, given, caller, trace)
            # DuckDB looks for frames among its caller's variables, so it gets a frame with those.
            variables = {**caller.f_locals, "__call": (real, args, options)}
            result = eval(_forwarding(), caller.f_globals, variables)
            if name == "connect":
                path = args[0] if args else options.get("database")
                is_known = trace is not None and path in _IN_MEMORY
                self._databases.setdefault(result, _Database(is_known, trace))
                self._note("", result, [], caller, trace)
            elif name in ("cursor", "duplicate") and subject in self._databases:
                self._databases[result] = self._databases[subject]
            elif name == "close":
                self._databases.pop(subject, None)
            return result

        watching.__module__ = real.__module__ if is_method else "duckdb"
        watching.__qualname__ = name
        return watching

    def _note(self, name: str, subject: Any, given: list[Any], caller: Any, trace: Any) -> None:
        texts, is_sql = list(_texts(given)), name in _RUNS_SQL or name in _TAKES_EXPRESSIONS
        is_relation = type(subject).__name__ == "DuckDBPyRelation"
        is_statement = name in _RUNS_SQL and not is_relation  # the other texts are its parameters
        tokens = _tokens(" ".join(texts[:1] if is_statement else texts)) if is_sql else []
        words = [token.lower() for token in tokens]
        starts = {word for before, word in zip([";", *words], words, strict=False) if before == ";"}
        is_write = name in _WRITES or (is_statement and _writes(starts, words))
        databases = []
        if is_relation and is_write:  # it does not tell which connection it came from
            databases = list(self._databases.values())
        elif not is_relation and name != "connect":
            databases = [self._databases.get(subject) or _Database(False)]
        is_followed = bool(trace and trace.may_change_state)
        for database in databases:
            is_seen = is_followed or (trace is not None and database.maker is trace)
            database.is_known &= (is_seen or not is_write) and "attach" not in starts
            database.is_written |= is_write
            if name == "execute" or _FETCHES.fullmatch(name):
                database.has_result = name == "execute" and is_followed and starts <= _QUERIES
            if "create" in starts and "view" in words[:6]:
                database.views[words[[*words, "as"].index("as") - 1]] = {*tokens}
        if trace is None:
            return
        # Only a cell's key holds what other cells have put into the default database.
        is_unkeyed = subject is self._default and self._epoch is not None and not is_followed
        if is_unkeyed or not all(database.is_known for database in databases):
            trace.outside(Code.USES_DATABASE())
        _note_files(name, tokens, texts, trace)
        if unsteady := next((w for n, w in enumerate(words) if _is_unsteady(words, n)), None):
            trace.outside(Code.CALLS(unsteady), external=False)
        hidden = (d.views.get(word, ()) for d in databases for word in words)
        trace.look_up({token.strip('"') for token in set(tokens).union(*hidden)}, caller)


def _writes(starts: set[str], words: list[str]) -> bool:
    is_export = starts == {"copy"} and "to" in words
    changes = {"insert", "update", "delete", "nextval"}
    return not (is_export or starts <= _QUERIES | {";", "explain"}) or not changes.isdisjoint(words)


def _is_unsteady(words: list[str], place: int) -> bool:
    word, after = words[place], words[place + 1 : place + 2]
    if word in ("sample", "tablesample"):
        is_clause = word == "tablesample" or words[place - 1] == "using"
        return is_clause and "repeatable" not in words[place:]
    return bool(_UNSTEADY.fullmatch(word)) and (after == ["("] or "time" in word or "date" in word)


@cache
def _forwarding() -> Any:
    return compile("__call[0](*__call[1], **__call[2])", inspect.getfile(DuckDB), "eval")


def _texts(values: Any) -> Iterator[str]:
    for value in values[:100]:
        if isinstance(value, str | os.PathLike):
            yield os.fspath(value)
        elif isinstance(value, list | tuple | dict):
            yield from _texts([*value.values()] if isinstance(value, dict) else value)
        elif type(value).__name__ == "Statement":
            yield value.query


def _tokens(sql: str) -> list[str]:
    return [token for token in _TOKEN.findall(sql) if not token.startswith(("--", "/*"))]


def _files(tokens: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each piece of a statement that stands where a path may, and whether it is written."""
    words, inside, verb = [token.lower() for token in tokens], False, ""
    for place, token in enumerate(tokens):
        before = words[place - 1] if place else ""
        is_first = before == "(" and place > 1 and bool(_READER.fullmatch(words[place - 2]))
        inside = (is_first and token == "[") or (inside and token != "]")
        path = token[1:-1].replace(token[0] * 2, token[0]) if token[0] in "'\"" else token
        has_suffix = re.search(r"\.(csv|tsv|parquet|(nd)?json|jsonl|gz|zst|xlsx|db)$", path, re.I)
        is_text = token[0] == "'"
        verb = words[place] if before in ("", ";") else verb
        if verb in ("copy", "export", "import") and before in ("from", "to", "database"):
            if is_text or has_suffix:
                yield path, before == "to" or verb == "export"
            continue
        is_table = has_suffix or (is_text and before != "," and re.search(r"[\w*]\.\w+$|://", path))
        if (is_text and (is_first or inside)) or (is_table and before in _BEFORE_A_TABLE):
            yield path, False


def _note_files(name: str, tokens: list[str], texts: list[str], trace: Any) -> None:
    found = list(_files(tokens))
    if _READS.fullmatch(name) or name in _WRITES_FILE or name == "table_function":
        found += [
            (text, name in _WRITES_FILE) for text in (texts[:1] if name in _WRITES_FILE else texts)
        ]
    for place, token in enumerate(tokens):
        first, after = [*tokens[place + 2 : place + 4], "", ""][:2]
        if _READER.fullmatch(token.lower()) and tokens[place + 1 : place + 2] == ["("]:
            if first in ("?", "$"):
                found += [(text, False) for text in texts[1:]]
            elif "query" in token.lower() or not (
                first == "[" or (first[:1] == "'" and after in ",)")
            ):
                trace.outside(Code.USES_UNSEEN_FILE(), external=False)
    for path, is_written in found:
        trace.use_natively(path, is_written=is_written)


def _empty(connection: Any) -> None:
    for kind in ("view", "table"):
        temporary = f"select {kind}_name from duckdb_{kind}s() where temporary and not internal"
        for (name,) in connection.execute(temporary).fetchall():
            connection.execute(f"""drop {kind} temp."{name.replace('"', '""')}" """)
    connection.execute(
        "attach ':memory:' as flownb; use flownb; detach memory; "
        "attach ':memory:' as memory; use memory; detach flownb"
    )


ADAPTER = DuckDB()
