"""Turns a result store of format 1 into format 2.

Format 1 named the parts of a key in English, kept reasons as English, and told process state from
variables by angle brackets. Every result is carried over by renaming, and its values are not
touched. Its digests lack their details, so `Cache.find` completes its key when it is first used.
"""

import re
from typing import Any

from flownb.cache.keys import Key, Part
from flownb.engine.access import Kind, Resource
from flownb.engine.reasons import Code
from flownb.tracing.trace import Trace
from flownb.values.digests import digest_of

# `flownb run` had a journal entry of its own, which now is the entry of its run.
_COMMAND = """tasks = '["the notebook"]'"""
MIGRATION = f"""
    create table format_1_results(id integer primary key, sealed integer not null);
    insert into format_1_results select id, sealed from results;
    create table was_format_1 as select 1 as yes from results limit 1;
    insert into unfinished
        select flow, '{digest_of([], "")}', since, left_at, '[]', 1 from unfinished
        where {_COMMAND} and params = '{digest_of([], [], "the notebook")}'
        on conflict do update set since = min(since, excluded.since), whole = 1;
    delete from unfinished where {_COMMAND};
    alter table unfinished add column ran real not null default 0;
    alter table unfinished add column failures blob not null default x'';
    update unfinished set ran = left_at - since;
    create table redone(
        flow text not null, params text not null, task text not null, since real not null,
        primary key (flow, params, task)) without rowid;
    alter table results add column seconds real not null default 0;
    alter table results add column kept_until real not null default 0;
    alter table results add column portable text;
    create index results_by_portable on results(portable) where portable is not null;
    alter table runs add column source text not null default '';
    alter table runs add column swept integer not null default 0;
    alter table runs add column sealed integer not null default 0;
    alter table runs add column about blob not null default x'';
    create table steps(run integer primary key, steps blob not null);
    create table chains(chain text primary key, result integer not null) without rowid;
"""
_PARTS = {
    "its code": Part.CODE,
    "its arguments": Part.ARGUMENTS,
    "its item's name": Part.ITEM,
    "which inputs share objects": Part.ALIASES,
    "a setting": Part.SETTINGS,
}
_NAMED_PARTS = {
    "": Part.VARIABLE,
    "input": Part.INPUT,
    "function": Part.FUNCTION,
    "class": Part.CLASS,
}


def translate(key: str, old: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a row's new key and info."""
    info = {name: old[name] for name in old.keys() & {"values", "output", "digest", "traits"}}
    info["parts"] = {_part(label): digest for label, digest in old["parts"].items()}
    info["facts"] = {"packages": old["versions"], "format": 1}
    effects = dict(old.get("effects", {}))
    effects["reads"] = effects.pop("looks", [])
    for name in effects.keys() & {"snapshot", "external"}:
        effects[name] = _recorded(effects[name])
    trace = Trace.from_json(effects)
    if touched := trace.to_json():
        info["trace"] = touched
    if "unstored" in old:
        info["unstored"] = _recorded(old["unstored"])
    if "reach" in old:
        info["origin"] = old["reach"]
    if "bundles" in old:
        info["origin"] = digest_of(key, trace.inputs, "")
        info["groups"] = list(map(_group, old["bundles"]))
        info["conditions"] = _conditions(old["conditions"])
    return Key(info["parts"]).digest, info


def _recorded(english: str) -> list[Any]:
    return Code.RECORDED(english).to_json()


def _part(label: str) -> str:
    if match := re.fullmatch(r"(\w*) ?`(.*)`", label, re.DOTALL):
        return _NAMED_PARTS[match[1]].of(match[2])
    return _PARTS[label]


def _resource(name: str) -> Resource:
    if not name.startswith("<"):
        return Resource(Kind.VARIABLE, name)
    name = name[1:-1]
    if name in ("random", "numpy.random"):
        return Resource(Kind.GENERATOR, name)
    if ":" in name:
        owner, _, name = name.partition(":")
        return Resource(Kind.SETTING, name, owner)
    owner, _, name = name.rpartition(".")
    return Resource(Kind.GLOBAL, name, owner)


def _group(bundle: dict[str, Any]) -> dict[str, Any]:
    group = {name: value for name, value in bundle.items() if name != "names"}
    group["versions"] = [[_resource(name), *about] for name, about in bundle["names"].items()]
    return group


def _conditions(old: dict[str, Any]) -> dict[str, Any]:
    conditions = dict(old)
    if "generators" in old:
        conditions["generators"] = {name[1:-1]: d for name, d in old["generators"].items()}
    if "partial" in old:
        conditions["partial"] = _recorded(old["partial"])
    return conditions
