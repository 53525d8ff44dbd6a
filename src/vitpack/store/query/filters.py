"""`under=` and `where=`: which rows a query looks at."""

import operator
import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import pyarrow

from vitpack.errors import InputError, first_line
from vitpack.sources import PathLike
from vitpack.sources.folders import real_path
from vitpack.sources.identity import source_prefixes
from vitpack.sources.locations import LocalLocation, Location, escape, literal_location
from vitpack.store.parts import keys_of
from vitpack.store.query.blocks import Block, Mask
from vitpack.store.query.conditions import Text, Where, conditions_of
from vitpack.system import paths


class Filter:
    """With no test added, every row passes."""

    def __init__(self) -> None:
        self._tests: list[Callable[[Block], Mask]] = []

    def under(self, folder: PathLike, links: Callable[[], Iterable[LocalLocation]]) -> Self:
        """`links` gives the folders through which the store may have reached others."""
        self._tests.append(_folder_test(folder, links))
        return self

    def where(
        self, where: Where, columns: Sequence[str], whole_column: Callable[[str], Iterable[Any]]
    ) -> Self:
        from vitpack.store.query.comparing import Comparison  # pyarrow.compute is slow to import

        for name, sign, values in conditions_of(where, columns):
            as_text, whole = name == "id" and sign in ("=", "!="), partial(whole_column, name)
            each = [
                (v, Comparison(name, sign, v, as_text or isinstance(v, Text), whole))
                for v in values
            ]
            self._tests.append(partial(_any_holds, name, each))
        return self

    def among(self, ids: list[str]) -> Self:
        from pyarrow import compute

        known = pyarrow.array(ids, pyarrow.string())
        self._tests.append(lambda block: _as_mask(compute.is_in(block.labels["id"], known)))
        return self

    def first_rows(self) -> Self:
        """Of a file with several rows, only its first moment or page."""
        self._tests.append(_is_first_row)
        return self

    def __call__(self, block: Block) -> Mask | None:
        """None stands for all rows."""
        masks = [test(block) for test in self._tests]
        return reduce(operator.and_, masks) if masks else None


def _is_first_row(block: Block) -> Mask:
    if block.inputs is None:
        return np.ones(len(block.vectors), bool)
    return np.array([key.is_first_row for key in keys_of(block.labels)])


def _through_links(folder: LocalLocation, links: Iterable[LocalLocation]) -> set[str]:
    """The other names under which a store may have what lies in a folder."""
    real = real_path(folder)
    found = {str(literal_location(real))}
    for link in links:
        if real.startswith(target := real_path(link)):
            found.add(str(link / paths.with_slashes(real.removeprefix(target))))
        elif target.startswith(real):
            found.add(str(link))
    return found


def _folder_test(
    under: PathLike, links: Callable[[], Iterable[LocalLocation]]
) -> Callable[[Block], Mask]:
    place, typed = Location.parse(under), os.fsdecode(under)
    if not typed:
        raise InputError("the folder to search under is empty; name one, or leave it out")
    typed = paths.with_slashes(typed)
    is_rooted = ":/" in typed or typed.startswith(("/", "~", ".")) or paths.has_windows_root(typed)
    anywhere = not is_rooted and not place.status()
    folders = {f"/{escape(posixpath.normpath(typed))}" if anywhere else str(place)}
    if isinstance(place, LocalLocation) and place.status():
        folders |= _through_links(place, links())
    # The store may come from another system.
    if paths.has_windows_root(typed):
        folders.add(escape(paths.windows_spelling(typed)))
    if typed.startswith("/"):
        folders.add(escape(posixpath.normpath(typed)))
    forms = {form for each in folders for form in (each, *paths.other_normal_forms(each))}
    starts = {start for form in forms for start in source_prefixes(form)}
    ignore_case = paths.ignores_case() and isinstance(place, LocalLocation)

    def test(block: Block) -> Mask:
        from pyarrow import compute

        find = compute.match_substring if anywhere else compute.starts_with
        found = (find(block.labels["source"], start, ignore_case=ignore_case) for start in starts)
        return reduce(operator.or_, map(_as_mask, found))

    return test


def _any_holds(name: str, tests: Sequence[tuple[Any, Callable[[Any], Any]]], block: Block) -> Mask:
    mask, column = np.zeros(len(block.labels), bool), block.labels[name]
    for value, test in tests:
        try:
            mask |= _as_mask(test(column))
        except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"the column {name!r} holds {column.type}, which cannot be compared with "
                f"{value!r:.200}: {first_line(error)}"
            ) from None
    return mask


def _as_mask(found: Any) -> Mask:
    """A row with no value satisfies no comparison."""
    return np.from_dlpack(found.fill_null(False).cast(pyarrow.uint8()).combine_chunks()) != 0
