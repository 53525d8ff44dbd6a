"""The containers in which images, texts and labels arrive: tables, columns, arrays, lists."""

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vitpack.arguments import as_list
from vitpack.arrays.interop import is_tensor
from vitpack.errors import InputError
from vitpack.inputs.images.formats import image_suffixes
from vitpack.system.paths import local_path


def values_of(container: Any, name: str) -> Iterable[Any]:
    """The inputs in an argument, as Python values. A bare value counts as one input."""
    if (isinstance(container, np.ndarray) or is_tensor(container)) and not container.ndim:
        return [container.item()]
    if isinstance(container, io.IOBase) and container.closed:
        raise InputError(f"{name} is a file that has been closed; use it inside its `with` block")
    if (columns := column_names(container)) is not None:
        if len(columns) != 1:
            raise InputError(
                f"{name} is a table with the columns {columns!r:.200}; pass one, as table[name]"
            )
        container = container[columns[0]]
    if isinstance(container, Mapping):
        if tensor := next((key for key in ("input_ids", "pixel_values") if key in container), None):
            raise InputError(f"{name} is a processor's output; pass its tensor as {tensor}=")
        raise InputError(
            f"{name} is a dictionary; pass list({name}.values()), or list({name}) for its keys"
        )
    if hasattr(container, "to_pylist"):  # Arrow
        return (scalar.as_py() for scalar in container)
    is_lazy = isinstance(container, Iterable) and not isinstance(container, str | bytes)
    return container if is_lazy else as_list(container)


def ordered_values_of(container: Any, name: str) -> Iterable[Any]:
    """As `values_of`, where results are matched to inputs by their order."""
    if isinstance(container, set | frozenset):
        raise InputError(f"{name} is a set, whose order changes from run to run; pass a list")
    return values_of(container, name)


def column_names(table: Any) -> list[Any] | None:
    """None unless it is a table of Arrow, Hugging Face's datasets, pandas or Polars."""
    if hasattr(type(table), "column_names"):
        return list(table.column_names or ())
    return list(table.columns) if hasattr(type(table), "columns") else None


def unwrap_image(value: Any) -> Any:
    """Hugging Face data sets keep an image as its bytes, its path or both."""
    fields = map(value.get, ("bytes", "path")) if isinstance(value, dict) else ()
    return next((f for f in fields if isinstance(f, bytes | str | os.PathLike) and f), value)


def names_an_image(text: object) -> bool:
    """Whether a text is the path of an image file, and so was probably meant as the picture."""
    if not isinstance(text, str) or text.rpartition(".")[2].lower() not in image_suffixes():
        return False
    return os.path.isfile(local_path(os.path.expanduser(text)))  # noqa: PTH111, PTH113 (these never raise)
