"""Second chances for a file that Pillow refuses, though all its pixels are there."""

import io
import re
import struct
from collections.abc import Callable

from PIL import JpegImagePlugin, PngImagePlugin

from vitpack.inputs.images import jpeg
from vitpack.inputs.images.file_structure import png_chunks

# What says how a PNG is to be shown.
_PNG_LOOKS = re.compile(
    rb"tRNS|iCCP|cICP|sRGB|gAMA|cHRM|eXIf|..Xt(XML:com\.adobe\.xmp|Raw profile type exif)"
)


def without_bad_metadata(content: bytes) -> bytes:
    if content.startswith(jpeg.START):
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
    # A decoder makes up whatever is missing before an end marker, so nothing may be.
    whole = content.startswith(jpeg.START) and jpeg.is_whole(content)
    return content + jpeg.END if whole else content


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


def _clean_jpeg(content: bytes) -> bytes:
    """Leaves out the end marker too, so that `repaired` has to vouch for the pixels."""
    segments = [(marker, content[span]) for marker, span in jpeg.segments(content)]
    frame = next((segment for marker, segment in segments if marker in jpeg.FRAMES), b"")
    sound = [
        segment
        for marker, segment in segments
        if marker in jpeg.METADATA
        and _opens(JpegImagePlugin.JpegImageFile, jpeg.START + segment + frame + b"\xff\xda\0\2")
    ]
    return b"".join([jpeg.START, *sound, jpeg.picture_of(content)])
