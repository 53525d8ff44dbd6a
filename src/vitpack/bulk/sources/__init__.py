"""Turns a job's inputs (files, folders, shards and lists) into a stream of items."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow

from vitpack.arguments import as_list
from vitpack.bulk.locations import Location, Status, cause_of
from vitpack.bulk.sources.folders import IMAGE_SUFFIXES, OTHER_SUFFIXES, suffix_of, walk
from vitpack.bulk.sources.item import Item, failure
from vitpack.bulk.sources.lists import InputList, ListOptions
from vitpack.bulk.sources.shards import Shard, is_shard
from vitpack.engine import FORMATS, looks_like_image
from vitpack.errors import InputError, Keyword, Message

PathLike = str | os.PathLike[str]


class Sources:
    """Making one checks every input, so that a mistake is refused before a store is touched."""

    def __init__(
        self, inputs: PathLike | Iterable[PathLike], root: PathLike | None, options: ListOptions
    ) -> None:
        listed = as_list(inputs)
        if not listed or not all(
            isinstance(entry, str | os.PathLike) and entry for entry in listed
        ):
            raise InputError("inputs are the paths of one or more files, folders, shards or lists")
        self.options = options
        self.root = None if root is None else Location.parse(root)
        self.inputs = {place: _require(place) for place in map(Location.parse, listed)}
        files = [place for place, status in self.inputs.items() if not status.is_folder]
        opened = {place: InputList.open(place, options) for place in files}
        self.lists = {place: found for place, found in opened.items() if found is not None}
        others = [place for place in self.inputs if place not in self.lists]
        if options.texts and others:
            raise InputError(
                Message(Keyword("texts"), f" reads lists only, and {others[0]} is not one")
            )
        if not self.lists and (options.column or options.id_column or options.keep_columns):
            raise InputError(
                "columns belong to lists (.csv, .jsonl, .parquet), and no input is one"
            )
        for place in others:
            self.id_of(place)

    def kept_fields(self) -> list[Any]:
        """A column keeps its Parquet type if all lists agree on it. Otherwise it is text."""
        fields = []
        for index, name in enumerate(self.options.keep_columns):
            types = {each.table.type_of(each.kept[index]) for each in self.lists.values()}
            fields.append(pyarrow.field(name, types.pop() if len(types) == 1 else pyarrow.string()))
        return fields

    def __iter__(self) -> Iterator[Item | Shard]:
        for place in self.inputs:
            yield from self.entries(place)

    def entries(self, place: Location) -> Iterator[Item | Shard]:
        status = self.inputs[place]
        if place in self.lists:
            yield from self.lists[place].items(self.id_of(place), self._listed_file)
        elif status.is_folder:
            yield from self._folder(place)
        elif is_shard(place.name):
            yield Shard(self.id_of(place), place, status)
        else:
            yield self._file(place, status)

    def require_some(self, each: bool = False) -> None:
        """With `each`, every input must hold something: else a drive may not be mounted."""
        for place in self.inputs:
            filled = any(_is_there(entry, each) for entry in self.entries(place))
            if filled and not each:
                return
            if each and not filled:
                raise InputError(
                    f"no images were found for {place}, so nothing is pruned: is its drive mounted?"
                )
        if not each:
            names = ", ".join(map(str, list(self.inputs)[:3]))
            what = "texts" if self.options.texts else f"images ({FORMATS})"
            raise InputError(f"there are no {what} in {names}")

    def id_of(self, place: Location) -> str:
        if self.root is None or (place in self.lists and not self._is_under_root(place)):
            return str(place)
        if not self._is_under_root(place):
            cause = f"{place} is not under the root {self.root}"
            raise InputError(Message(cause, "; choose another ", Keyword("root")))
        return str(place).removeprefix(str(self.root)).lstrip("/")

    def _is_under_root(self, place: Location) -> bool:
        return self.root is not None and f"{place}/".startswith(str(self.root / ""))

    def _folder(self, folder: Location) -> Iterator[Item | Shard]:
        for place, status in walk(folder):
            suffix = suffix_of(place.name)
            if suffix in OTHER_SUFFIXES and isinstance(status, Status):
                continue
            if isinstance(status, OSError):
                yield self._unreadable(place, status)
            elif is_shard(place.name):
                yield Shard(self.id_of(place), place, status)
            else:
                yield self._file(place, status, doubtful=suffix not in IMAGE_SUFFIXES)

    def _file(self, place: Location, status: Status, doubtful: bool = False) -> Item:
        return Item(self.id_of(place), str(place), status.fingerprint, place, doubtful=doubtful)

    def _listed_file(self, place: Location) -> Item:
        try:
            if status := place.status():
                return self._file(place, status)
        except OSError as error:
            return self._unreadable(place, error)
        missing = InputError(f"{place} does not exist")
        return Item(self.id_of(place), str(place), "", missing, gone=place.is_gone())

    def _unreadable(self, place: Location, error: OSError) -> Item:
        return failure(self.id_of(place), str(place), f"{place} cannot be read: {cause_of(error)}")


def _require(place: Location) -> Status:
    try:
        status = place.status()
    except OSError as error:
        raise InputError(f"{place} cannot be read: {cause_of(error)}") from error
    if status is None:
        raise InputError(f"{place} does not exist; check the path, and that its drive is mounted")
    return status


def _is_there(entry: Item | Shard, strictly: bool) -> bool:
    if isinstance(entry, Shard):
        return True
    return is_input(entry) and not (strictly and isinstance(entry.content, InputError))


def is_input(item: Item) -> bool:
    """Looks into a doubtful file. One that cannot be opened counts, so that it is reported."""
    if not item.doubtful or not isinstance(item.content, Location):
        return True
    try:
        with item.content.open() as file:
            return looks_like_image(file.read(32))
    except OSError:
        return True
