"""Cuts an input into what gets a row each: a video's moments, or the pages of a PDF or a TIFF."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from vitpack.engine import (
    FileContent,
    Input,
    Part,
    distinct_moments,
    draw_pages,
    frame_at,
    read_pages,
    tiff_pages,
)
from vitpack.errors import InputError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation, cause_of, unescape
from vitpack.sources.records import File, Record
from vitpack.spec import DecodeSettings, Size

Sizing = Callable[[Size], Size]  # from a large picture's size to the size that is needed of it


def rows_of(
    record: Record, settings: DecodeSettings, sizing: Sizing
) -> Iterator[tuple[RowKey, Input]]:
    """For a record that has been fetched. Most have one row. Raises InputError."""
    key, content = record.key, record.content
    assert isinstance(content, Input)
    source = content.parts[0].source

    def row(fragment: str, image: object, in_id: bool = True) -> tuple[RowKey, Input]:
        return key.at(fragment, in_id), Input((Part("image", image), *content.parts[1:]))

    if isinstance(source, File):
        with _opened(source) as (file, name):
            if source.medium == "video":
                moments = distinct_moments(file, name, source.fps)
                yield from (row(f"#t={round(seconds, 3)}", frame) for seconds, frame in moments)
            else:
                yield from (row(f"#page={n}", page) for n, page in draw_pages(file, name, sizing))
    elif (whole := _as_file(source)) and (frames := tiff_pages(whole)):
        for number, page in enumerate(read_pages(whole, frames, settings), 1):
            yield row(f"#page={number}", page, in_id=number > 1)
    else:
        yield key, content


def part_of(key: RowKey, source: File | FileContent, sizing: Sizing) -> Any:
    """The moment or the page that a stored row is of, in a form that the decoder takes."""
    seconds, page = key.position("t"), int(key.position("page") or 1)
    if isinstance(source, FileContent):
        frames = tiff_pages(source)[page - 1 : page]
        if not frames:
            raise InputError(f"{source.name} no longer has a page {page}")
        return next(read_pages(source, frames, DecodeSettings()))
    with _opened(source) as (file, name):
        if seconds is not None:
            return frame_at(file, name, seconds)
        return dict(draw_pages(file, name, sizing, [page]))[page]


def _as_file(source: object) -> FileContent | None:
    if isinstance(source, bytes):
        return FileContent("the image", source)
    return source if isinstance(source, FileContent) else None


@contextmanager
def _opened(file: File) -> Iterator[tuple[IO[bytes], str]]:
    place, name = file.place, unescape(str(file.place))
    if not file.status.size:
        raise InputError(f"{name} is empty")
    try:
        with place.open() if isinstance(place, LocalLocation) else place.open_buffered() as opened:
            yield opened, name
    except OSError as error:
        raise InputError(f"{name} cannot be read: {cause_of(error)}") from error
