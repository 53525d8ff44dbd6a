"""A text tower: token ids in, hidden states and one pooled vector out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vitpack.arrays.interop import Array
from vitpack.backends.base import Rotary
from vitpack.nn.builder import Builder
from vitpack.nn.positions import text_angles
from vitpack.nn.transformer import Transformer, rows_at, split_rows
from vitpack.spec import Packing, TextTowerSpec


@dataclass(frozen=True)
class Tokens:
    """One text."""

    ids: Sequence[int]
    kv_length: int  # how many tokens, from the first, the others may attend to
    pooled_at: int
    positions: Sequence[int]
    embeddings: Array | None = None  # in place of the rows that `ids` name
    can_pool: bool = True  # False if the ids lack the end token, so `pooled_at` means nothing
    was_cut: bool = False

    def up_to_pooled(self) -> "Tokens":
        """Without the tokens that, in a causal tower, cannot change the pooled vector."""
        end = self.pooled_at + 1
        return replace(
            self,
            ids=self.ids[:end],
            kv_length=min(self.kv_length, end),
            positions=self.positions[:end],
            embeddings=None if self.embeddings is None else self.embeddings[:end],
        )


class TextTower:
    def __init__(self, build: Builder, spec: TextTowerSpec, blocks: int) -> None:
        self.ops = build.ops
        self.spec = spec
        shape = spec.transformer
        self._table = build.lookup("tokens", spec.vocabulary, shape.width)
        if not spec.is_rotary:
            self.positions = build.table("positions", spec.positions, shape.width)
        self.transformer = Transformer(build, shape, blocks)
        self.final_norm = build.norm("final_norm", shape.width, shape.epsilon, shape.rms_norm)
        if blocks == shape.depth:
            self.projection = build.projection(spec.projection, shape.width)

    def token_rows(self, ids: Sequence[int]) -> Array:
        if markers := self.spec.markers:
            ids = [self.spec.blank_token if token in markers else token for token in ids]
        rows = self._table(self.ops.indices(ids))
        return rows if self.spec.token_scale == 1 else rows * self.spec.token_scale

    def pooled(self, texts: Sequence[Tokens], inserted: Sequence[tuple[int, Array]] = ()) -> Array:
        """`inserted` has other media's rows, each run with its place among the packed tokens."""
        x, packing, rotaries = self._embed(texts)
        for start, rows in inserted:
            x[start : start + len(rows)] = rows
        if self.spec.pooling == "mean":
            (x,) = self.transformer.hidden_states(x, packing, [self.transformer.depth], rotaries)
            return self._pool(x, texts, packing)
        x = self.transformer.final_rows(x, packing, [text.pooled_at for text in texts], rotaries)
        return self._project(self.ops.norm(x, self.final_norm))

    def hidden_states(
        self, texts: Sequence[Tokens], layers: Sequence[int], final_norm: bool, pool: bool
    ) -> tuple[Array, Array | None]:
        """The packed states of `layers`, side by side; and with `pool`, the pooled vectors."""
        x, packing, rotaries = self._embed(texts)
        last = [self.transformer.depth] if pool else []
        states = self.transformer.hidden_states(x, packing, [*layers, *last], rotaries)
        pooled = self._pool(states.pop(), texts, packing) if pool else None
        if final_norm:
            states = [self.ops.norm(state, self.final_norm) for state in states]
        return self.ops.concatenate(states, axis=1), pooled

    def _embed(self, texts: Sequence[Tokens]) -> tuple[Array, Packing, list[Rotary]]:
        lengths = tuple(len(text.ids) for text in texts)
        packing = Packing(
            lengths, tuple(text.kv_length for text in texts), lengths, self.spec.causal
        )
        if edited := [text.embeddings for text in texts if text.embeddings is not None]:
            rows = self.ops.cast(self.ops.upload(edited), "float32")
        else:
            rows = self.token_rows([token for text in texts for token in text.ids])
        places = [at for text in texts for at in text.positions]
        if not self.spec.is_rotary:
            return rows + self.positions[self.ops.indices(places)], packing, []
        kinds = self.transformer.kinds
        angles = (text_angles(kind.theta, kind.head_dim, np.array(places)) for kind in kinds)
        tables = ([self.ops.upload([turn(each)]) for turn in (np.cos, np.sin)] for each in angles)
        return rows, packing, [Rotary(*pair) for pair in tables]

    def _pool(self, x: Array, texts: Sequence[Tokens], packing: Packing) -> Array:
        if self.spec.pooling != "mean":
            rows = self.ops.indices(rows_at([text.pooled_at for text in texts], packing))
            return self._project(self.ops.norm(x[rows], self.final_norm))
        each = zip(
            split_rows(self.ops.norm(x, self.final_norm), packing.lengths), texts, strict=True
        )
        means = [rows[: text.kv_length].mean(0)[None] for rows, text in each]
        return self._project(self.ops.concatenate(means))

    def _project(self, rows: Array) -> Array:
        return rows if self.projection is None else self.ops.output_linear(rows, self.projection)
