"""The parts that tell a tower where each patch lies. They work on the host, once for each grid."""

import numpy as np

from vitpack.dtypes import HostArray
from vitpack.nn.builder import Builder
from vitpack.spec import Grid, ImageTowerSpec, LearnedPositions, RotaryPositions

_CUBIC_SLOPE = -0.75  # PyTorch's, where Pillow has -0.5


class Positions:
    adds = False

    def added(self, grid: Grid) -> HostArray | float:
        """What is added to the patches' rows."""
        return 0.0

    def added_to_prefix(self) -> HostArray | float:
        return 0.0

    def angles(self, grid: Grid) -> HostArray | None:
        """`[patches, head_width / 2]`, for rotating queries and keys."""
        return None


class PositionTable(Positions):
    adds = True

    def __init__(self, build: Builder, spec: LearnedPositions, prefix: int, width: int) -> None:
        table = build.floats("positions", prefix + spec.side**2, width)
        self._prefix, self._plane = table[:prefix], table[prefix:].reshape(spec.side, -1, width)
        self._taps = _bicubic if spec.resize == "bicubic" else _antialiased_bilinear

    def added(self, grid: Grid) -> HostArray:
        across = self._resized(self._plane.swapaxes(0, 1), grid.columns).swapaxes(0, 1)
        return self._resized(across, grid.rows).reshape(grid.area, -1)

    def added_to_prefix(self) -> HostArray:
        return self._prefix

    def _resized(self, lines: HostArray, count: int) -> HostArray:
        if count == len(lines):
            return lines
        centres = (np.arange(count) + 0.5) * (len(lines) / count) - 0.5
        places, weights = self._taps(centres, len(lines))
        result = np.zeros((count, *lines.shape[1:]), np.float32)
        for place, weight in zip(places.clip(0, len(lines) - 1), weights, strict=True):
            result += lines[place] * weight.astype(np.float32)[:, None, None]
        return result


def _bicubic(centres: HostArray, length: int) -> tuple[HostArray, HostArray]:
    """For each tap and output, the place that it reads and its weight."""
    places = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    x, a = np.abs(places - centres), _CUBIC_SLOPE
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return places, np.where(x <= 1, near, far)


def _antialiased_bilinear(centres: HostArray, length: int) -> tuple[HostArray, HostArray]:
    reach = max(1.0, length / len(centres))
    places = np.ceil(centres - reach).astype(int) + np.arange(int(2 * reach) + 1)[:, None]
    inside = (places >= 0) & (places < length)
    weights = (1 - np.abs(places - centres) / reach).clip(0) * inside
    return places, weights / weights.sum(0)


class AxialRotary(Positions):
    """Even frequencies turn with a patch's row, and odd ones with its column."""

    def __init__(self, spec: RotaryPositions, head_width: int) -> None:
        exponents = np.arange(0, head_width, 2) / head_width
        self._frequencies = (1 / spec.theta**exponents).astype(np.float32)

    def angles(self, grid: Grid) -> HostArray:
        rows, columns = np.divmod(np.arange(grid.area, dtype=np.float32)[:, None], grid.columns)
        return np.hstack([rows * self._frequencies[0::2], columns * self._frequencies[1::2]])


def build_positions(build: Builder, spec: ImageTowerSpec) -> Positions:
    match spec.positions:
        case LearnedPositions() as table:
            return PositionTable(build, table, int(spec.class_token), spec.transformer.width)
        case RotaryPositions() as rotary:
            return AxialRotary(rotary, spec.transformer.head_width)
