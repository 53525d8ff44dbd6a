"""SigLIP's pooling head."""

import torch
from torch import Tensor

from vitpack.backends.base import Dense
from vitpack.nn.builder import Builder
from vitpack.nn.transformer import Mlp
from vitpack.spec import Packing, TransformerSpec


class AttentionPool:
    """One learned query attends over an image's tokens.

    The query is constant, so the key layer folds into it; the key's bias shifts every score alike,
    and drops out. The value layer is linear, so it can follow the weighted mean instead of
    preceding it. No product then runs over all tokens.
    """

    def __init__(self, build: Builder, spec: TransformerSpec) -> None:
        self.ops = build.ops
        self.spec = spec
        q, k, v, output = (
            build.dense(f"head.{part}", spec.width, spec.width) for part in (*"qkv", "output")
        )
        probe = build.parameters.take("head.probe", spec.width)
        self.queries = _fold(probe, q, k, spec.heads).to(self.ops.device, torch.float32)
        self.values = build.linear([v])
        self.output = build.linear([output])
        self.mlp = Mlp(build, "head", spec, quantize=False)

    def __call__(self, tokens: Tensor, packing: Packing) -> Tensor:
        count, heads, width = len(packing.lengths), self.spec.heads, self.spec.width
        one_query_a_head = Packing(packing.lengths, packing.visible, (heads,) * count)
        queries, scale = self.queries.repeat(count, 1), self.spec.head_width**-0.5
        means = self.ops.attention(queries, tokens, tokens, one_query_a_head, width, scale)
        # Each head keeps its own slice of the values of its own mean.
        values = self.ops.project(means, self.values).view(count, heads, heads, -1)
        attended = values.diagonal(dim1=1, dim2=2).mT.reshape(count, width)
        return self.mlp(self.ops.project(attended, self.output))


def _fold(probe: Tensor, q: Dense, k: Dense, heads: int) -> Tensor:
    assert q.bias is not None
    query = (q.weight.double() @ probe.double() + q.bias).view(heads, -1)
    return torch.einsum("hd,hdw->hw", query, k.weight.double().unflatten(0, (heads, -1)))
