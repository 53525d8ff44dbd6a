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
from vitpack.system.paths import for_shell

if TYPE_CHECKING:
    from vitpack.store.contact_sheet import Section
    from vitpack.store.query.matches import Match
    from vitpack.store.reader import Reader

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
    from vitpack.store.query.matches import Match

    print(
        json.dumps(found, indent=2, default=lambda v: vars(v) if isinstance(v, Match) else str(v))
    )


def print_paths(matches: Iterable["Match"], end: bytes) -> None:
    """Prints each path once, as the bytes that the file system has."""
    from vitpack.sources.locations import unescape
    from vitpack.store.query.matches import key_of

    for source, key in {match.source: key_of(match) for match in matches}.items():
        holder = key.split_source()[0]
        if end in (
            path := os.fsencode(for_shell(unescape(holder)) + unescape(source[len(holder) :]))
        ):
            say(f"left out, as its name holds a line break; use -0: {source}")
        else:
            sys.stdout.buffer.write(path + end)


def write_sheet(path: Path, reader: "Reader", title: str, sections: Sequence["Section"]) -> None:
    from vitpack.store.contact_sheet import contact_sheet

    try:
        path.write_text(contact_sheet(reader.originals, title, sections), encoding="utf-8")
    except OSError as error:
        raise VitpackError(f"{path} cannot be written: {error.strerror}") from error
