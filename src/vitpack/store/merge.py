"""Joins stores, without the model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow

from vitpack.errors import VitpackError, keyword
from vitpack.sources.locations import Location
from vitpack.store.columns import joined_fields, stored_fields
from vitpack.store.history import PastInput, read_history, write_history
from vitpack.store.index import Index, id_keys
from vitpack.store.manifest import FORMAT_VERSION, existing_manifest, require_equal
from vitpack.store.notes import RUNNING, Notes
from vitpack.store.outputs import is_same_place
from vitpack.store.parts import PENDING, PartFile, list_parts
from vitpack.store.reader import Reader
from vitpack.store.rewrites import hiding
from vitpack.store.row_ids import ID_COLUMNS, RowIds
from vitpack.store.write_access import open_for_writing
from vitpack.store.writer import Writer

_MUST_AGREE = ("column", "id_column", "caption_column", "text_column", "fps")


def merge(readers: Sequence[Reader], output: Location) -> int:
    """Of two rows with one id, the later store's counts. Returns the output's number of rows.

    An output that is not among the stores comes before them all.
    """
    first, fields, parts = readers[0].manifest, list[Any](), list[PartFile]()
    earlier_parts = 0  # how many of those come before the output, and so give way to its rows
    for reader in readers:
        place, manifest = reader.location, reader.manifest
        is_output = is_same_place(place, output)
        # A killed merge leaves pending rows in its output, which the writer puts in place.
        unfinished = (RUNNING,) if is_output else (RUNNING, PENDING)
        if any(name.startswith(unfinished) for name in place.children()):
            raise VitpackError(f"the job on {place} has not finished; let it, or run it again")
        manifest.require_match(first, place)
        require_equal("root", manifest.root, first.root, keyword("root"), place)
        require_equal("columns", {*manifest.columns}, {*first.columns}, "options", place)
        own = reader.read(lambda parts: parts)
        fields = joined_fields(stored_fields(manifest, own), fields, place)
        if is_output:
            earlier_parts = len(parts)
        elif any(part.hidden for part in own):
            raise VitpackError(f"the job on {place} was cut short; run it again")
        else:
            parts += own
    parts = hiding(parts, Index(parts).repeated_rows())
    _require_unique_ids(parts, output)
    history = _joined_history([each.location for each in readers] + [output], first.root)
    wanted = replace(first, unmarked_parts=[], format_version=FORMAT_VERSION)
    for reader in readers:
        wanted = wanted.with_class_names(reader.manifest.class_names.items())
    root = None if first.root is None else output.resolve(first.root)
    with open_for_writing(output, wanted, fields, root, output.resolve) as (place, schema):
        writer = Writer(place, schema)
        write_history(place, first.root, history)
        present = Index(list_parts(place))
        with writer.committing_every(math.inf):
            for number, part in enumerate(parts):
                if part.rows:
                    table = pyarrow.concat_tables(part.tables_to_copy())
                    is_present = present.find(id_keys(table)) >= 0
                    if number < earlier_parts:
                        table, is_present = table.filter(~is_present), is_present[~is_present]
                    writer.add(table, part.precision, is_present)
        merged = Index(list_parts(place))
        for reader in readers:
            writer.notes.take_over(Notes(reader.location))
        for row_id in [row_id for row_id in writer.notes.errors if row_id in merged]:
            del writer.notes.errors[row_id]
        writer.commit()
        return sum(part.rows for part in list_parts(place))


def _require_unique_ids(parts: Sequence[PartFile], output: Location) -> None:
    present = Reader(output, 0).read(lambda own: own) if existing_manifest(output) else []
    ids = RowIds(present)
    for part in parts:
        if refused := ids.claim(part.read(ID_COLUMNS)):
            raise VitpackError(f"the stores cannot be joined: {min(refused.values())}")


def _joined_history(stores: Sequence[Location], root: str | None) -> list[PastInput]:
    """The joined store takes every share of an input."""
    found: dict[str, PastInput] = {}
    for store in stores:
        jobs_before = max((each.job + 1 for each in found.values()), default=0)
        for each in read_history(store, root):
            options, job = replace(each.options, shard=None), jobs_before + each.job
            earlier = found.setdefault(each.name, PastInput(each.name, job, options)).options
            for name in _MUST_AGREE:
                have, got = getattr(options, name), getattr(earlier, name)
                require_equal(f"options for {each.name}", have, got, keyword(name), store)
            globs = dict.fromkeys((*(earlier.exclude or ()), *(options.exclude or ())))
            include = tuple(sorted({*earlier.include, *options.include}))
            joined = replace(earlier, exclude=(*globs,), include=include)
            found[each.name] = found[each.name]._replace(options=joined)
    return list(found.values())
