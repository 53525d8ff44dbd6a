"""Second chances for a file that Pillow refuses, though all its pixels are there."""

import io
import re
import struct
from collections.abc import Callable, Iterator

from PIL import ImageChops, JpegImagePlugin, PngImagePlugin

from vitpack.inputs.containers import png_chunks

_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # all but those that stand inside a scan
_SCAN = 0xDA
_METADATA = range(0xE0, 0xFF)
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xCA)
# For a decoder that wants more data, or a restart marker. It stalls on one that is just ahead.
_NOISES = [
    b"".join(data + bytes([0xFF, 0xD0 + (first + n) % 8]) for n in range(8)) * 2
    for first, data in [
        (0, bytes(24)),
        (3, bytes(range(91, 250, 7))),
        (6, bytes(range(200, 40, -7))),
    ]
]
# What says how a PNG is to be shown.
_PNG_LOOKS = re.compile(
    rb"tRNS|iCCP|cICP|sRGB|gAMA|cHRM|eXIf|..Xt(XML:com\.adobe\.xmp|Raw profile type exif)"
)


def without_bad_metadata(content: bytes) -> bytes:
    if content.startswith(_START):
        return _clean_jpeg(content)
    if content.startswith(b"\x89PNG"):
        return _clean_png(content)
    if content.startswith(b"RIFF"):
        return _clean_webp(content)
    if content[4:8] == b"ftyp":  # readers pass over an item of an unknown type
        return re.sub(rb"(?s)(infe.{8})Exif", rb"\1skip", content, count=1)
    return content


def repaired(content: bytes) -> bytes:
    """This may decode the file, so its size must have been checked."""
    content = without_bad_metadata(content)
    return _with_end_marker(content) if content.startswith(_START) else content


def _opens(reader: Callable[[io.BytesIO], object], content: bytes) -> bool:
    try:
        reader(io.BytesIO(content))
    except Exception:
        return False
    return True


def _clean_png(content: bytes) -> bytes:
    chunks = [(kind, content[slice(*span)]) for kind, span in png_chunks(io.BytesIO(content))]
    header = content[:8] + b"".join(chunk for kind, chunk in chunks if kind in (b"IHDR", b"PLTE"))
    looks = [
        chunk
        for _, chunk in chunks
        if _PNG_LOOKS.match(chunk, 4)
        and _opens(PngImagePlugin.PngImageFile, header + chunk + b"\0\0\0\0IDAT")
    ]
    stream = b"".join(
        chunk[8 : 8 + int.from_bytes(chunk[:4])] for kind, chunk in chunks if kind == b"IDAT"
    )
    return b"".join([header, *looks, struct.pack(">I4s", len(stream), b"IDAT"), stream])


def _clean_webp(content: bytes) -> bytes:
    """Ends the file after its last whole chunk."""
    end = 12
    while end + 8 <= len(content):
        length = int.from_bytes(content[end + 4 : end + 8], "little")
        if end + 8 + length > len(content):
            break
        end += 8 + length + length % 2
    return b"RIFF" + struct.pack("<I", end - 8) + content[8:end].ljust(end - 8, b"\0")


def _segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """A JPEG's markers, each with all that follows it, up to the picture's end."""
    found = _MARKER.search(content, 2)
    while found and found[0] not in (_START, _END):
        start, marker = found.start(), found[0][1]
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        found = _MARKER.search(content, end)
        if marker == _SCAN:
            end = found.start() if found else len(content)
        yield marker, content[start:end]


def _clean_jpeg(content: bytes) -> bytes:
    """Leaves out the end marker too, so that `_with_end_marker` has to vouch for the pixels."""
    segments = list(_segments(content))
    picture = [(marker, segment) for marker, segment in segments if marker not in _METADATA]
    frame = next((segment for marker, segment in picture if marker in _FRAMES), b"")
    sound = [
        segment
        for marker, segment in segments
        if marker in _METADATA
        and _opens(JpegImagePlugin.JpegImageFile, _START + segment + frame + b"\xff\xda\0\2")
    ]
    while picture and picture[-1][0] != _SCAN:
        picture.pop()
    return b"".join([_START, *sound, *(segment for _, segment in picture)])


def _with_end_marker(content: bytes) -> bytes:
    """A decoder makes up whatever is missing before that marker, so nothing may be."""
    # Zeros are what an unfinished download leaves. One of them belongs to a 0xFF before it.
    bare = content.rstrip(b"\0")
    bare = content[: len(bare) + 1] if bare.endswith(b"\xff") else bare
    bare = bare.rstrip(b"\xff")
    if not _has_every_scan(bare):
        return content
    plain = JpegImagePlugin.JpegImageFile(io.BytesIO(bare + _END))
    for noise in _NOISES:
        noisy = JpegImagePlugin.JpegImageFile(io.BytesIO(bare + noise + _END))
        if ImageChops.difference(plain, noisy).getbbox(alpha_only=False):
            return content
    return bare + _END


def _has_every_scan(content: bytes) -> bool:
    missing, progressive = {(-1, 0)}, False  # pairs of a component and a coefficient
    for marker, segment in _segments(content):
        if marker in _FRAMES:
            progressive = marker in _PROGRESSIVE
            missing = {(component, n) for component in segment[10::3] for n in range(64)}
        elif marker == _SCAN:
            end = 5 + 2 * segment[4]
            first, last, bits = segment[end : end + 3] if progressive else (0, 63, 0)
            if not bits & 15:  # down to the lowest bit
                missing -= {(c, n) for c in segment[5:end:2] for n in range(first, last + 1)}
    return not missing
