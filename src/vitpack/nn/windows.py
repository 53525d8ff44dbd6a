"""Window attention: the rows are put in an order in which each window is one short item."""

from collections.abc import Sequence

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.spec import Grid, Packing


def window_order(grids: Sequence[Grid], side: int) -> tuple[HostArray, Packing]:
    """The packed rows, window by window. Windows at the right and lower edges are smaller."""
    windows, first = [], 0
    for grid in grids:
        rows, columns = np.divmod(np.arange(grid.area), grid.columns)
        windows.append(first + rows // side * -(-grid.columns // side) + columns // side)
        first = windows[-1][-1] + 1
    of_each_row = np.concatenate(windows)
    lengths = tuple(np.bincount(of_each_row).tolist())
    return of_each_row.argsort(kind="stable"), Packing(lengths, lengths, lengths)
