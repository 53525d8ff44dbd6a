"""A VLM's projector: from a tower's hidden states to the rows that its language model takes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vitpack.backends.base import Backend
from vitpack.interop import Array
from vitpack.nn.builder import Builder
from vitpack.nn.transformer import split_rows
from vitpack.spec import (
    AveragePool,
    DropFirstRow,
    Layout,
    Linear,
    MergePatches,
    PadToBudget,
    ProjectorSpec,
    RmsNorm,
    Step,
)

Run = Callable[[Array, Sequence[Layout]], Array]


class Projector:
    def __init__(self, build: Builder, spec: ProjectorSpec, tower_width: int) -> None:
        self.steps: list[tuple[Step, Run]] = []
        width = tower_width * len(spec.layers)
        for step in spec.steps:
            run, width = _build_step(build, step, width, step == spec.last_linear)
            self.steps.append((step, run))

    def __call__(self, x: Array, layouts: list[Layout]) -> tuple[Array, list[Layout]]:
        for step, run in self.steps:
            x, layouts = run(x, layouts), [step.output(layout) for layout in layouts]
        return x, layouts


def _build_step(build: Builder, step: Step, width: int, last: bool) -> tuple[Run, int]:
    """The step as a function of a packed batch, and the width of its output."""
    ops = build.ops
    match step:
        case Linear(name, bias, activation):
            dense = build.dense(name, None, width, bias)
            layer = build.linear([dense], activation)
            multiply = ops.output_linear if last else ops.linear
            return lambda x, _: multiply(x, layer), len(dense.weight)
        case RmsNorm(name, epsilon):
            norm = build.norm(name, width, epsilon, rms=True)
            return lambda x, _: ops.norm(x, norm), width
        case DropFirstRow():
            return _for_each_image(ops, lambda rows, _: rows[1:]), width
        case AveragePool(side):
            return _for_each_image(ops, partial(_average, side)), width
        case MergePatches(side):
            return _for_each_image(ops, partial(_merge, side)), width * side**2
        case PadToBudget():
            return _for_each_image(ops, partial(_pad, ops, step)), width
    raise NotImplementedError(step)


def _for_each_image(ops: Backend[Any], change: Callable[[Array, Layout], Array]) -> Run:
    def run(x: Array, layouts: Sequence[Layout]) -> Array:
        images = split_rows(x, [layout.rows for layout in layouts])
        return ops.concatenate(list(map(change, images, layouts)))

    return run


def _squares(side: int, rows: Array, layout: Layout) -> Array:
    """`[squares, patches of a square, width]`."""
    grid = layout.grid
    down, across = grid.rows // side, grid.columns // side
    plane = rows[layout.prefix :][: grid.area].reshape(grid.rows, grid.columns, -1)
    squares = plane[: down * side, : across * side].reshape(down, side, across, side, -1)
    return squares.swapaxes(1, 2).reshape(down * across, side * side, -1)


def _average(side: int, rows: Array, layout: Layout) -> Array:
    return _squares(side, rows, layout).mean(1)


def _merge(side: int, rows: Array, layout: Layout) -> Array:
    squares = _squares(side, rows, layout)
    return squares.swapaxes(1, 2).reshape(len(squares), -1)


def _pad(ops: Backend[Any], step: PadToBudget, rows: Array, layout: Layout) -> Array:
    """All of the reference's padding rows equal the one padding token's."""
    return rows[ops.indices([min(row, len(rows) - 1) for row in range(step.output(layout).rows)])]
