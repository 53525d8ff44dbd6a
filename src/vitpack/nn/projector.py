"""A VLM's projector: from a tower's hidden states to the rows that its language model takes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vitpack.nn.builder import Builder
from vitpack.spec import Grid, ProjectorSpec


class Projector:
    def __init__(self, build: Builder, spec: ProjectorSpec, tower_width: int) -> None:
        self.ops = build.ops
        self.spec = spec
        width = tower_width * len(spec.layers)
        if spec.norm_epsilon is not None:
            self.norm = build.norm("norm", width, spec.norm_epsilon, rms=True)
        self.layers = []
        if spec.merge:
            merger = build.dense("merger", width, width * spec.merge**2, bias=False)
            self.layers.append(build.linear([merger]))
        for index in range(spec.linears):
            dense = build.dense(f"linears.{index}", None, width, spec.bias)
            last = index == spec.linears - 1
            self.layers.append(build.linear([dense], None if last else spec.activation))
            width = len(dense.weight)

    def __call__(self, states: Sequence[Tensor], grids: Sequence[Grid]) -> list[Tensor]:
        spec = self.spec
        if spec.drop_first:
            states = [rows[1:] for rows in states]
        if spec.average > 1:
            states = _join_squares(states, grids, spec.average, _mean)
        if spec.norm_epsilon is not None:
            states = [self.ops.norm(rows, self.norm) for rows in states]
        if spec.merge:
            states = _join_squares(states, grids, spec.merge, _channel_major)
        x = torch.cat(list(states))
        for layer in self.layers[:-1]:
            x = self.ops.linear(x, layer)
        return list(self.ops.project(x, self.layers[-1]).split([len(rows) for rows in states]))


def _join_squares(
    states: Sequence[Tensor], grids: Sequence[Grid], side: int, join: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Calls `join` on each image's `[squares, patches of a square, width]`."""
    joined = []
    for rows, grid in zip(states, grids, strict=True):
        down, across = grid.rows // side, grid.columns // side
        plane = rows.unflatten(0, (grid.rows, grid.columns))[: down * side, : across * side]
        squares = plane.reshape(down, side, across, side, -1).transpose(1, 2)
        joined.append(join(squares.reshape(down * across, side * side, -1)))
    return joined


def _mean(squares: Tensor) -> Tensor:
    return squares.mean(1)


def _channel_major(squares: Tensor) -> Tensor:
    return squares.mT.flatten(1)
