"""`under=` and `where=`: which rows a query looks at."""

import operator
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import pyarrow

from vitpack.arguments import as_list
from vitpack.errors import InputError, first_line, keyword
from vitpack.sources import PathLike
from vitpack.sources.identity import source_prefixes
from vitpack.sources.locations import LocalLocation, Location, escape
from vitpack.store.query.blocks import Block, Mask
from vitpack.system import paths

Where = str | Iterable[str] | Mapping[str, Any]

_COMPARISONS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_CONDITION = re.compile(r"\s*(.+?)\s*([=!<>]=|[=<>])\s*(.*?)\s*", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(.*)\1""", re.DOTALL)
_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_WHOLE = r"^-?[0-9]{1,38}$"
_ZONE = r":\d\d.*(Z|[-+]\d\d(:?\d\d)?)$"


class _Text(str):
    """A value that was given as a text, even if it looks like a number."""


class Filter:
    def __init__(
        self, under: PathLike | None, where: Where | None, columns: Collection[str]
    ) -> None:
        self._tests: list[Callable[[Any], Mask]] = []
        if under is not None:
            self._tests.append(_folder_test(under))
        for name, sign, values in _conditions(where):
            if name not in columns:
                have = f"it has {', '.join(columns)}" if columns else "it has none"
                cause = f"the store has no kept column {name!r}; {have}. Keep one with "
                raise InputError(cause + keyword("keep_columns"))
            self._tests.append(partial(_compare, name, sign, values))

    def among(self, ids: list[str]) -> Self:
        """From now on, only rows with these ids pass."""
        from pyarrow import compute

        known = pyarrow.array(ids, pyarrow.string())
        self._tests.append(lambda labels: _as_mask(compute.is_in(labels["id"], known)))
        return self

    def __call__(self, block: Block) -> Mask | None:
        """None stands for all rows."""
        masks = [test(block.labels) for test in self._tests]
        masks += [] if block.current is None else [block.current]
        return reduce(operator.and_, masks) if masks else None


def _folder_test(under: PathLike) -> Callable[[Any], Mask]:
    place, typed = Location.parse(under), os.fsdecode(under)
    if not typed:
        raise InputError("the folder to search under is empty; name one, or leave it out")
    typed = paths.with_slashes(typed)
    is_rooted = ":/" in typed or typed.startswith(("/", "~", ".")) or paths.has_windows_root(typed)
    anywhere = not is_rooted and not place.status()
    folders = {f"/{escape(posixpath.normpath(typed))}" if anywhere else str(place)}
    # The store may come from another system.
    if paths.has_windows_root(typed):
        folders.add(escape(paths.windows_spelling(typed)))
    if typed.startswith("/"):
        folders.add(escape(posixpath.normpath(typed)))
    forms = {form for each in folders for form in (each, *paths.other_normal_forms(each))}
    starts = {start for form in forms for start in source_prefixes(form)}
    ignore_case = paths.ignores_case() and isinstance(place, LocalLocation)

    def test(labels: Any) -> Mask:
        from pyarrow import compute

        find = compute.match_substring if anywhere else compute.starts_with
        found = (find(labels["source"], start, ignore_case=ignore_case) for start in starts)
        return reduce(operator.or_, map(_as_mask, found))

    return test


def _conditions(where: Where | None) -> list[tuple[str, str, list[Any]]]:
    """Each is a column, a comparison, and the values of which one must satisfy it."""
    if isinstance(where, Mapping):
        return [
            (name, "=", [_Text(v) if isinstance(v, str) else v for v in as_list(values)])
            for name, values in where.items()
        ]
    conditions = []
    for text in [] if where is None else as_list(where):
        found = _CONDITION.fullmatch(text) if isinstance(text, str) else None
        if found is None or found[3].startswith(("=", "<", ">")):
            raise InputError(
                f"{text!r:.200} is not a condition; write a column, one of "
                f"{' '.join(_COMPARISONS)} and a value, as in 'caption_score<0.05'"
            )
        quoted = _QUOTED.fullmatch(found[3])
        conditions.append((found[1], found[2], [_Text(quoted[2]) if quoted else found[3]]))
    return conditions


def _compare(name: str, sign: str, values: list[Any], labels: Any) -> Mask:
    mask = np.zeros(len(labels), bool)
    for value in values:
        try:
            mask |= _as_mask(_compare_one(labels[name], sign, value))
        except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"the column {name!r} holds {labels[name].type}, which cannot be compared with "
                f"{value!r:.200}: {first_line(error)}"
            ) from None
    return mask


def _compare_one(column: Any, sign: str, value: Any) -> Any:
    from pyarrow import compute, types

    if value is None:
        return column.is_null()
    kind = column.type.value_type if types.is_dictionary(column.type) else column.type
    if types.is_string(kind) or types.is_large_string(kind):
        return _compare_texts(column.cast(kind), _COMPARISONS[sign], value)
    is_fraction = re.search(_NUMBER, str(value)) and not re.search(_WHOLE, str(value))
    if types.is_float16(kind) or (types.is_integer(kind) and is_fraction):
        kind = pyarrow.float64()
    scalar = pyarrow.scalar(str(value) if isinstance(value, int) else value)
    if getattr(kind, "tz", None) and isinstance(value, str) and not re.search(_ZONE, value):
        scalar = compute.assume_timezone(scalar.cast(pyarrow.timestamp(kind.unit)), kind.tz)
    return compute.call_function(
        _COMPARISONS[sign], [column.cast(kind, safe=False), scalar.cast(kind)]
    )


def _compare_texts(column: Any, comparison: str, value: Any) -> Any:
    """A CSV list's numbers are kept as text, in which "9" would come after "10"."""
    from pyarrow import compute

    def compare(cells: Any, other: Any) -> Any:
        return compute.call_function(comparison, [cells, pyarrow.scalar(other, cells.type)])

    if isinstance(value, bool):
        return compare(compute.utf8_lower(column), str(value).lower())
    if isinstance(value, _Text) or not re.search(_NUMBER, text := str(value)):
        return compare(column, str(value))
    cells = compute.utf8_trim_whitespace(column)

    def only(pattern: str) -> Any:
        return compute.if_else(compute.match_substring_regex(cells, pattern), cells, None)

    found = [compare(only(_NUMBER).cast(pyarrow.float64()), float(text))]
    if re.search(_WHOLE, text):  # a float would take long ids for equal
        found.insert(0, compare(only(_WHOLE).cast(pyarrow.decimal128(38)), int(text)))
    # Such as "2020-05-01" against 2020. Words are neither more nor less than a number.
    rest = cells if comparison in ("equal", "not_equal") else only(r"^\d")
    return compute.coalesce(*found, compare(rest, text))


def _as_mask(found: Any) -> Mask:
    """A row with no value satisfies no comparison."""
    return np.from_dlpack(found.fill_null(False).cast(pyarrow.uint8()).combine_chunks()) != 0
