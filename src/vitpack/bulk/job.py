"""`embed_to_store`: brings a store up to date with its inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from unicodedata import normalize

from vitpack.arguments import as_list, other_normal_forms
from vitpack.bulk.embedding import Outcome, ShardTally, embed_entries, members
from vitpack.bulk.locations import Location, cause_of, escape, unescape
from vitpack.bulk.pruning import Pruning
from vitpack.bulk.roots import follow_root
from vitpack.bulk.sources import PathLike, Sources, is_input
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.lists import ListOptions
from vitpack.bulk.sources.passing import EXCLUDED, REPEATED, PassedOver
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store import tidying
from vitpack.bulk.store.index import Index, SeenIds
from vitpack.bulk.store.lock import write_lock
from vitpack.bulk.store.manifest import Manifest, existing_manifest
from vitpack.bulk.store.parts import OWN_COLUMNS, UNFINISHED, list_parts
from vitpack.bulk.store.writer import Writer
from vitpack.engine import Engine
from vitpack.errors import InputError, VitpackError
from vitpack.model.model import Model, engine_of
from vitpack.spec import DecodeSettings

Embed = Callable[[Iterable[Item | Shard]], Iterator[Outcome]]


@dataclass
class JobReport:
    """Counts of inputs. `last_error` is the message of the latest that failed."""

    embedded: int = 0
    unchanged: int = 0
    failed: int = 0
    pruned: int = 0
    last_error: str | None = None
    passed_over: int = 0
    passed_over_by_kind: dict[str, int] = field(default_factory=dict)  # a suffix, or a reason


def embed_to_store(
    model: Model,
    inputs: PathLike | Iterable[PathLike],
    store: PathLike,
    *,
    root: PathLike | None = None,
    column: str | None = None,
    id_column: str | None = None,
    keep_columns: Sequence[str] = (),
    texts: bool = False,
    prune: bool = False,
    ray: str | None = None,
    devices: Sequence[str] = (),
    commit_seconds: float = 20.0,
    on_progress: Callable[[JobReport], None] | None = None,
    exclude: PathLike | Iterable[PathLike] = (),
) -> JobReport:
    """Embeds the inputs that are new, changed or failed before, as `vitpack embed` does."""
    engine = engine_of(model)
    kept = list(dict.fromkeys(_strings(keep_columns, "keep_columns")))
    if taken := [name for name in kept if name.lower() in OWN_COLUMNS]:
        raise InputError(f"the store has its own column {taken[0]!r}; rename the list's to keep it")
    if not (isinstance(commit_seconds, int | float) and commit_seconds > 0):
        raise InputError(f"commit_seconds must be above 0, not {commit_seconds!r}")
    for name, value in (("column", column), ("id_column", id_column), ("ray", ray)):
        if not isinstance(value, str | None):
            raise InputError(f"{name} must be a string, not {value!r}")
    if on_progress is not None and not callable(on_progress):
        raise InputError(f"on_progress must be a function, not {on_progress!r}")
    place, stored = Location.parse(store), existing_manifest(store)
    if root is None and stored is not None and stored.root is not None:
        root = unescape(stored.root)
    if stored is not None and set(kept) == set(stored.columns):
        kept = list(stored.columns)  # fingerprints and parts depend on the order
    globs = [] if exclude is None else as_list(exclude)
    sources = Sources(inputs, root, ListOptions(column, id_column, kept, texts), globs)
    fields = sources.kept_fields()
    manifest = Manifest.of(engine.info, texts, fields, sources.root)
    embed = _choose_workers(engine, texts, ray, _strings(devices, "devices"))
    try:
        if stored is not None:
            stored.require_match(manifest, fields, place)
        sources.require_some(each=prune)
        place.make_folder()
        with write_lock(place):
            existing = Manifest.read(place)  # it may have appeared or changed meanwhile
            if existing is None:
                manifest.write(place)
            else:
                existing.require_match(manifest, fields, place)
                follow_root(place, existing, sources.root)
            settings = DecodeSettings() if texts else engine.info.images.decoding
            job = _Job(sources, place, manifest.dim, settings, prune, on_progress)
            return job.run(embed, commit_seconds)
    except OSError as error:
        raise VitpackError(
            f"the job stopped, as {place} or an input could not be written or read: "
            f"{cause_of(error)}. What was committed is safe; mend that and run the job again"
        ) from error


def _strings(values: object, name: str) -> list[str]:
    listed = [] if values is None else as_list(values)
    if not all(isinstance(value, str) for value in listed):
        raise InputError(f"{name} must be strings, not {values!r}")
    return listed


def _choose_workers(engine: Engine, texts: bool, ray: str | None, devices: Sequence[str]) -> Embed:
    if engine.info.options.get("parallel"):
        raise VitpackError("a store has one writer; load without parallel=, and pass devices=")
    if devices and ray is not None:
        raise VitpackError("Ray chooses the devices itself; give one of the two")
    if devices:
        from vitpack.bulk.replicated import embed_on_replicas

        return partial(embed_on_replicas, devices, engine, texts=texts)
    if ray is None:
        return partial(embed_entries, engine, texts=texts)
    from vitpack.bulk.cluster import embed_on_cluster

    return partial(embed_on_cluster, ray, engine, texts=texts)


def _meaning(item: Item) -> str:
    """Equal for two inputs of one id if the second would add nothing to the store."""
    if isinstance(item.content, Location):  # the file, and its kept columns
        return normalize("NFC", item.source) + item.fingerprint.partition("+")[2]
    is_bad_row = isinstance(item.content, InputError) and item.row_id
    return item.source if is_bad_row else item.fingerprint


class _Job:
    def __init__(
        self,
        sources: Sources,
        store: Location,
        dim: int,
        settings: DecodeSettings,
        prune: bool,
        on_progress: Callable[[JobReport], None] | None,
    ) -> None:
        self._sources, self._store, self._settings, self._prune = sources, store, settings, prune
        self._on_progress = on_progress or (lambda report: None)
        self._writer = Writer(store, dim, sources.kept_fields())
        self._index = Index(list_parts(store))
        self._has_outdated = any(rows.any() for rows in self._index.outdated.values())
        self._seen = SeenIds()
        self._stale: set[str] = set()  # ids whose rows stand for something that is no more
        self._shards: dict[str, Shard] = {}  # those that this job met, by fingerprint
        self._pruning = Pruning(sources, self._seen)
        self._report = JobReport()

    def run(self, embed: Embed, commit_seconds: float) -> JobReport:
        with self._writer.committing_every(commit_seconds):
            for outcome in embed(self._pending()):
                self._record(outcome)
        self._tidy()
        return self._report

    def _pending(self) -> Iterator[Item | Shard]:
        for entry in self._sources:
            if isinstance(entry, PassedOver):
                self._pass_over({entry.kind: 1})
            elif isinstance(entry, Item):
                yield from filter(self._needs_work, [self._under_stored_id(entry)])
            elif self._seen.add(entry.id, entry.fingerprint) is None:
                yield from self._pending_in(entry)
            else:
                self._pass_over({REPEATED.kind: 1})

    def _under_stored_id(self, item: Item) -> Item:
        """A copy to another system can change the Unicode normal form of a file's name."""
        if item.id.isascii() or not isinstance(item.content, Location) or item.id in self._index:
            return item
        forms = other_normal_forms(item.id)
        stored = (other for other in forms if self._index.is_current(other, item.fingerprint))
        return replace(item, id=next(stored, item.id))

    def _pending_in(self, shard: Shard) -> Iterator[Item | Shard]:
        self._shards[shard.fingerprint] = shard
        stored = self._index.count(shard.fingerprint)
        if stored == self._writer.images_in(shard.fingerprint):
            self._report.unchanged += stored
            self._pass_over(self._writer.passed_over[shard.fingerprint])
            return
        self._writer.errors.pop(shard.id, None)
        if not stored:
            yield shard  # whole, so that another machine can be the one to read it
            return
        for item in members(shard, self._settings, self._note_shard):
            if item.id == shard.id and isinstance(item.content, InputError):
                self._fail(item, item.content.reason)
            elif self._needs_work(item):
                yield item

    def _needs_work(self, item: Item) -> bool:
        if item.excluded:
            self._pruning.note_excluded(item.id)
            self._pass_over({EXCLUDED.kind: 1})
            return False
        current = self._index.is_current(item.id, item.fingerprint)
        if not current and item.id not in self._index and not is_input(item):
            self._pass_over({PassedOver.by_suffix(item.source).kind: 1})
            return False
        if (same := self._seen.add(item.id, _meaning(item))) is not None:
            if same:
                self._pass_over({REPEATED.kind: 1})
            else:
                self._fail_as_clash(item)
            return False
        if current:
            self._report.unchanged += 1
            self._on_progress(self._report)
        elif isinstance(item.content, InputError):
            self._fail(item, item.content.reason)
        return not current and not isinstance(item.content, InputError)

    def _record(self, outcome: Outcome) -> None:
        self._writer.add(outcome.items, outcome.vectors, outcome.precision)
        for tally in outcome.shards:
            self._note_shard(tally)
        self._report.embedded += len(outcome.items)
        for item in (*outcome.items, *(item for item, _ in outcome.failures)):
            from_shard = item.fingerprint in self._shards
            repeated = from_shard and self._seen.add(item.id, item.fingerprint)
            self._has_outdated |= bool(repeated) or item.id in self._index
        for item, reason in outcome.failures:
            self._fail(item, reason)
        self._on_progress(self._report)

    def _note_shard(self, tally: ShardTally) -> None:
        if tally.images is not None:
            self._writer.note_shard(tally.fingerprint, tally.images, tally.passed_over)
        self._pass_over(tally.passed_over)

    def _pass_over(self, counts: Mapping[str, int]) -> None:
        by_kind = self._report.passed_over_by_kind
        for kind, count in counts.items():
            by_kind[kind] = by_kind.get(kind, 0) + count
            self._report.passed_over += count
        self._on_progress(self._report)

    def _fail_as_clash(self, item: Item) -> None:
        reason = f"the id {item.id!r} is already that of another input"
        if item.row_id:  # both spellings, since the store's note has both kinds of reader
            reason += "; to keep both, name a column of unique ids with --id-column (id_column=)"
        clash_id = f"{item.row_id or item.id} (again, at {item.source})"
        self._seen.add(clash_id, "")
        self._fail(replace(item, id=clash_id, fingerprint=""), reason)

    def _fail(self, item: Item, reason: str) -> None:
        reason = escape(reason)
        self._report.failed += 1
        self._report.last_error = reason if item.source in reason else f"{item.id}: {reason}"
        stored = item.id in self._index
        # An input that is only out of reach keeps its row. One that changed for the worse does not.
        missing = item.gone and self._prune
        if stored and item.fingerprint:
            self._stale.add(item.id)
        elif stored and missing:
            self._pruning.note_missing(item.id)
        if not stored or missing or item.id in self._stale:
            self._writer.errors[item.id] = reason
        self._on_progress(self._report)

    def _tidy(self) -> None:
        del self._index
        store, writer = self._store, self._writer
        if self._has_outdated:
            tidying.drop_outdated(store)
        if self._stale:
            tidying.drop_where(store, lambda item_id, *_: item_id in self._stale)
        if self._prune:
            for fingerprint, shard in self._shards.items():
                if writer.images_in(fingerprint) is not None:
                    self._pruning.note_whole_shard(shard)
            self._report.pruned = tidying.drop_where(store, self._pruning.is_gone)
        for item_id in list(filter(self._pruning.was_removed, writer.errors)):
            del writer.errors[item_id]
        tidying.merge_small_parts(store, writer)
        writer.commit()
        (store / UNFINISHED).delete()
