"""An image tower: patches in, hidden states or one pooled vector out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitpack.backends.base import Rotary
from vitpack.nn.builder import Builder
from vitpack.nn.patches import PatchEmbedding, Patches
from vitpack.nn.pooling import AttentionPool
from vitpack.nn.transformer import Transformer
from vitpack.spec import ImageTowerSpec, Packing, Preprocessing


class ImageTower:
    def __init__(
        self, build: Builder, spec: ImageTowerSpec, pixels: Preprocessing, blocks: int
    ) -> None:
        self.ops = build.ops
        self.spec = spec
        shape = spec.transformer
        norm = (shape.width, shape.epsilon, shape.rms_norm)
        self.embedding = PatchEmbedding(build, spec, pixels)
        self.first_norm = build.norm("first_norm", *norm) if spec.first_norm else None
        self.transformer = Transformer(build, shape, blocks)
        if spec.final_norm:
            self.final_norm = build.norm("final_norm", *norm)
        self.head = None
        if blocks == shape.depth:
            dropped = spec.optional_head and not build.parameters.has("head.probe")
            if spec.pooling == "attention" and not dropped:
                self.head = AttentionPool(build, shape)
            self.projection = build.projection(spec.projection, shape.width)

    def hidden_states(
        self,
        images: Sequence[Patches],
        layers: Sequence[int],
        final_norm: bool,
        padding_token: bool = False,
    ) -> tuple[Tensor, Packing]:
        """The packed states of `layers`, side by side."""
        x, packing, rotary = self._embed(images, padding_token)
        states = self.transformer.hidden_states(x, packing, layers, rotary)
        if final_norm:
            states = [self.ops.norm(state, self.final_norm) for state in states]
        return states[0] if len(states) == 1 else torch.cat(states, dim=1), packing

    def pooled(self, images: Sequence[Patches]) -> Tensor:
        if self.spec.pooling == "attention":
            tokens, packing = self.hidden_states(images, [self.transformer.depth], final_norm=True)
            assert self.head is not None
            return self.head(tokens, packing)
        x, packing, _ = self._embed(images)
        x = self.transformer.final_rows(x, packing, [0] * len(images))
        x = self.ops.norm(x, self.final_norm)
        if self.spec.pooling == "class_normed_twice":
            x = self.ops.norm(x, self.final_norm)
        return x if self.projection is None else self.ops.project(x, self.projection)

    def _embed(
        self, images: Sequence[Patches], padding_token: bool = False
    ) -> tuple[Tensor, Packing, Rotary | None]:
        x, packing, rotary = self.embedding(images, padding_token)
        return x if self.first_norm is None else self.ops.norm(x, self.first_norm), packing, rotary
