"""An image tower: patches in, hidden states or one pooled vector out."""

from collections.abc import Sequence

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array
from vitpack.backends.base import Rotary
from vitpack.nn.builder import Builder
from vitpack.nn.patches import PatchEmbedding, Patches
from vitpack.nn.pooling import TokenPool, build_pool
from vitpack.nn.transformer import Transformer
from vitpack.spec import Grid, ImageTowerSpec, Layout, Packing, Preprocessing, TokenPooling


class ImageTower:
    def __init__(
        self, build: Builder, spec: ImageTowerSpec, preprocessing: Preprocessing, blocks: int
    ) -> None:
        self.ops = build.ops
        self.spec = spec
        shape = spec.transformer
        norm = (shape.width, shape.epsilon, shape.rms_norm)
        self.embedding = PatchEmbedding(build, spec, preprocessing)
        self.first_norm = build.norm("first_norm", *norm) if spec.first_norm else None
        self.transformer = Transformer(build, shape, blocks)
        if spec.final_norm:
            self.final_norm = build.norm("final_norm", *norm)
        if spec.pooling and blocks == shape.depth:
            self.pool = build_pool(build, spec, self.final_norm)
            self.projection = build.projection(spec.projection, shape.width)

    def layouts(self, images: Sequence[Patches], padding: int = 0) -> list[Layout]:
        """Padding tokens are blank patches that nothing attends to."""
        return [Layout(image.grid, self.spec.prefix, padding) for image in images]

    def hidden_states(
        self,
        images: Sequence[Patches],
        layouts: Sequence[Layout],
        layers: Sequence[int],
        final_norm: bool,
    ) -> Array:
        """The packed states of `layers`, side by side."""
        x, packing, rotaries = self._embed(images, layouts)
        if self.spec.window:  # the rows are put in an order in which each window is one short item
            order, windows = window_order([layout.grid for layout in layouts], self.spec.window)
            there, back = self.ops.upload([order]), self.ops.upload([order.argsort()])
            rotaries = [Rotary(each.cosines[there], each.sines[there]) for each in rotaries]
            states = self.transformer.hidden_states(x[there], packing, layers, rotaries, windows)
            states = [state[back] for state in states]
        else:
            states = self.transformer.hidden_states(x, packing, layers, rotaries)
        if final_norm:
            states = [self.ops.norm(state, self.final_norm) for state in states]
        return states[0] if len(states) == 1 else self.ops.concatenate(states, axis=1)

    def pooled(self, images: Sequence[Patches], pooling: TokenPooling | None = None) -> Array:
        """The tower's own vectors, unless another `pooling` is given."""
        self.transformer.require(self.transformer.depth)
        if pooling:
            pool = TokenPool(self.ops, pooling, self.spec.prefix, self.final_norm)
            return pool(self.transformer, *self._embed(images, self.layouts(images)))
        x = self.pool(self.transformer, *self._embed(images, self.layouts(images)))
        return x if self.projection is None else self.ops.output_linear(x, self.projection)

    def _embed(
        self, images: Sequence[Patches], layouts: Sequence[Layout]
    ) -> tuple[Array, Packing, list[Rotary]]:
        x, rotaries = self.embedding(images, layouts)
        x = x if self.first_norm is None else self.ops.norm(x, self.first_norm)
        return x, Packing.of(layouts), rotaries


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
