"""The decoders that are installed only on request."""

from importlib import import_module
from typing import Any

from vitpack.errors import VitpackError
from vitpack.system.installation import distribution

EXTRAS = {"video": "av", "pdf": "pypdfium2"}


def import_extra(extra: str) -> Any:
    try:
        return import_module(EXTRAS[extra])
    except ImportError:
        cure = f"pip install '{distribution()[0]}[{extra}]'"
        raise VitpackError(f"reading {extra} files needs another package: {cure}") from None
