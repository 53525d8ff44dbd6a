"""Finds the files of a folder that may be images or shards."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from vitpack.bulk.locations import LocalLocation, Location, Status


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(words.split())


IMAGE_SUFFIXES = _suffixes(
    "jpg jpeg jpe jfif mpo png apng webp gif tif tiff bmp avif heic heif hif"
)
# Never opened. A raw file begins like a TIFF, but all that can be decoded of it is its thumbnail.
OTHER_SUFFIXES = _suffixes(
    "xmp aae thm pp3 dop json jsonl xml yaml txt cls md csv tsv html db ini log parquet npy "
    "safetensors mov mp4 m4v avi mkv mts lrv wav mp3 pdf zip "
    "cr2 cr3 nef nrw arw sr2 dng orf rw2 pef srw raf 3fr erf"
)
_SIDECAR_FOLDERS = ("@eaDir", "__MACOSX", "$RECYCLE.BIN")


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SIDECAR_FOLDERS


def walk(folder: Location) -> Iterator[tuple[Location, Status | OSError]]:
    """Every visible file below `folder`, in a stable order; or why a place cannot be read."""
    return _walk_local(folder) if isinstance(folder, LocalLocation) else _walk_remote(folder)


def _walk_remote(folder: Location) -> Iterator[tuple[Location, Status | OSError]]:
    for name, status in sorted(folder.children().items()):
        if not is_hidden(name):
            yield from (
                _walk_remote(folder / name) if status.is_folder else [(folder / name, status)]
            )


def _walk_local(top: Location) -> Iterator[tuple[Location, Status | OSError]]:
    # Linked folders wait until the end, so that a file gets its real name where it has one.
    waiting, visited = deque([top]), set()
    while waiting:
        folder = waiting.popleft()
        try:
            identity = Path(folder.path).stat()
            if (identity.st_dev, identity.st_ino) in visited:
                continue
            visited.add((identity.st_dev, identity.st_ino))
            with os.scandir(folder.path) as listing:
                entries = sorted(
                    (e for e in listing if not is_hidden(e.name)), key=lambda e: e.name
                )
        except OSError as error:
            yield folder, error
            continue
        below: list[Location] = []
        for entry in entries:
            place = folder / entry.name
            try:
                if entry.is_dir():
                    (waiting.append if entry.is_symlink() else below.append)(place)
                elif entry.is_file() or not Path(place.path).exists():
                    found = os.stat(place.path)  # noqa: PTH116 (an entry would keep the result)
                    yield place, Status(False, found.st_size, found.st_mtime_ns)
            except OSError as error:
                if suffix_of(entry.name) in IMAGE_SUFFIXES or not entry.is_symlink():
                    yield place, error
        waiting.extendleft(reversed(below))
