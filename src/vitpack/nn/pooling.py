"""The parts that turn an image's tokens into one vector. Each runs the blocks as it needs."""

import numpy as np

from vitpack.backends.base import Dense, Norm, Rotary
from vitpack.dtypes import HostArray, as_float32
from vitpack.interop import Array
from vitpack.nn.builder import Builder
from vitpack.nn.transformer import Mlp, Transformer
from vitpack.spec import AttentionPooling, ClassTokenPooling, Packing, TransformerSpec


class ClassTokenPool:
    def __init__(self, build: Builder, spec: ClassTokenPooling, final_norm: Norm) -> None:
        self.ops = build.ops
        self.norms = [final_norm] * spec.norms

    def __call__(
        self, transformer: Transformer, x: Array, packing: Packing, rotary: Rotary | None
    ) -> Array:
        x = transformer.final_rows(x, packing, [0] * len(packing.lengths), rotary)
        for norm in self.norms:
            x = self.ops.norm(x, norm)
        return x


class AttentionPool:
    """One learned query attends over an image's tokens.

    The query is constant, so the key layer folds into it; the key's bias shifts every score alike,
    and drops out. The value layer is linear, so it can follow the weighted mean instead of
    preceding it. No product then runs over all tokens.
    """

    def __init__(self, build: Builder, spec: TransformerSpec, final_norm: Norm) -> None:
        self.ops = build.ops
        self.spec, self.final_norm = spec, final_norm
        q, k, v, output = (
            build.dense(f"head.{part}", spec.width, spec.width) for part in (*"qkv", "output")
        )
        probe = build.floats("head.probe", spec.width)
        self.queries = self.ops.upload([_fold(probe, q, k, spec.heads)])
        self.values = build.linear([v])
        self.output = build.linear([output])
        self.mlp = Mlp(build, "head", spec, quantize=False)

    def __call__(
        self, transformer: Transformer, x: Array, packing: Packing, rotary: Rotary | None
    ) -> Array:
        (x,) = transformer.hidden_states(x, packing, [transformer.depth], rotary)
        tokens, heads = self.ops.norm(x, self.final_norm), self.spec.heads
        means = self.ops.pool(self.queries, tokens, packing, self.spec.head_width**-0.5)
        values = self.ops.output_linear(means, self.values)
        # Each head keeps its own slice of the values of its own mean.
        own = values.reshape(len(packing.lengths), heads * heads, -1)[:, :: heads + 1]
        return self.mlp(self.ops.output_linear(own.reshape(-1, self.spec.width), self.output))


def _fold(probe: HostArray, q: Dense, k: Dense, heads: int) -> HostArray:
    assert q.bias is not None
    query = np.einsum("ow,w->o", as_float32(q.weight), probe.astype(np.float64)) + q.bias
    keys = as_float32(k.weight).reshape(heads, -1, len(probe))
    return np.einsum("hd,hdw->hw", query.reshape(heads, -1), keys).astype(np.float32)


def build_pool(
    build: Builder,
    pooling: ClassTokenPooling | AttentionPooling,
    shape: TransformerSpec,
    final_norm: Norm,
) -> ClassTokenPool | AttentionPool:
    match pooling:
        case ClassTokenPooling():
            return ClassTokenPool(build, pooling, final_norm)
        case AttentionPooling():
            return AttentionPool(build, shape, final_norm)
