"""Turns a job's inputs (files, folders, containers and lists) into a stream of entries."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import pyarrow

from vitpack.engine import FORMATS, Input, image_suffixes
from vitpack.errors import InputError, keyword
from vitpack.model.columns import values_of
from vitpack.sources.exclusions import Exclusions
from vitpack.sources.fetching import is_image
from vitpack.sources.folders import walk
from vitpack.sources.identity import RowKey
from vitpack.sources.lists import InputList, ListOptions
from vitpack.sources.locations import (
    Location,
    RemoteLocation,
    Status,
    cause_of,
    literal_location,
    unescape,
)
from vitpack.sources.passing import EXCLUDED, PassedOver, describe_passed_over, is_system_folder
from vitpack.sources.records import Deleted, Entry, File, Record, failure
from vitpack.sources.samples import MemberColumns, as_extension, members_of, split_name
from vitpack.sources.shards import open_container
from vitpack.sources.suffixes import is_container, is_other_format, suffix_of
from vitpack.system.paths import ignores_case

PathLike = str | os.PathLike[str]
CAPTION_SCORE = "caption_score"
_SAMPLED_SHARDS = 4


class Sources:
    """Making one checks every input, so that a mistake is refused before a store is touched."""

    def __init__(
        self,
        inputs: PathLike | Iterable[PathLike | Location],
        root: PathLike | Location | None,
        options: ListOptions,
        exclude: Iterable[PathLike] = (),
    ) -> None:
        listed = list(values_of(inputs, "inputs"))
        if not listed or not all(
            isinstance(entry, str | os.PathLike | Location) and entry for entry in listed
        ):
            raise InputError("inputs are the paths of one or more files, folders, shards or lists")
        self.options, self._exclusions = options, Exclusions(exclude)
        places = (Location.parse(entry).canonical_on_disk() for entry in listed)
        self.inputs = {place: _require(place) for place in places}
        # One place in each bucket that has been met, which tells the bucket's endpoint.
        self.buckets = {
            each.bucket: each for each in self.inputs if isinstance(each, RemoteLocation)
        }
        self.root = (
            None if root is None else self._as_given(Location.parse(root)).canonical_on_disk()
        )
        self._excluded = set(filter(self._exclusions.matches, self.inputs))
        self.lists: dict[Location, InputList] = {}  # and those of folders, once they are met
        self._first_shards: list[Location] = []  # those of folders only if columns are named
        for place, status in sorted(self.inputs.items(), key=lambda pair: pair[1].is_folder):
            if place not in self._excluded:
                self._check(place, status)
        lists_only = options.column or options.id_column
        if not self.lists and options.name_columns and (lists_only or not self._first_shards):
            raise InputError(
                "columns belong to lists (.csv, .jsonl, .parquet), and no input is one"
                + ("" if lists_only else ", or a shard")
            )

    def locate(self, source: str) -> Location:
        """The file that a stored row names."""
        return self._as_given(literal_location(unescape(source)))

    def _as_given(self, place: Location) -> Location:
        """With the options that an input has for its bucket, unless it has its own."""
        if not isinstance(place, RemoteLocation) or place.options:
            return place
        return self.buckets.get(place.bucket, next(iter(self.inputs))).lend_options(place)

    def _check(self, place: Location, status: Status) -> None:
        if not status.is_folder and (found := InputList.open(place, self.options)):
            self.lists[place] = found
            return
        has_lists = False
        self._note_if_shard(place, status)
        if status.is_folder and (self.options.texts or self.options.name_columns):
            has_lists = self._find_lists(place)  # now, since their types shape the store
        if self.options.texts and not has_lists:
            more = ", and holds no Parquet file with that column" if status.is_folder else ""
            raise InputError(f"{keyword('texts')} reads lists only, and {place} is not one{more}")
        self.id_of(place)

    def _note_if_shard(self, place: Location, status: Status) -> None:
        has_room = len(self._first_shards) < _SAMPLED_SHARDS
        if has_room and not status.is_folder and is_container(place.name):
            self._first_shards.append(place)

    def _find_lists(self, folder: Location) -> bool:
        opened, errors = False, []
        for place, status in walk(folder, self._exclusions):
            if not isinstance(status, Status):
                continue
            self._note_if_shard(place, status)
            if suffix_of(place.name) == "parquet":
                try:
                    opened |= self._list_in_folder(place) is not None
                except InputError as error:
                    errors.append(error)
        if errors and not self.lists:
            raise errors[0]
        return opened

    def kept_fields(self) -> list[Any]:
        """A column keeps its Parquet type if all lists agree on it. Otherwise it is text."""
        fields = []
        for index, name in enumerate(self.options.keep_columns):
            types = {each.table.type_of(each.kept[index]) for each in self.lists.values()}
            fields.append(pyarrow.field(name, types.pop() if len(types) == 1 else pyarrow.string()))
        if self.options.caption_column:
            fields.append(pyarrow.field(CAPTION_SCORE, pyarrow.float32()))
        return fields

    @cached_property
    def _member_columns(self) -> MemberColumns:
        kept = self.kept_fields()[: len(self.options.keep_columns)]
        texts = pyarrow.string(), pyarrow.large_string()
        extensions = (as_extension(field.name) if field.type in texts else "" for field in kept)
        return MemberColumns(tuple(extensions), as_extension(self.options.caption_column or ""))

    def require_members(self) -> None:
        """So that a mistyped name does not make a store with a column of nulls."""
        wanted, found = self._member_columns.wanted, set[str]()
        shards = [] if self.lists or not wanted else self._first_shards
        for name, _ in (member for shard in shards for member in members_of(shard)):
            found.add(split_name(name)[1])
            if wanted <= found:
                return
        if found:
            raise InputError(
                f"{', '.join(map(str, shards))}: no member has the extension "
                f"{min(wanted - found)!r}; there are {', '.join(sorted(found)[:20])}"
            )

    def __iter__(self) -> Iterator[Entry]:
        for place in self.inputs:
            yield from self.entries(place)

    def entries(self, place: Location) -> Iterator[Entry]:
        status = self.inputs[place]
        if place in self._excluded:
            yield EXCLUDED
        elif place in self.lists:
            yield from self._rows(place)
        elif status.is_folder:
            yield from self._folder(place)
        elif is_container(place.name):
            yield open_container(self.id_of(place), place, status, self._member_columns)
        else:
            yield self._file(place, status)

    def require_some(self, each: bool = False) -> None:
        """With `each`, every input must hold something: else a drive may not be mounted."""
        passed: Counter[str] = Counter()
        for place in self.inputs:
            filled = self._holds_something(place, each, passed)
            if filled and not each:
                return
            if each and not filled and place not in self._excluded:
                raise InputError(
                    f"no images were found for {place}, so nothing is pruned: is its drive mounted?"
                )
        if not each:
            names = ", ".join(map(str, list(self.inputs)[:3]))
            what = "texts" if self.options.texts else f"images ({FORMATS})"
            causes = [f"there are no {what} in {names}", *describe_passed_over(passed)]
            raise InputError("; ".join(causes))

    def _holds_something(self, place: Location, strictly: bool, passed: Counter[str]) -> bool:
        for entry in self.entries(place):
            if isinstance(entry, PassedOver):
                passed[entry.kind] += 1
            elif not isinstance(entry, Record):
                return True
            elif entry.file and not is_image(entry.file):
                passed[PassedOver.by_suffix(entry.key.source).kind] += 1
            elif not (strictly and isinstance(entry.content, InputError)):
                return True
        return False

    def leaves_out(self, place: Location, top: Location) -> bool:
        """Whether a place at or below the input `top` is excluded, or in a system folder."""
        names = place.path.removeprefix(top.path).split("/")
        excluded = top in self._excluded or self._exclusions.covers(place, top)
        return excluded or any(map(is_system_folder, names))

    def covers(self, source: str) -> bool:
        """Whether a file lies in an input folder, in the folder of a list, or under the root."""
        return source.startswith(self._folders)

    @cached_property
    def _folders(self) -> tuple[str, ...]:
        folders = [place for place, status in self.inputs.items() if status.is_folder]
        folders += [place.parent for place in self.lists if place in self.inputs]
        return tuple(str(folder / "") for folder in (*folders, self.root) if folder is not None)

    def id_of(self, place: Location) -> str:
        if self.root is None or (place in self.lists and not self._is_under_root(place)):
            return str(place)
        if not self._is_under_root(place):
            cause = f"{place} is not under the root {self.root}"
            raise InputError(f"{cause}; choose another {keyword('root')}")
        return str(place).removeprefix(str(self.root)).lstrip("/")

    def _is_under_root(self, place: Location) -> bool:
        return self.root is not None and f"{place}/".startswith(str(self.root / ""))

    def _folder(self, folder: Location) -> Iterator[Entry]:
        for place, status in walk(folder, self._exclusions):
            suffix = suffix_of(place.name)
            if isinstance(status, PassedOver):
                yield status
            elif isinstance(status, OSError):
                yield self._unreadable(place, status)
            elif place in self.lists and place in self.inputs:
                continue  # it is read in its own turn
            elif suffix == "parquet":
                yield from self._data_set(place)
            elif self.options.texts or is_other_format(suffix):
                yield PassedOver.by_suffix(place.name)
            elif is_container(place.name):
                yield open_container(self.id_of(place), place, status, self._member_columns)
            else:
                yield self._file(place, status, doubtful=suffix not in image_suffixes())

    def _data_set(self, place: Location) -> Iterator[Entry]:
        try:
            is_list = self._list_in_folder(place) is not None
            yield from self._rows(place) if is_list else [PassedOver.by_suffix(place.name)]
        except InputError as error:
            yield failure(self._key(place), error.reason)

    def _list_in_folder(self, place: Location) -> InputList | None:
        if place not in self.lists and (found := InputList.open_data_set(place, self.options)):
            self.lists[place] = found
        return self.lists.get(place)

    def _rows(self, place: Location) -> Iterator[Record]:
        find_file = partial(self._listed_file, place.parent)
        return self.lists[place].records(self.id_of(place), find_file)

    def _key(self, place: Location) -> RowKey:
        return RowKey(self.id_of(place), str(place))

    def _file(self, place: Location, status: Status, doubtful: bool = False) -> Record:
        key = RowKey.of_file(self.id_of(place), place, status)
        return Record(key, Input.image(File(place, status, doubtful)))

    def _listed_file(self, folder: Location, place: Location) -> Record:
        if ignores_case() or not place.path.isascii():
            place = place.canonical_on_disk()
        if self._exclusions.covers(place, folder):
            return Record(RowKey(self.id_if_any(place), str(place)), EXCLUDED)
        if isinstance(place, RemoteLocation):
            self.buckets.setdefault(place.bucket, place)
        try:
            if status := place.status():
                return self._file(place, status)
        except OSError as error:
            return self._unreadable(place, error)
        missing = Deleted if place.is_gone() else InputError
        return Record(self._key(place), missing(f"{place} does not exist"))

    def id_if_any(self, place: Location) -> str:
        """What is excluded need not lie under the root."""
        with suppress(InputError):
            return self.id_of(place)
        return str(place)

    def _unreadable(self, place: Location, error: OSError) -> Record:
        return failure(self._key(place), f"{place} cannot be read: {cause_of(error)}")


def _require(place: Location) -> Status:
    try:
        status = place.status()
    except OSError as error:
        raise InputError(f"{place} cannot be read: {cause_of(error)}") from error
    if status is None:
        raise InputError(f"{place} does not exist; check the path, and that its drive is mounted")
    return status
