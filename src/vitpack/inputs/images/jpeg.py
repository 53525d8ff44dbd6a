"""Tells whether a JPEG holds all of its picture. libjpeg makes up what is missing, in silence."""

import io
import math
import re
from collections.abc import Iterator

from PIL import Image, ImageChops, ImageFile, JpegImagePlugin

START, END = b"\xff\xd8", b"\xff\xd9"
METADATA = range(0xE0, 0xFF)
FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # all but those that stand inside a scan
_SCAN, _SCAN_DATA = 0xDA, 0
_PROGRESSIVE = (0xC2, 0xCA)  # with Huffman codes, and with arithmetic ones
_ZERO_TAIL = (bytes(16), bytes(16) + END)
_TRIAL_PIXELS = 1_000_000  # a larger picture is tried at a reduced scale
# For a decoder that wants more data, or a restart marker. It stalls on one that is just ahead.
_NOISES = [
    b"".join(data + bytes([0xFF, 0xD0 + (first + n) % 8]) for n in range(8)) * 2
    for first, data in [
        (0, bytes(24)),
        (3, bytes(range(91, 250, 7))),
        (6, bytes(range(200, 40, -7))),
    ]
]
_ONES = b"\xff\0"  # a byte of scan data that ends no run of blocks
_READ_AHEAD = 8  # bytes
# Too little for a decoder that is within a scan, or that waits for a restart marker.
_PROBES = [_ONES, _ONES, *(bytes([0xFF, 0xD0 + n]) + _ONES for n in range(8))]


def segments(content: bytes) -> Iterator[tuple[int, slice]]:
    """Each marker and where its segment lies, up to the picture's end. Scan data comes apart."""
    found, scanned = _MARKER.search(content, 2), False
    while found:
        if found[0] in (START, END):
            if scanned:
                return
            found = _MARKER.search(content, found.end())  # tables can come first, on their own
            continue
        start, marker = found.start(), found[0][1]
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        yield marker, slice(start, end)
        found = _MARKER.search(content, end)
        if marker == _SCAN:
            scanned = True
            yield _SCAN_DATA, slice(end, found.start() if found else len(content))


def picture_of(content: bytes) -> bytes:
    """The segments that are not metadata, up to the end of the last scan."""
    picture = [(marker, span) for marker, span in segments(content) if marker not in METADATA]
    while picture and picture[-1][0] != _SCAN_DATA:
        picture.pop()
    return b"".join(content[span] for _, span in picture)


def load_checked(image: ImageFile.ImageFile, content: bytes) -> bool:
    """Loads the image and says whether it is whole. Only a suspicious one is decoded again."""
    if (start := _last_scan(content)) is None:
        return False
    if next(marker for marker, _ in segments(content) if marker in FRAMES) != _PROGRESSIVE[0]:
        image.load()
    elif not _load_progressive(image, content, start):
        return False
    # Blocks that had no data are mid-grey, and zeros decode as data.
    corner = image.crop((image.width - 1, image.height - 1, *image.size))
    suspicious = set(corner.tobytes()) <= {127, 128} or content.endswith(_ZERO_TAIL)
    return not suspicious or is_whole(START + picture_of(content))


def _load_progressive(image: ImageFile.ImageFile, content: bytes, last_scan: int) -> bool:
    """A cut in the last scan leaves no grey, but it shows in what the decoder takes after it.

    After a whole scan libjpeg skips every byte. Within one it waits for enough to fill its buffer.
    """
    if (end := _MARKER.search(content, last_scan)) is None:
        return False
    data = content[: end.start()].rstrip(b"\xff")
    # Pillow's public `load` does not tell how many bytes its decoder took.
    make = Image._getdecoder  # noqa: SLF001
    decoder = make(image.mode, "jpeg", image.tile[0].args, image.decoderconfig)
    image.load_prepare()
    decoder.setimage(image.im, (0, 0, *image.size))
    try:
        for piece in [data + _ONES * _READ_AHEAD, *_PROBES]:
            if decoder.decode(piece)[0] != len(piece):
                return False
        if decoder.decode(END) != (-1, 0):
            return False
    finally:
        decoder.cleanup()
    image.tile = []
    return True


def is_whole(content: bytes) -> bool:
    """`content` is a JPEG that stops where its last scan does, with no end marker."""
    if _last_scan(content) is None:
        return False
    # Zeros are what an unfinished download leaves. One of them belongs to a 0xFF before it.
    bare = content.rstrip(b"\0")
    bare = content[: len(bare) + 1] if bare.endswith(b"\xff") else bare
    if _needs_no_more(bare):
        return True
    # A flat area can be coded as zeros too, but then there are just as many as it needs.
    return bare != content and _needs_no_more(content) and not _needs_no_more(content[:-4])


def _needs_no_more(content: bytes) -> bool:
    """Noise after a whole scan changes no pixel."""

    def decoded(noise: bytes) -> Image.Image:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content.rstrip(b"\xff") + noise + END))
        scale = math.isqrt(image.width * image.height // _TRIAL_PIXELS) or 1
        image.draft(None, (image.width // scale or 1, image.height // scale or 1))
        return image

    plain = decoded(b"")
    changes = (ImageChops.difference(plain, decoded(noise)) for noise in _NOISES)
    return not any(change.getbbox(alpha_only=False) for change in changes)


def _last_scan(content: bytes) -> int | None:
    """Where the data of the scan that completes the picture begins, if there is such a scan."""
    missing: dict[int, int] = {}  # for each component, a bit for each of its 64 coefficients
    progressive = False
    for marker, span in segments(content):
        if marker in FRAMES:
            progressive = marker in _PROGRESSIVE
            missing = dict.fromkeys(content[span][10::3], 2**64 - 1)
        elif marker == _SCAN:
            segment = content[span]
            end = 5 + 2 * segment[4]
            first, last, bits = segment[end : end + 3] if progressive else (0, 63, 0)
            if not bits & 15:  # down to the lowest bit
                for component in missing.keys() & set(segment[5:end:2]):
                    missing[component] &= ~((2 << last) - (1 << first))
            if not any(missing.values()):
                return int(span.stop)
    return None
