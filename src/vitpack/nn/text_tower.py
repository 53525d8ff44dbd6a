"""A text tower: token ids in, hidden states and one pooled vector out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitpack.arrays.interop import Array
from vitpack.nn.builder import Builder
from vitpack.nn.transformer import Transformer, rows_at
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
        self.token_rows = build.lookup("tokens", spec.vocabulary, shape.width)
        self.positions = build.table("positions", spec.positions, shape.width)
        self.transformer = Transformer(build, shape, blocks)
        self.final_norm = build.norm("final_norm", shape.width, shape.epsilon, shape.rms_norm)
        if blocks == shape.depth:
            self.projection = build.projection(spec.projection, shape.width)

    def pooled(self, texts: Sequence[Tokens]) -> Array:
        x, packing = self._embed(texts)
        return self._head(self.transformer.final_rows(x, packing, [t.pooled_at for t in texts]))

    def hidden_states(
        self, texts: Sequence[Tokens], layers: Sequence[int], final_norm: bool, pool: bool
    ) -> tuple[Array, Array | None]:
        """The packed states of `layers`, side by side; and with `pool`, the pooled vectors."""
        x, packing = self._embed(texts)
        last = [self.transformer.depth] if pool else []
        states = self.transformer.hidden_states(x, packing, [*layers, *last])
        pooled = None
        if pool:
            rows = self.ops.indices(rows_at([text.pooled_at for text in texts], packing))
            pooled = self._head(states.pop()[rows])
        if final_norm:
            states = [self.ops.norm(state, self.final_norm) for state in states]
        return self.ops.concatenate(states, axis=1), pooled

    def _embed(self, texts: Sequence[Tokens]) -> tuple[Array, Packing]:
        lengths = tuple(len(text.ids) for text in texts)
        packing = Packing(
            lengths, tuple(text.kv_length for text in texts), lengths, self.spec.causal
        )
        if edited := [text.embeddings for text in texts if text.embeddings is not None]:
            rows = self.ops.cast(self.ops.upload(edited), "float32")
        else:
            rows = self.token_rows(self.ops.indices([i for text in texts for i in text.ids]))
        places = self.ops.indices([at for text in texts for at in text.positions])
        return rows + self.positions[places], packing

    def _head(self, rows: Array) -> Array:
        rows = self.ops.norm(rows, self.final_norm)
        return rows if self.projection is None else self.ops.output_linear(rows, self.projection)
