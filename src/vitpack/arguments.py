"""The forms in which a user's arguments may come."""

from numbers import Integral
from typing import Any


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
