"""Gives back what a large image took. glibc would keep it for each thread that decoded one."""

import ctypes
import sys

_LARGE_PIXELS = 16_000_000  # the memory of smaller ones is worth keeping for the next


def release_after(pixels: int) -> None:
    """Call it once an image of so many pixels has been dropped."""
    if pixels > _LARGE_PIXELS and sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none, and needs none
        if trim is not None:
            trim(ctypes.c_size_t(0))
