"""Ends a job: drops the rows and the errors that stand for inputs that are no more."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow
from pyarrow import compute

from vitpack.errors import Fault, VitpackError, keyword
from vitpack.jobs.other_inputs import OtherInputs
from vitpack.jobs.report import JobReport
from vitpack.jobs.settings import RunSettings
from vitpack.sources import Sources
from vitpack.sources.folders import real_path
from vitpack.sources.identity import RowKey, source_prefixes
from vitpack.sources.locations import LocalLocation, Location, unescape
from vitpack.sources.passed_over import holds_previews, is_system_folder
from vitpack.sources.suffixes import LIST_SUFFIXES, suffix_of
from vitpack.store import endpoints
from vitpack.store.arrivals import forget_arrivals, read_arrivals
from vitpack.store.index import Keys, content_keys, find_sorted, id_keys, inputs_of, keys_for
from vitpack.store.key_sets import SeenIds
from vitpack.store.mounts import Folders
from vitpack.store.notes import NotedError
from vitpack.store.parts import PartFile, list_parts
from vitpack.store.rewrites import drop_hidden, hiding
from vitpack.store.row_tables import INPUT, KEY_COLUMNS, ORIGIN, keys_of
from vitpack.store.writer import Writer
from vitpack.system.paths import folded, ignores_case

_MOST_UNASKED = 20  # of an input's rows may go, even if they are most of it


@dataclass
class Findings:
    """What the jobs of one run have met."""

    rows_before: int
    seen: list[SeenIds] = field(default_factory=list)
    has_met_all: bool = False  # of the inputs that the store had
    arrivals: list[Keys] = field(default_factory=list)  # for each row with a new name, its content
    skipped_shards: dict[str, RowKey] = field(default_factory=dict)  # finished ones, by source
    read_shards: set[str] = field(default_factory=set)  # the sources of those read to their end
    excluded: set[str] = field(default_factory=set)  # the ids of listed files that are left out
    failures: dict[str, NotedError] = field(default_factory=dict)  # by id
    failed_sources: set[str] = field(default_factory=set)
    spoiled: set[str] = field(default_factory=set)  # the ids that have changed, and then failed


class Verdict(IntEnum):
    STAYS = auto()
    GONE = auto()  # dropped if the job prunes; the others are always dropped
    MOVED = auto()
    EXCLUDED = auto()
    SPOILED = auto()  # its input has changed, and then failed


class Pruner:
    def __init__(
        self,
        jobs: Sequence[Sources],
        others: OtherInputs,
        writer: Writer,
        settings: RunSettings,
        findings: Findings,
    ) -> None:
        self._jobs, self._others, self._writer = jobs, others, writer
        self._settings, self._findings = settings, findings
        self._folders = Folders(writer.notes.folders)
        self._inputs = {
            str(place).rstrip("/"): (sources, place)
            for sources in jobs
            for place in (*sources.inputs, *sources.missing)
        }
        self._lists = {  # by id: each list's name, and whether it was read whole
            sources.id_if_any(place): (
                str(place),
                place in sources.lists and sources.lists[place].was_read_whole,
            )
            for sources in jobs
            for place in (*sources.lists, *sources.missing)
            if suffix_of(place.name) in LIST_SUFFIXES
        }
        self._deleted = {
            name for name, error in findings.failures.items() if error.kind == Fault.MISSING
        }
        self._real_path = cache(real_path)

    def run(self, report: JobReport) -> None:
        """Raises if it would drop too much. All else is then done."""
        store, findings = self._writer.store, self._findings
        parts, departures = list_parts(store), [keys_for([]), *self._writer.displaced]
        verdicts = np.zeros(sum(part.rows for part in parts), np.uint8)
        guarded = [Verdict.SPOILED, Verdict.GONE] if self._settings.prunes else [Verdict.SPOILED]
        losses = Counter[str]()  # by input
        for key, content, rows, verdict in self._judge(parts, report):
            verdicts[rows.start : rows.stop] = verdict
            if verdict in guarded:
                losses[self._input_of(key)] += len(rows)
            elif verdict is Verdict.MOVED:
                departures.append(np.repeat(content, len(rows)))
        refusal = self._refusal(losses, parts)
        is_dropped = np.isin(
            verdicts, [Verdict.MOVED, Verdict.EXCLUDED, *([] if refusal else guarded)]
        )
        drop_hidden(hiding(parts, np.flatnonzero(is_dropped)))
        report.gone += int((verdicts[~is_dropped] == Verdict.GONE).sum())
        report.pruned += int(np.isin(verdicts[is_dropped], [Verdict.GONE, Verdict.EXCLUDED]).sum())
        moved = _count_common(
            np.concatenate([keys_for([]), *findings.arrivals]), np.concatenate(departures)
        )
        report.moved, report.copied = report.moved + moved, report.copied - moved
        self._update_notes(report)
        forget_arrivals(store)
        if refusal:
            raise VitpackError(refusal)

    def _update_notes(self, report: JobReport) -> None:
        findings, errors = self._findings, self._writer.notes.errors
        ids = [sources.id_if_any(place) for sources in self._jobs for place in sources.inputs]
        prefixes = tuple(f"{name.rstrip('/')}/" if name else "" for name in ids)
        passed = [name for name in errors if name not in findings.failures]
        is_met = self._is_met(keys_for(name.encode() for name in passed))
        for name, was_met in zip(passed, is_met, strict=True):
            if (
                was_met
                or self._settings.sync
                or name in findings.excluded
                or name.startswith(prefixes)
            ):
                del errors[name]
        errors |= findings.failures
        for sources in self._jobs:
            listed = map(LocalLocation, sources.listed_folders)
            self._folders.note([*sources.walked.entered, *listed], report.unreachable)
        self._writer.commit()

    def _refusal(self, gone: Counter[str], parts: Sequence[PartFile]) -> str | None:
        """A list that was cut short looks like one whose rows were deleted."""
        total, limit = gone.total(), self._settings.max_prune
        option = f"{keyword('max_prune')} set to {total}"
        cure = f"so none was dropped; if that is right, run the job again with {option}"
        if limit is not None:
            return (
                f"{total} rows are gone or now fail, more than {limit}, {cure}"
                if total > limit
                else None
            )
        for name, count in gone.items():
            if count > _MOST_UNASKED and count > (before := self._rows_before(name, parts)) / 2:
                return f"{count} of the {before} rows of {name} are gone or now fail, {cure}"
        return None

    def _rows_before(self, name: str, parts: Sequence[PartFile]) -> int:
        if self._settings.sync:
            return self._findings.rows_before
        origins = pyarrow.array(
            [key for key, own in self._lists.items() if own[0] == name], pyarrow.string()
        )
        count, left = 0, self._findings.rows_before  # new rows follow those
        for table in (table for part in parts for table in part.tables(["source", ORIGIN])):
            table, left = table[: max(left, 0)], left - len(table)
            masks = [compute.starts_with(table["source"], start) for start in source_prefixes(name)]
            masks += [compute.equal(table["source"], name), compute.is_in(table[ORIGIN], origins)]
            count += int(np.any([mask.to_numpy() for mask in masks], axis=0).sum())
        return count

    def _judge(
        self, parts: Sequence[PartFile], report: JobReport
    ) -> Iterator[tuple[RowKey, Keys, range, Verdict]]:
        """The inputs that do not simply stay, each with its content and its rows' positions."""
        suspects = pyarrow.array(self._deleted | self._findings.spoiled, pyarrow.string())
        if self._findings.has_met_all and not len(suspects):
            return
        arrivals, first = read_arrivals(self._writer.store), 0
        for inputs, counts in (inputs_of(part, KEY_COLUMNS) for part in parts):
            starts, first = first + counts.cumsum() - counts, first + int(counts.sum())
            has_arrived = np.zeros(len(inputs), bool)
            if len(arrivals):
                has_arrived = find_sorted(arrivals, content_keys(inputs)) >= 0
            is_chosen = has_arrived | self._is_in_scope(inputs)
            is_chosen[is_chosen] = ~self._is_met(id_keys(inputs.filter(is_chosen)))
            is_chosen |= compute.is_in(inputs[INPUT], suspects).to_numpy()
            chosen = inputs.filter(is_chosen)
            keys, contents = keys_of(chosen), content_keys(chosen)
            for n, at in enumerate(np.flatnonzero(is_chosen).tolist()):
                is_moved = has_arrived[at] and self._has_left(keys[n])
                verdict = Verdict.MOVED if is_moved else self._verdict(keys[n])
                if isinstance(verdict, str):
                    report.unreachable[verdict] = report.unreachable.get(verdict, 0) + int(
                        counts[at]
                    )
                elif verdict is not Verdict.STAYS:
                    yield (
                        keys[n],
                        contents[n : n + 1],
                        range(starts[at], starts[at] + counts[at]),
                        verdict,
                    )

    def _is_met(self, keys: Keys) -> Any:
        return np.any([seen.contains(keys) for seen in self._findings.seen], axis=0)

    def _is_in_scope(self, inputs: Any) -> Any:
        """A list can name any file. Without one, only rows under the inputs can be concerned."""
        is_wide = self._lists or self._settings.sync
        start = "" if is_wide else os.path.commonprefix(list(self._inputs))  # noqa: RUF071
        return compute.starts_with(inputs["source"], start).to_numpy()

    def _has_left(self, key: RowKey) -> bool:
        """For a row whose content has a new name. If its drive is only away, it will come back."""
        is_listed = key.origin is not None and not key.split_source()[1]
        if is_listed and key.origin not in self._lists:
            return False  # only its list can tell whether its id and its columns still count
        if key.is_web:
            return key.input_id in self._deleted
        with suppress(OSError, VitpackError):
            place = self._locate(key)
            if place.status() is None or place.has_other_case():
                return True
            if isinstance(place, LocalLocation) and place.parent not in self._entered:
                return self._real_path(place.parent) in self._really_entered  # by another name
        return False

    @cached_property
    def _entered(self) -> set[LocalLocation]:
        return {folder for sources in self._jobs for folder in sources.walked.entered}

    @cached_property
    def _really_entered(self) -> set[str]:
        return set(map(self._real_path, self._entered))

    def _locate(self, key: RowKey) -> Location:
        holder = key.split_source()[0]
        for sources in self._jobs:
            if holder.startswith(tuple(f"{bucket}/" for bucket in sources.buckets)):
                return sources.locate(holder)
        return endpoints.locate(self._writer.store, holder)

    def _verdict(self, key: RowKey) -> Verdict | str:
        """For an input that was not met, or has failed. A text names what is out of reach."""
        findings, name, (holder, member) = self._findings, key.input_id, key.split_source()
        if name in findings.spoiled:
            return Verdict.SPOILED
        if name in self._deleted or (ignores_case() and folded(name) in self._deleted_in_any_case):
            return Verdict.GONE if key.is_web else self._of_missing(key)
        if name in findings.excluded:
            return Verdict.EXCLUDED
        if shard := findings.skipped_shards.get(holder):
            is_passed_over = any(map(is_system_folder, member.split("/")))
            return Verdict.GONE if key.version != shard.version or is_passed_over else Verdict.STAYS
        if holder in findings.read_shards:
            return Verdict.GONE
        if member and holder in findings.failed_sources:
            return self._of_missing(key)
        if key.origin in self._lists:
            list_name, was_read_whole = self._lists[key.origin]
            if not was_read_whole:
                return list_name
            return Verdict.STAYS if self._others.hold(key) else Verdict.GONE
        if above := self._input_above(holder):
            return self._under_input(key, *above)
        if not self._settings.sync:
            return Verdict.STAYS
        # It may be in a line that cannot be parsed.
        return next((name for name, is_whole in self._lists.values() if not is_whole), Verdict.GONE)

    @cached_property
    def _deleted_in_any_case(self) -> set[str]:
        """The disk can no longer tell the letter case that such a file had."""
        return set(map(folded, self._deleted))

    def _input_of(self, key: RowKey) -> str:
        if self._settings.sync:  # then most of an earlier input's rows go as a matter of course
            return str(self._writer.store)
        if key.origin in self._lists:
            return self._lists[key.origin][0]
        above = self._input_above(key.split_source()[0])
        return str(above[1]) if above else key.source

    def _input_above(self, holder: str) -> tuple[Sources, Location, str] | None:
        """The nearest input that is or holds a file, and the file's path within it."""
        above, slash = holder, "/"
        while slash and above not in self._inputs:
            above, slash, _ = above.rpartition("/")
        return (*self._inputs[above], holder[len(above) + 1 :]) if slash else None

    def _under_input(
        self, key: RowKey, sources: Sources, top: Location, below: str
    ) -> Verdict | str:
        place, names = top / unescape(below) if below else top, [top.name, *below.split("/")]
        if below and top in sources.missing:
            return str(top)
        if sources.excludes(place, top):
            return Verdict.EXCLUDED
        folders = [str(top / "/".join(names[1:n])).rstrip("/") for n in range(1, len(names))]
        if (
            any(map(is_system_folder, names[1:]))
            or any(holds_previews(*pair) for pair in pairwise(names[:-1]))
            or not sources.walked.repeated.isdisjoint(folders[1:])
        ):
            return Verdict.GONE
        if unlisted := self._findings.failed_sources.intersection(folders):
            return min(unlisted)
        # A row that is left may be that of a hidden file, or of another list's id.
        return self._of_missing(key, Verdict.GONE if self._settings.sync else Verdict.STAYS)

    def _of_missing(self, key: RowKey, if_present: Verdict = Verdict.STAYS) -> Verdict | str:
        with suppress(OSError, VitpackError):
            place = self._locate(key)
            if place.status() is not None:
                return Verdict.GONE if place.has_other_case() else if_present
            mount = self._folders.unmounted(place) if isinstance(place, LocalLocation) else None
            return mount or Verdict.GONE
        return Verdict.STAYS


def _count_common(ours: Keys, theirs: Keys) -> int:
    """How many of ours can each be paired with an equal one of theirs."""
    keys, counts = np.unique(ours, return_counts=True)
    places = find_sorted(keys, theirs)
    return int(np.minimum(counts, np.bincount(places[places >= 0], minlength=len(keys))).sum())
