"""The portable back end with its matmuls prepacked for oneDNN, which also drives AMX."""

from dataclasses import replace

import torch
from torch import Tensor

from vitpack.backends.base import Dense, Norm
from vitpack.backends.pytorch.portable import PortableBackend, PortableLayer
from vitpack.spec import Activation, Precision

_FUSED: dict[Activation | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}


def onednn_runs(precision: Precision) -> bool:
    """These operations are private to PyTorch, so they are tried before they are relied on."""
    if precision not in ("float32", "bfloat16"):
        return False
    backend = OneDnnBackend(torch.device("cpu"), precision)
    ones = torch.ones(2, 4, dtype=torch.float32, device="cpu")
    try:
        return bool((backend.output_linear(ones, backend.pack(Dense(ones.numpy()))) == 4).all())
    except (AttributeError, RuntimeError):
        return False


class OneDnnBackend(PortableBackend):
    name = "torch with oneDNN"

    def pack(self, dense: Dense) -> PortableLayer:
        layer = super().pack(dense)
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, self.token_budget)
        return replace(layer, weight=weight)

    def linear(
        self, x: Tensor, layer: PortableLayer, norm: Norm | None = None, times: Tensor | None = None
    ) -> Tensor:
        if layer.gated or layer.clipping or layer.activation not in _FUSED or times is not None:
            return super().linear(x, layer, norm, times)
        return self._multiply(x if norm is None else self.norm(x, norm), layer, layer.activation)

    def _multiply(
        self, x: Tensor, layer: PortableLayer, activation: Activation | None = None
    ) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.dtype), layer.weight, layer.bias, *_FUSED[activation]
        )
