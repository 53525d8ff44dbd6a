"""A VLM's projector: from a tower's hidden states to the rows that its language model takes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vitpack.arrays.interop import Array
from vitpack.backends.base import Backend
from vitpack.nn.builder import Builder
from vitpack.nn.stitching import Stitcher
from vitpack.nn.transformer import split_rows
from vitpack.spec import (
    AveragePool,
    DropFirstRow,
    Layout,
    Linear,
    MergePatches,
    Normalize,
    PadToBudget,
    PixelShuffle,
    ProjectorSpec,
    Standardize,
    Step,
)

Run = Callable[[Array, Sequence[Layout]], Array]


class Projector:
    def __init__(self, build: Builder, spec: ProjectorSpec, tower_width: int) -> None:
        self.ops, self.spec = build.ops, spec
        self.widths = [tower_width * (len(spec.layers) - len(spec.branches))]
        self.widths += [tower_width] * len(spec.branches)
        self.branches = [
            _Branch(build, steps, width)
            for steps, width in zip((spec.steps, *spec.branches), self.widths, strict=True)
        ]
        width = self.branches[0].width
        self.stitch = Stitcher(build, spec.stitching, width) if spec.stitching else None

    def __call__(self, x: Array, layouts: list[Layout]) -> tuple[Array, list[Layout]]:
        if len(self.branches) == 1:
            x = self.branches[0](x, layouts)
        else:
            inputs = [self.ops.cast(own.T, "float32") for own in split_rows(x.T, self.widths)]
            outputs = [run(own, layouts) for run, own in zip(self.branches, inputs, strict=True)]
            x = self.ops.concatenate(outputs, axis=1)
        return x, list(map(self.spec.output, layouts))


class _Branch:
    def __init__(self, build: Builder, steps: Sequence[Step], width: int) -> None:
        self.steps: list[tuple[Step, Run]] = []
        for step in steps:
            run, width = _build_step(build, step, width, step == last_linear(steps))
            self.steps.append((step, run))
        self.width = width

    def __call__(self, x: Array, layouts: list[Layout]) -> Array:
        for step, run in self.steps:
            x, layouts = run(x, layouts), [step.output(layout) for layout in layouts]
        return x


def last_linear(steps: Sequence[Step]) -> Linear:
    return [step for step in steps if isinstance(step, Linear)][-1]


def _build_step(build: Builder, step: Step, width: int, last: bool) -> tuple[Run, int]:
    """The step as a function of a packed batch, and the width of its output."""
    ops = build.ops
    match step:
        case Linear(name, bias, activation):
            dense = build.dense(name, None, width, bias)
            layer = build.linear([dense], activation)
            multiply = ops.output_linear if last else ops.linear
            return lambda x, _: multiply(x, layer), len(dense.weight)
        case Normalize(name, epsilon, rms):
            norm = (
                build.norm(name, width, epsilon, rms)
                if name
                else build.unweighted_norm(width, epsilon)
            )
            return lambda x, _: ops.norm(x, norm), width
        case Standardize(gain, None):
            return lambda x, _: x * gain, width
        case Standardize(gain, name):
            shift, scale = (build.table(f"{name}.{part}", width) for part in ("bias", "scale"))
            return lambda x, _: (x * gain - shift) * scale, width
        case DropFirstRow():
            return _for_each_image(ops, lambda rows, _: rows[1:]), width
        case AveragePool():
            return _for_each_image(ops, partial(_join_squares, step)), width
        case MergePatches(side):
            return _for_each_image(ops, partial(_join_squares, step)), width * side**2
        case PadToBudget():
            return _for_each_image(ops, partial(_pad, ops, step)), width
    raise NotImplementedError(step)


def _for_each_image(ops: Backend[Any], change: Callable[[Array, Layout], Array]) -> Run:
    def run(x: Array, layouts: Sequence[Layout]) -> Array:
        images = split_rows(x, [layout.rows for layout in layouts])
        return ops.concatenate(list(map(change, images, layouts)))

    return run


def _join_squares(step: AveragePool | MergePatches, rows: Array, layout: Layout) -> Array:
    grid, side = layout.grid, step.side
    down, across = grid.rows // side, grid.columns // side
    plane = rows[layout.prefix :][: grid.area].reshape(grid.rows, grid.columns, -1)
    plane = plane[: down * side, : across * side].reshape(down, side, across, side, -1)
    squares = plane.swapaxes(1, 2).reshape(down * across, side * side, -1)
    if isinstance(step, AveragePool):
        return squares.mean(1)
    ordered = squares if isinstance(step, PixelShuffle) else squares.swapaxes(1, 2)
    return ordered.reshape(len(squares), -1)


def _pad(ops: Backend[Any], step: PadToBudget, rows: Array, layout: Layout) -> Array:
    """All of the reference's padding rows equal the one padding token's."""
    return rows[ops.indices([min(row, len(rows) - 1) for row in range(step.output(layout).rows)])]
