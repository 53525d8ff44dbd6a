"""The forward pass of every tower, on a packed `[total_tokens, width]` batch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from vitpack.arrays.interop import Array
from vitpack.backends.base import Rotary, Stream
from vitpack.errors import VitpackError
from vitpack.nn.builder import Builder, Split
from vitpack.nn.qkv import FusedQkv, NormedQkv
from vitpack.spec import Packing, TransformerSpec


class Mlp:
    def __init__(self, build: Builder, name: str, spec: TransformerSpec, quantize: bool) -> None:
        self.ops = build.ops
        self.norm = build.norm(f"{name}.mlp_norm", spec.width, spec.epsilon, spec.rms_norm)
        parts, bias = ["gate", "up"] if spec.gated else ["up"], "mlp" not in spec.without_bias
        ups = [build.dense(f"{name}.{p}", spec.mlp_width, spec.width, bias) for p in parts]
        self.up = build.linear(ups, spec.activation, spec.gated, quantize, Split("outputs"))
        down = build.dense(f"{name}.down", spec.width, spec.mlp_width, bias)
        down = build.scaled(down, f"{name}.mlp_scale") if spec.layer_scale else down
        self.down = build.linear([down], quantize=quantize, split=Split("inputs"))

    def __call__(self, x: Stream) -> Stream:
        return self.ops.add_linear(self.ops.linear(x, self.up, self.norm), self.down, x)


class Block:
    def __init__(self, build: Builder, index: int, spec: TransformerSpec) -> None:
        name, quantize = f"blocks.{index}", build.quantizes(index, spec.depth)
        self.ops = build.ops
        self.head_dim = spec.head_dim
        self.qkv = (NormedQkv if spec.qk_norm else FusedQkv)(build, name, spec, quantize)
        bias = "output" not in spec.without_bias
        output = build.dense(f"{name}.output", spec.width, spec.width, bias)
        output = build.scaled(output, f"{name}.attention_scale") if spec.layer_scale else output
        split = Split("inputs", spec.head_dim)
        self.output = build.linear(
            [output], quantize=quantize and not spec.keep_outputs_16bit, split=split
        )
        spared = spec.keep_outputs_16bit and index == spec.depth - 1
        self.mlp = Mlp(build, name, spec, quantize=quantize and not spared)

    def __call__(
        self, x: Stream, packing: Packing, rotary: Rotary | None, only: Array | None = None
    ) -> Stream:
        """Updates `x` in place. With `only`, computes just those rows."""
        q, k, v = self.qkv(x)
        if only is not None:
            x, q = self.ops.flush_residual(x)[only], q[only]
        scale = self.head_dim**-0.5
        attended = self.ops.attention(q, k, v, packing, self.head_dim, scale, rotary)
        return self.mlp(self.ops.add_linear(attended, self.output, x))


class Transformer:
    def __init__(self, build: Builder, spec: TransformerSpec, blocks: int) -> None:
        self.ops = build.ops
        self.depth, self.head_dim = spec.depth, spec.head_dim
        self.full_attention = spec.full_attention
        self.blocks = [Block(build, index, spec) for index in range(blocks)]

    def hidden_states(
        self,
        x: Array,
        packing: Packing,
        layers: Sequence[int],
        rotary: Rotary | None = None,
        windows: Packing | None = None,
    ) -> list[Array]:
        """State 0 is the first block's input. Runs no block after the last of `layers`."""
        self.require(last := max(layers))

        def run(x: Array, packing: Packing, rotary: Rotary | None) -> list[Array]:
            kept, usual = {}, windows or packing
            for index, block in enumerate(self.blocks[:last]):
                if index in layers:
                    kept[index] = self.ops.concatenate([self.ops.flush_residual(x)])
                x = block(x, packing if index in self.full_attention else usual, rotary)
            kept[last] = self.ops.flush_residual(x)
            return [kept[layer] for layer in layers]

        if windows is not None:  # a recording has room for one packing
            return run(x, packing, rotary)
        return self.ops.replay((id(self), tuple(layers)), run, x, packing, rotary, self.head_dim)

    def final_rows(
        self, x: Array, packing: Packing, positions: Sequence[int], rotary: Rotary | None = None
    ) -> Array:
        """The last state at one position of each item, for which the last block needs one query."""
        self.require(self.depth)
        rows = self.ops.indices(rows_at(positions, packing))
        if rotary is not None:  # attention rotates queries and keys by the same rows of its tables
            return self.hidden_states(x, packing, [self.depth], rotary)[0][rows]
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
