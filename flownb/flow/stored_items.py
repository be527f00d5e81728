"""Items that are each stored alone, so that only new and unfinished ones run."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from flownb.cache import rules
from flownb.cache.keys import Key, source_of
from flownb.cache.results import Made, Output, Stale, past, stored_output
from flownb.cache.rules import Terms
from flownb.cache.store import Entry
from flownb.engine import events as ev
from flownb.engine.graph import Node
from flownb.flow.items import Batch, Item
from flownb.flow.keeping import FORCED, LEAVES_NOTHING, Keeper, localised, packed, tokens_for
from flownb.flow.options import Options
from flownb.tracing.output import shell
from flownb.tracing.trace import Effects
from flownb.values.fingerprint import Fingerprint, digest_of, fingerprint
from flownb.values.pickling import unpack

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
        self._look_up(task, forceable)

    def _look_up(self, task: str, forceable: bool) -> None:
        keeper, key = self._keeper, self._key
        keeper.results.expect(len(self._names))
        twin = cache(partial(keeper.store.other_with, key.digest, keeper.results.flow, task))
        for index, name in enumerate(self._names):
            found = keeper.find(name, key, self._terms, task if forceable else None)
            if isinstance(found, Stale) and found.reason != FORCED:
                found = self._adopt(name, task, found, twin()) or found
            stale = self._load(index, found) if isinstance(found, Entry) else found
            if stale:
                if stale.earlier and past(stale.earlier).effects.snapshot:
                    self.repeats.append(stale.reason)
                stale.earlier = None
                self._stale[index] = stale
        keeper.results.forget_rows()

    def _adopt(
        self, name: str, task: str, stale: Stale, twin: tuple[str, str] | None
    ) -> Entry | Stale | None:
        """Take over the item from a task that was renamed, or from any if the run is told to.

        `twin` is the flow and name of another task with the same code and inputs.
        """
        keeper, told = self._keeper, self._keeper.adopts(task)
        renamed = False
        if twin and not stale.earlier:
            theirs = twin[1] + name.removeprefix(task)
            stale.earlier = next(keeper.store.find(twin[0], theirs, self._key.digest), None)
            if stale.earlier and not (renamed := keeper.has_gone(*twin)):
                stale.reason = f'task "{twin[1]}" of {twin[0]} has the same'
        if not stale.earlier or not (told or renamed):
            return None
        keeper.results.adopt(name, self._key, stale.earlier, as_current=told)
        if renamed:
            keeper.store.delete([stale.earlier.id])
        return keeper.find(name, self._key, self._terms, None)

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
        # With nobody to ask, a schedule must go on, unless it was told never to pay twice.
        may_stop = self._terms.keep == "forever" or _someone_is_watching()
        if len(self.repeats) > MOST_REPEATED and may_stop:
            too_old = self.repeats[0].startswith((rules.SNAPSHOT, "its result is"))
            keep = "give it --keep 1d or --keep forever" if too_old else "run with --adopt"
            reason = (
                f"{len(self.repeats):,} stored items would be fetched again ({self.repeats[0]}). "
                f"To keep them, {keep}. To repeat them, run `{name}` by name with --force."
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
            made = Made(effects, packed(result, found, self._tokens, info), output, info)
            if "unstored" in info and not self._warned:
                self._warned = True
                keeper.note(f'An item of "{self.node.name}" will run again, as {info["unstored"]}.')
            name, stale = self._names[index], self._stale[index]
            entry = keeper.results.save(name, self._key, made, self._terms, stale)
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
