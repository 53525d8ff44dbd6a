"""The forward pass of every tower, on a packed `[total_tokens, width]` batch."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial

from torch import Tensor

from vitpack.arguments import as_list, is_integer
from vitpack.backends.base import Rotary, Split
from vitpack.errors import InputError, VitpackError
from vitpack.nn.builder import Builder
from vitpack.spec import Packing, TransformerSpec


class Mlp:
    def __init__(self, build: Builder, name: str, spec: TransformerSpec, quantize: bool) -> None:
        self.ops = build.ops
        self.norm = build.norm(f"{name}.mlp_norm", spec.width, spec.epsilon, spec.rms_norm)
        parts = ["gate", "up"] if spec.gated else ["up"]
        ups = [build.dense(f"{name}.{p}", spec.mlp_width, spec.width, spec.bias) for p in parts]
        self.up = build.linear(ups, spec.activation, spec.gated, quantize, Split("outputs"))
        down = build.dense(f"{name}.down", spec.width, spec.mlp_width, spec.bias)
        self.down = build.linear([down], quantize=quantize, split=Split("inputs"))

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.project(self.ops.linear(x, self.up, self.norm), self.down, onto=x)


class Block:
    def __init__(self, build: Builder, index: int, spec: TransformerSpec) -> None:
        name, quantize = f"blocks.{index}", build.ops.quantizes(index, spec.depth)
        self.ops = build.ops
        self.head_width = spec.head_width
        self.norm = build.norm(f"{name}.attention_norm", spec.width, spec.epsilon, spec.rms_norm)
        qkv = [build.dense(f"{name}.{p}", spec.width, spec.width, spec.qkv_bias) for p in "qkv"]
        self.qkv = build.linear(qkv, quantize=quantize, split=Split("outputs", spec.head_width))
        output = build.dense(f"{name}.output", spec.width, spec.width, spec.bias)
        self.output = build.linear(
            [output], quantize=quantize, split=Split("inputs", spec.head_width)
        )
        self.mlp = Mlp(build, name, spec, quantize=quantize)

    def __call__(
        self, x: Tensor, packing: Packing, rotary: Rotary | None, only: Tensor | None = None
    ) -> Tensor:
        """Updates `x` in place. With `only`, computes just those rows."""
        q, k, v = self.ops.linear(x, self.qkv, self.norm).chunk(3, dim=1)
        if only is not None:
            x, q = x[only], q[only]
        scale = self.head_width**-0.5
        attended = self.ops.attention(q, k, v, packing, self.head_width, scale, rotary)
        return self.mlp(self.ops.project(attended, self.output, onto=x))


class Transformer:
    def __init__(self, build: Builder, spec: TransformerSpec, blocks: int) -> None:
        self.ops = build.ops
        self.depth, self.head_width = spec.depth, spec.head_width
        self.blocks = [Block(build, index, spec) for index in range(blocks)]

    def hidden_states(
        self, x: Tensor, packing: Packing, layers: Sequence[int], rotary: Rotary | None = None
    ) -> list[Tensor]:
        """State 0 is the first block's input. Runs no block after the last of `layers`."""
        self._require(max(layers))
        key, blocks = (id(self), tuple(layers)), partial(self._run, layers)
        return self.ops.run_blocks(key, blocks, x, packing, rotary, self.head_width)

    def _run(
        self, layers: Sequence[int], x: Tensor, packing: Packing, rotary: Rotary | None
    ) -> list[Tensor]:
        last, kept = max(layers), {}
        for index, block in enumerate(self.blocks[:last]):
            if index in layers:
                kept[index] = x.clone()
            x = block(x, packing, rotary)
        kept[last] = x
        return [kept[layer] for layer in layers]

    def final_rows(self, x: Tensor, packing: Packing, positions: Sequence[int]) -> Tensor:
        """The last state at one position of each item, for which the last block needs one query."""
        self._require(self.depth)
        (x,) = self.hidden_states(x, packing, [self.depth - 1])
        visible = packing.visible
        if packing.causal:
            visible = tuple(min(v, at + 1) for v, at in zip(visible, positions, strict=True))
        single = replace(packing, visible=visible, queries=(1,) * len(visible), causal=False)
        return self.blocks[-1](x, single, None, only=self.ops.indices(rows_at(positions, packing)))

    def _require(self, blocks: int) -> None:
        if blocks > len(self.blocks):
            raise VitpackError(
                f"this call needs {blocks} blocks, but the model was loaded with "
                f"num_layers={len(self.blocks)}; load more, or ask for an earlier layer"
            )


def rows_at(positions: Sequence[int], packing: Packing) -> list[int]:
    return [start + at for start, at in zip(packing.starts, positions, strict=True)]


def resolve_layers(layers: object, depth: int) -> tuple[int, ...]:
    """Turns a user's `layers` into indices of hidden states, of which there are depth + 1."""
    if isinstance(layers, str) and layers == "all":
        return tuple(range(depth + 1))
    listed = as_list(layers)
    if isinstance(layers, Set) or not listed or not all(map(is_integer, listed)):
        raise InputError(f"layers must be 'all' or a list of whole numbers, not {layers!r}")
    for layer in listed:
        if not -depth - 1 <= layer <= depth:
            raise InputError(
                f"layer {layer} is out of range: this tower's layers are {-depth - 1} to {depth}"
            )
    return tuple(int(layer) % (depth + 1) for layer in listed)
