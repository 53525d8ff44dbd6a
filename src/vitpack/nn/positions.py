"""The parts that tell a tower where each patch lies. They work on the host, once for each grid."""

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.nn.builder import Builder
from vitpack.nn.interpolation import taps
from vitpack.spec import Grid, LearnedPositions, RotaryPositions


class PositionTable:
    def __init__(self, build: Builder, spec: LearnedPositions, prefix: int, width: int) -> None:
        table = build.floats("positions", prefix + spec.side**2, width)
        self.prefix, self._plane = table[:prefix], table[prefix:].reshape(spec.side, -1, width)
        self._resize = spec.resize

    def added(self, grid: Grid) -> HostArray:
        """What is added to the patches' rows."""
        across = self._resized(self._plane.swapaxes(0, 1), grid.columns).swapaxes(0, 1)
        return self._resized(across, grid.rows).reshape(grid.area, -1)

    def _resized(self, lines: HostArray, count: int) -> HostArray:
        if count == len(lines):
            return lines
        result = np.zeros((count, *lines.shape[1:]), np.float32)
        for places, weights in zip(*taps(self._resize, len(lines), count), strict=True):
            result += lines[places] * weights[:, None, None]
        return result


def rotary_angles(spec: RotaryPositions, head_dim: int, grid: Grid) -> HostArray:
    """`[patches, head_dim / 2]`, for rotating queries and keys."""
    exponents = np.arange(0, head_dim, 2) / head_dim
    frequencies = (1 / spec.theta**exponents).astype(np.float32)
    rows, columns = np.divmod(np.arange(grid.area, dtype=np.float32)[:, None], grid.columns)
    if spec.centred:
        rows = 2 * np.pi * ((2 * rows + 1) / grid.rows - 1)
        columns = 2 * np.pi * ((2 * columns + 1) / grid.columns - 1)
    down, across = frequencies[0::2], frequencies[int(spec.staggered) :: 2]
    if spec.span:
        down, across = down * (spec.span / grid.rows), across * (spec.span / grid.columns)
    return np.hstack([(rows + spec.origin) * down, (columns + spec.origin) * across])
