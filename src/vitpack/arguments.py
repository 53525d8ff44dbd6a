"""The forms in which a user's arguments and environment variables may come."""

import os
from numbers import Integral
from typing import Any

from vitpack.errors import VitpackError


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_list(values: Any) -> list[Any]:
    """An argument that is one bare value, or any iterable of them."""
    bare = isinstance(values, str | bytes)
    try:
        each = iter([values] if bare else values)
    except TypeError:
        return [values]
    return list(each)


def setting(name: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name, "")
    if value and value not in choices:
        raise VitpackError(f"{name}={value} is unknown; unset it, or use {' or '.join(choices)}")
    return value
