"""What `vitpack info` tells of a store."""

import json
import re
from collections import Counter
from contextlib import suppress

from vitpack.sources.locations import Location
from vitpack.store.history import read_history
from vitpack.store.notes import ERRORS, KILLS
from vitpack.store.parts import Part
from vitpack.store.reader import Reader

_MOST_INPUTS = 5
_CAUSES = {  # by the words of an error, which are all that a store keeps of it
    "ends the process": f"^{re.escape(KILLS)}",
    "cut off or damaged": "cut off or damaged",
    "not an image": "is not an image",
    "empty": "is empty|has no pixels",
    "too large": "over the limit|own limit|more memory",
    "missing": "does not exist|No such file",
    "unsupported": "not supported|pip install|convert",
    "unreadable": "cannot be read",
    "repeated id": "already that of another",
    "bad row": r"\b(line|row) \d",
}


def summarise(reader: Reader) -> dict[str, str]:
    rows, size, parts = reader.read(_measure)
    store, manifest = reader.location, reader.manifest
    failures = _failures(store)
    lines = {
        "store": f"{store}, of {manifest.inputs}",
        "model": str(manifest.model),
        "revision": manifest.model.revision,
        "rows": f"{rows.total():,} of width {manifest.dim}",
        "size": f"{size / 1e6:,.1f} MB in {parts} part{'s' * (parts != 1)}",
        "precisions": _listed(rows),
        "columns": ", ".join(manifest.columns),
        "root": manifest.root or "",
        "inputs": _inputs(store, manifest.root),
        "failures": f"{failures.total():,}: {_listed(failures)}" if failures else "0",
    }
    return {name: value for name, value in lines.items() if value}


def _measure(parts: list[Part]) -> tuple[Counter[str], int, int]:
    rows = Counter[str]()
    for part in parts:
        rows[part.precision.replace(",", " or ")] += part.rows
    return +rows, sum(part.size for part in parts), len(parts)


def _inputs(store: Location, root: str | None) -> str:
    names = [each.name for each in read_history(store, root)]
    more = f" and {len(names) - _MOST_INPUTS:,} more" if len(names) > _MOST_INPUTS else ""
    return ", ".join(names[:_MOST_INPUTS]) + more


def _failures(store: Location) -> Counter[str]:
    causes = Counter[str]()
    with suppress(FileNotFoundError):
        for line in (store / ERRORS).read().splitlines():
            try:
                entry = json.loads(line)
                causes[_cause(entry["error"].replace(entry["id"], ""))] += 1
            except (ValueError, KeyError, TypeError, AttributeError):
                causes[f"damaged lines of {ERRORS}"] += 1
    return causes


def _cause(error: str) -> str:
    return next((name for name, words in _CAUSES.items() if re.search(words, error)), "other")


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())
