"""The forward pass of every tower, on a packed `[total_tokens, width]` batch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

from vitpack.arrays.interop import Array
from vitpack.backends.base import Rotary, Stream
from vitpack.errors import VitpackError
from vitpack.nn.branches import Attention, LayerInputs, Mlp
from vitpack.nn.builder import Builder
from vitpack.nn.positions import distance_bias
from vitpack.spec import Packing, TransformerSpec
from vitpack.system.cancelling import raise_if_cancelled


class Block:
    def __init__(self, build: Builder, index: int, spec: TransformerSpec) -> None:
        name, quantize = f"blocks.{index}", build.quantizes(index, spec.depth)
        quantize = quantize and not (index == 0 and "first_block" in spec.keep_16bit)
        spares_attention = "attention" in spec.keep_16bit
        spares_mlp = "last_mlp" in spec.keep_16bit and index == spec.depth - 1
        heads = spec.heads_of(index)
        self.attention = Attention(build, name, spec, heads, quantize and not spares_attention)
        self.mlp = Mlp(build, name, spec, quantize and not spares_mlp)
        self.inputs = LayerInputs(build, index, spec, quantize) if spec.layer_input_width else None

    def __call__(
        self,
        x: Stream,
        packing: Packing,
        rotary: Rotary | None,
        distance_bias: Array | None = None,
        first: Array | None = None,
        only: Array | None = None,
    ) -> Stream:
        """May change `x`. `first` is state 0. With `only`, computes just those rows."""
        x = self.mlp(self.attention(x, packing, rotary, distance_bias, only))
        return self.inputs(x, first) if self.inputs else x


class Transformer:
    """Where its methods take `rotaries`, those are none, or one for each of its `kinds`."""

    def __init__(self, build: Builder, spec: TransformerSpec, blocks: int) -> None:
        self.ops, self.spec, self.depth = build.ops, spec, spec.depth
        self.kinds = list(dict.fromkeys(map(spec.heads_of, range(spec.depth))))
        self.blocks = [Block(build, index, spec) for index in range(blocks)]
        self.distance_bias = distance_bias(build, spec) if spec.distance_buckets else None

    def hidden_states(
        self,
        x: Array,
        packing: Packing,
        layers: Sequence[int],
        rotaries: Sequence[Rotary] = (),
        windows: Packing | None = None,
        start: int = 0,
    ) -> list[Array]:
        """State 0 is the first block's input, and `x` is state `start`.

        Runs no block after the last of `layers`.
        """
        self.require(max(layers))
        if self.spec.distance_buckets:
            packing = replace(packing, biased=True)
        packings = [packing, windows] if windows else [packing]
        if any(kind.window for kind in self.kinds):
            packings += [replace(packing, window=kind.window) for kind in self.kinds]
        key, widest = (id(self), start, tuple(layers)), max(kind.head_dim for kind in self.kinds)
        blocks = partial(self._run, start, layers)
        return self.ops.replay(key, blocks, x, packings, rotaries, widest)

    def _run(
        self,
        start: int,
        layers: Sequence[int],
        x: Array,
        packings: Sequence[Packing],
        rotaries: Sequence[Rotary],
    ) -> list[Array]:
        kept, last = {}, max(layers)
        for index, block in enumerate(self.blocks[start:last], start):
            raise_if_cancelled()
            if index in layers or (index == 0 and block.inputs):
                kept[index] = self.ops.cast(self.ops.flush_residual(x), "float32")
            kind = self.kinds.index(self.spec.heads_of(index))
            narrowed = packings[1:] and index not in self.spec.full_attention
            packing = packings[1 + kind] if narrowed else packings[0]
            rotary = rotaries[kind] if rotaries else None
            x = block(x, packing, rotary, self.distance_bias, kept.get(0))
        kept[last] = self.ops.flush_residual(x)
        return [kept[layer] for layer in layers]

    def final_rows(
        self, x: Array, packing: Packing, positions: Sequence[int], rotaries: Sequence[Rotary] = ()
    ) -> Array:
        """The last state at one position of each item, for which the last block needs one query."""
        self.require(self.depth)
        rows = self.ops.indices(rows_at(positions, packing))
        if rotaries or self.spec.distance_buckets:  # attention takes a query's row for its place
            return self.hidden_states(x, packing, [self.depth], rotaries)[0][rows]
        (x,) = self.hidden_states(x, packing, [self.depth - 1])
        kv_lengths = packing.kv_lengths
        if packing.causal:
            kv_lengths = tuple(min(v, at + 1) for v, at in zip(kv_lengths, positions, strict=True))
        single = replace(
            packing, kv_lengths=kv_lengths, queries=(1,) * len(kv_lengths), causal=False
        )
        return self.ops.flush_residual(self.blocks[-1](x, single, None, only=rows))

    def require(self, blocks: int) -> None:
        if blocks > len(self.blocks):
            raise VitpackError(
                f"this call needs {blocks} blocks, but the model was loaded with "
                f"num_layers={len(self.blocks)}; load more, or ask for an earlier layer"
            )


def rows_at(positions: Sequence[int], packing: Packing) -> list[int]:
    return [start + at for start, at in zip(packing.starts, positions, strict=True)]


def split_rows(x: Array, lengths: Sequence[int]) -> list[Array]:
    return [x[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
