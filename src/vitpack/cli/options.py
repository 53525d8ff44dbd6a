"""The options that several commands share."""

import glob
import os
from typing import Annotated

import typer

from vitpack.system import paths


def expand_wildcards(values: list[str] | None) -> list[str]:
    """Windows' shells leave that to the program. Brackets are part of a name there."""
    expanded = []
    for value in values or ():
        is_pattern = paths.WINDOWS and "://" not in value and {"*", "?"} & set(value)
        pattern = os.path.expanduser(value).replace("[", "[[]")  # noqa: PTH111
        found = glob.glob(pattern, recursive=True) if is_pattern else []  # noqa: PTH207
        expanded += sorted(found) or [value]
    return expanded


ModelName = Annotated[str, typer.Option("--model", "-m", help="A hub name or a folder.")]
StoreModel = Annotated[
    str | None, typer.Option("--model", "-m", help="Where the store's model is, if it moved.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Images = Annotated[
    list[str],
    typer.Argument(callback=expand_wildcards, help="Image files, folders, shards or lists."),
]
AllowHost = Annotated[
    list[str] | None, typer.Option(help="Fetch image URLs from this host; '*' for public ones.")
]


def split_commas(entries: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for entry in entries or () for name in entry.split(","))
