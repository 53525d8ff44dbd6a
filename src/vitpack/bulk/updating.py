"""One pass over a job's inputs, which accounts for each and records what became of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from vitpack.bulk.embedding import Outcome, ShardTally, members
from vitpack.bulk.isolation import KILLS
from vitpack.bulk.locations import Location, escape
from vitpack.bulk.moves.matching import Move, Moves
from vitpack.bulk.pruning import Pruning
from vitpack.bulk.report import JobReport
from vitpack.bulk.sources import Sources, is_input
from vitpack.bulk.sources.item import Item
from vitpack.bulk.sources.passing import EXCLUDED, REPEATED, PassedOver
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.store import superseded, tidying
from vitpack.bulk.store.index import Index, SeenIds
from vitpack.bulk.store.parts import UNFINISHED, list_parts
from vitpack.bulk.store.writer import Writer
from vitpack.bulk.workers import Workers, noting_death
from vitpack.errors import InputError
from vitpack.paths import other_normal_forms

_MOVES_AT_ONCE = 256


def _meaning(item: Item) -> str:
    """Equal for two inputs of one id if the second would add nothing to the store."""
    if isinstance(item.content, Location):  # the file, and its kept columns
        return normalize("NFC", item.source) + item.fingerprint.partition("+")[2]
    is_bad_row = isinstance(item.content, InputError) and item.row_id
    return item.source if is_bad_row else item.fingerprint


class Update:
    def __init__(
        self,
        sources: Sources,
        store: Location,
        dim: int,
        workers: Workers,
        prune: bool,
        on_progress: Callable[[JobReport], None] | None,
    ) -> None:
        self._sources, self._store, self._workers, self._prune = sources, store, workers, prune
        self._on_progress = on_progress or (lambda report: None)
        self._writer = Writer(store, dim, sources.kept_fields())
        parts = list_parts(store)
        self._index, self._moves = Index(parts), Moves(parts, sources)
        self._has_outdated = any(rows.any() for rows in self._index.outdated.values())
        self._seen = SeenIds()
        self._stale: set[str] = set()  # ids whose rows stand for something that is no more
        self._shards: dict[str, Shard] = {}  # those that this job met, by fingerprint
        self._pruning = Pruning(sources, self._seen)
        self._report = JobReport()
        errors = self._writer.errors.items()
        self._has_killed = {item_id: why for item_id, why in errors if str(why).startswith(KILLS)}
        self._killers: list[tuple[Item, str]] = []  # set aside, to be tried where they do no harm

    def run(self, commit_seconds: float) -> JobReport:
        with noting_death(self._store) as died, self._writer.committing_every(commit_seconds):
            with closing(self._workers.embed(self._pending(), after_death=died)) as outcomes:
                for outcome in outcomes:
                    self._record(outcome)
            with closing(self._workers.retry(self._killers)) as outcomes:
                for outcome in outcomes:
                    self._record(outcome)
        self._tidy()
        return self._report

    def _pending(self) -> Iterator[Item | Shard]:
        for place in self._sources.inputs:
            self._writer.note_endpoint(place)
        for entry in self._sources:
            if isinstance(entry, PassedOver):
                self._pass_over({entry.kind: 1})
            elif isinstance(entry, Item):
                self._writer.note_endpoint(entry.content)
                yield from filter(self._needs_work, [self._under_stored_id(entry)])
            elif self._seen.add(entry.id, entry.fingerprint) is None:
                yield from self._pending_in(entry)
            else:
                self._pass_over({REPEATED.kind: 1})
            if self._moves.is_full:
                yield from self._not_moved()
        yield from self._not_moved()

    def _not_moved(self) -> Iterator[Item]:
        moves: list[Move] = []
        for verdict in self._moves.settle():
            if isinstance(verdict, Move):
                moves.append(verdict)
            elif verdict is None:
                self._report.unchanged += 1
            if isinstance(verdict, Item) or len(moves) == _MOVES_AT_ONCE:
                self._record_moves(moves)
                moves = []
            if isinstance(verdict, Item):
                yield verdict
        self._record_moves(moves)

    def _record_moves(self, moves: Sequence[Move]) -> None:
        for precision in {move.precision for move in moves}:
            some = [move for move in moves if move.precision == precision]
            items, vectors = [move.item for move in some], np.stack([move.vector for move in some])
            replaced = [(move.row.id, move.row.fingerprint) for move in some]
            items = self._workers.score_captions(items, vectors)
            self._writer.add(items, vectors, precision, replaced)
            self._has_outdated = True
            self._report.unchanged += len(some)
            self._report.moved += sum(move.changes_place for move in some)
            self._on_progress(self._report)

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
        if not stored and not any(key.startswith(f"{shard.id}/") for key in self._has_killed):
            yield shard  # whole, so that another machine can be the one to read it
            return
        yield from self._pending_members(shard)

    def _pending_members(self, shard: Shard) -> Iterator[Item]:
        settings, fingerprint = self._workers.settings, shard.fingerprint
        # Before ids had `#2`, a name that came yet again took over the row of its namesake.
        is_old = fingerprint in self._writer.shards and self._writer.images_in(fingerprint) is None
        overwritten: set[str] = set()
        tallies: list[ShardTally] = []
        for item in members(shard, settings, tallies.append):
            namesake = item.id.removesuffix("#2")
            if is_old and namesake != item.id and self._index.is_current(namesake, fingerprint):
                overwritten.add(namesake)
            if item.id == shard.id and isinstance(item.content, InputError):
                self._fail(item, item.content.reason)
            elif self._needs_work(item):
                yield item
        for item in shard.items(settings) if overwritten else ():
            if item.id in overwritten:
                self._report.unchanged -= 1
                yield item
        self._note_shard(*tallies)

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
            # Another file of the same size and time may have taken the name.
            is_doubtful = item.status and self._index.has_other_inode(item.id, item.status.inode)
            if is_doubtful and self._moves.set_aside(item, looks_current=True):
                return False
            self._report.unchanged += 1
            self._on_progress(self._report)
        elif isinstance(item.content, InputError):
            self._fail(item, item.content.reason)
        elif item.id in self._has_killed:
            self._killers.append((item, self._has_killed[item.id]))
        else:
            return not self._moves.set_aside(item)
        return False

    def _record(self, outcome: Outcome) -> None:
        embedded = zip(outcome.items, outcome.vectors, strict=True)
        moves = [self._moves.confirm(item, vector, outcome.precision) for item, vector in embedded]
        self._record_moves([move for move in moves if move])
        new = [at for at, move in enumerate(moves) if not move]
        self._writer.add([outcome.items[at] for at in new], outcome.vectors[new], outcome.precision)
        for tally in outcome.shards:
            self._note_shard(tally)
        self._report.embedded += len(new)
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
        elif missing:
            self._pruning.note_missing_without_row(item.id)
        if not stored or missing or item.id in self._stale:
            self._writer.errors[item.id] = reason
        self._on_progress(self._report)

    def _tidy(self) -> None:
        del self._index, self._moves
        store, writer = self._store, self._writer
        if self._has_outdated:
            tidying.drop_outdated(store)
        superseded.delete_all(store)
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
