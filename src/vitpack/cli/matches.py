"""How the commands print a store's rows, and the options that choose them."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vitpack.cli.output import printable, say
from vitpack.errors import VitpackError
from vitpack.paths import for_shell

if TYPE_CHECKING:
    from vitpack.bulk.contact_sheet import Section
    from vitpack.bulk.search import Match, Store

StorePath = Annotated[str, typer.Argument(help="A store that `vitpack embed` wrote.")]
Under = Annotated[str | None, typer.Option(help="Only rows from this folder.")]
Where = Annotated[
    list[str] | None, typer.Option(help="A condition on a kept column: 'year>=2020'; can repeat.")
]
Html = Annotated[Path | None, typer.Option(help="Also write a contact sheet.")]


def print_lines(matches: Iterable["Match"], *before: str) -> None:
    for match in matches:
        cells = [*before, f"{match.score:.4f}", match.id, *map(str, match.columns.values())]
        print("\t".join(map(printable, cells)))


def print_json(found: Any) -> None:
    from vitpack.bulk.search import Match

    print(
        json.dumps(found, indent=2, default=lambda v: vars(v) if isinstance(v, Match) else str(v))
    )


def print_paths(matches: Iterable["Match"], end: bytes) -> None:
    """As the bytes that the file system has, each once."""
    from vitpack.bulk.locations import unescape
    from vitpack.bulk.sources.item import INSIDE

    for source in dict.fromkeys(match.source for match in matches):
        file, inside, member = unescape(source).partition(INSIDE)
        if end in (path := os.fsencode(for_shell(file) + inside + member)):
            say(f"left out, as its name holds a line break; use -0: {source}")
        else:
            sys.stdout.buffer.write(path + end)


def write_sheet(path: Path, store: "Store", title: str, sections: Sequence["Section"]) -> None:
    from vitpack.bulk.contact_sheet import contact_sheet

    try:
        path.write_text(contact_sheet(store, title, sections), encoding="utf-8")
    except OSError as error:
        raise VitpackError(f"{path} cannot be written: {error.strerror}") from error
