"""Items that are each stored alone, so that only new and unfinished ones run."""

from collections.abc import Mapping
from typing import Any

from flownb.analysis.effects import Effects
from flownb.analysis.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.analysis.pickling import pack, unpack
from flownb.analysis.secrets import without_secrets
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.items import Batch, Item
from flownb.flow.keeping import LEAVES_NOTHING, Keeper, localised, tokens_for
from flownb.flow.options import Options
from flownb.lanes.output import shell
from flownb.reuse import rules
from flownb.reuse.keys import Key, source_of
from flownb.reuse.results import TRIVIAL_SECONDS, Output, Stale, past, stored_output
from flownb.reuse.rules import Terms
from flownb.reuse.store import Entry

MOST_REPEATED = 100


class StoredBatch(Batch):
    def __init__(
        self,
        node: Node,
        options: Options,
        collection: Any,
        keeper: Keeper,
        key: Key,
        terms: Terms,
        task: str,
        forceable: bool = True,
    ) -> None:
        super().__init__(node, options, collection)
        self._keeper, self._key, self._terms = keeper, key, terms
        rows = hasattr(collection, "iterrows")
        labelled = rows and any(".name" in (source_of(s) or ".name") for s in key.sources.values())
        self._names = [f"{task}[{item}]" for item in self.keys(reads_labels=labelled)]
        self._tokens, self._definitions = tokens_for(key.definitions)
        self._digests = [""] * len(self.values)
        self._stale: dict[int, Stale] = {}
        self._warned = False
        self._saved: list[int] = []
        self.summary = Fingerprint("")  # of all results together
        self.effects = Effects()  # the same
        self.output: Output = []
        self.oldest: float | None = None
        self.repeats: list[str] = []  # for each stored outside item that would run again, why
        shape = (
            list(collection) if isinstance(collection, Mapping) else getattr(collection, "index", 0)
        )
        self._shape = "" if callable(shape) else fingerprint(shape, by_value=True).digest
        keeper.results.expect(len(self._names))
        for index, name in enumerate(self._names):
            found = keeper.find(name, key, terms, task if forceable else None)
            if isinstance(found, Entry):
                found = self._load(index, found)  # type: ignore[assignment]
            if isinstance(found, Stale):
                if found.earlier and past(found.earlier).effects.snapshot:
                    self.repeats.append(found.reason)
                found.earlier = None
                self._stale[index] = found
        keeper.results.forget_rows()

    def _load(self, index: int, entry: Entry) -> Stale | None:
        try:
            result = unpack(self._keeper.store.load(entry, 0), self._definitions.__getitem__)
        except Exception:
            return Stale("its stored value is damaged", None, [entry.id])
        self.reuse(index, result)
        self._keeper.results.use(entry, self._terms)
        traits = entry.info.get("traits", {})
        found = (
            fingerprint(result)
            if "set" in traits
            else Fingerprint(entry.info["digest"], traits=traits)
        )
        self._count(index, found, past(entry).effects)
        self.output += stored_output(entry)
        self.oldest = min(entry.created, self.oldest or entry.created)
        return None

    def _count(self, index: int, found: Fingerprint, effects: Effects) -> None:
        self._digests[index] = found.digest
        self.summary.traits |= found.traits
        total = self.effects
        total.looks |= effects.looks
        total.writes |= effects.writes
        total.appends |= effects.appends
        total.environ |= effects.environ
        for name in ("folder", "snapshot", "external", "every_run"):
            setattr(total, name, getattr(total, name) or getattr(effects, name))

    def why(self) -> str:
        """Why items are to run, or nothing."""
        first = next(iter(self._stale.values()), None)
        return (
            f"{len(self._stale)} of {len(self.values)} items to run: {first.reason}"
            if first
            else ""
        )

    def launch(self, now: float) -> list[ev.Event]:
        name = self.node.name
        if len(self.repeats) > MOST_REPEATED and _someone_is_watching():
            keep = "keep them, give the task --keep 1d or --keep forever. To "
            offer = keep if self.repeats[0].startswith((rules.SNAPSHOT, "its result is")) else ""
            reason = (
                f"{len(self.repeats):,} stored items would be fetched again ({self.repeats[0]}). "
                f"To {offer}repeat them, use `%flow run {name} --force`, or force=True."
            )
            return [
                ev.Noted(now, "", f'task "{name}": {reason}'),
                ev.Ended(now, name, "stopped", 0, reason),
            ]
        notes = [ev.Noted(now, name, self.why())] if self._stale else []
        return [*notes, *super().launch(now)]

    def save(self, item: Item, result: object, effects: Effects) -> None:
        index, keeper = item.index, self._keeper
        effects, found = localised(effects, item.lane), fingerprint(result)
        if result is None and not effects.writes:
            effects.outside(LEAVES_NOTHING, external=False)
        self.results[index] = result
        output = keeper.output(item.name)
        if self._terms.keep != "never":
            info: dict[str, Any] = {"digest": found.digest, "traits": found.traits}
            values = []
            try:
                values.append(without_secrets(pack(result, self._tokens)))
            except Exception as error:
                info["unstored"] = f"its value cannot be stored: {error}"
                warning = f'An item of "{self.node.name}" will run again, as {info["unstored"]}.'
                if not self._warned:
                    self._warned = True
                    keeper.note(warning)
            stale = self._stale[index]
            entry = keeper.results.save(
                self._names[index],
                self._key,
                effects,
                values,
                output,
                self._terms,
                stale,
                effects.seconds < TRIVIAL_SECONDS,
                **info,
            )
            self._saved.append(entry.id)
        self.output += output
        self._count(index, found, effects)

    def forget(self) -> None:
        """This run's results turned out to be unsound."""
        self._keeper.store.delete(self._saved)

    def verdict(self, now: float) -> ev.Ended:
        self.summary.digest = digest_of(self._digests, self._shape)
        end = super().verdict(now)
        if self.errors:
            self._keeper.incomplete.add(self.node.name)
        if self.effects.snapshot:
            ago = f" from {rules.age(self.oldest)} ago" if self.oldest else ""
            end.reason += f"; a snapshot{ago}: it {self.effects.snapshot}"
        return end


def _someone_is_watching() -> bool:
    """A notebook that a program executes, such as nbclient, does not offer input."""
    running = shell()
    return running is not None and getattr(getattr(running, "kernel", None), "_allow_stdin", True)
