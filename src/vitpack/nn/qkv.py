"""The parts that take a block's input to its queries, keys and values."""

from collections.abc import Sequence

from vitpack.arrays.interop import Array
from vitpack.backends.base import FEATURE_DTYPES, Dense, Stream
from vitpack.nn.builder import Builder, Split
from vitpack.spec import TransformerSpec

_QK_EPSILON = 1e-6


def _layers(build: Builder, name: str, spec: TransformerSpec) -> list[Dense]:
    width = spec.width
    return [build.dense(f"{name}.{p}", width, width, p not in spec.without_bias) for p in "qkv"]


class FusedQkv:
    def __init__(self, build: Builder, name: str, spec: TransformerSpec, quantize: bool) -> None:
        self.ops = build.ops
        self.norm = build.norm(f"{name}.attention_norm", spec.width, spec.epsilon, spec.rms_norm)
        split = Split("outputs", spec.head_dim)
        self.layer = build.linear(_layers(build, name, spec), quantize=quantize, split=split)

    def __call__(self, x: Stream) -> Sequence[Array]:
        qkv = self.ops.linear(x, self.layer, self.norm)
        return qkv.reshape(len(qkv), 3, -1).swapaxes(0, 1)


class NormedQkv:
    """The norms span all heads, so every rank computes all queries and keys, and keeps its own."""

    def __init__(self, build: Builder, name: str, spec: TransformerSpec, quantize: bool) -> None:
        self.ops = build.ops
        self.norm = build.norm(f"{name}.attention_norm", spec.width, spec.epsilon, spec.rms_norm)
        *normed, values = _layers(build, name, spec)
        self.normed = [
            (
                build.linear([dense], quantize=quantize),
                build.norm(f"{name}.{part}_norm", spec.width, _QK_EPSILON, rms=True),
            )
            for part, dense in zip("qk", normed, strict=True)
        ]
        split = Split("outputs", spec.head_dim)
        self.values = build.linear([values], quantize=quantize, split=split)
        self.own = build.own_outputs(spec.width, spec.head_dim)

    def __call__(self, x: Stream) -> Sequence[Array]:
        ops, dtype = self.ops, FEATURE_DTYPES[self.ops.precision]
        x = ops.norm(ops.flush_residual(x), self.norm)
        whole = [ops.norm(ops.output_linear(x, layer), norm) for layer, norm in self.normed]
        return *(ops.cast(rows[:, self.own], dtype) for rows in whole), ops.linear(x, self.values)
