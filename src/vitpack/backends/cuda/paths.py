"""The operations that launch Triton kernels, in the two ways that the CUDA back end has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from vitpack.backends.base import Norm, Rotary
from vitpack.backends.cuda import launches
from vitpack.backends.cuda.launches import Epilogue, Tile
from vitpack.backends.cuda.layers import CudaLayer
from vitpack.spec import Precision


class Operations(Protocol):
    """As a back end's, on rows whose values lie side by side."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self, x: Tensor, layer: CudaLayer, norm: Norm | None = None, branch: Tensor | None = None
    ) -> Tensor:
        """A `branch` is first added to `x`, in place."""

    def output_linear(
        self, x: Tensor, layer: CudaLayer, residual: Tensor | None = None
    ) -> Tensor: ...

    def rope(self, queries: Tensor, keys: Tensor, rotary: Rotary) -> None: ...


@dataclass(frozen=True)
class Path(ABC):
    name: ClassVar[str]
    capability: tuple[int, int]
    dtype: torch.dtype  # of whatever passes between operations
    large_from: float = launches.LARGE_FROM

    @abstractmethod
    def has_tiles(self, layer: CudaLayer) -> bool:
        """Whether the number of rows chooses between two builds of a kernel."""

    @abstractmethod
    def adds_in_norm(self, layer: CudaLayer) -> bool:
        """Whether the next norm's kernel should add the layer's result to the residual stream."""

    @abstractmethod
    def _multiply(self, x: Tensor, weight: Tensor, then: Epilogue) -> None: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return launches.prepare_rows(x, norm, torch.float32)[0]

    def rope(self, queries: Tensor, keys: Tensor, rotary: Rotary) -> None:
        launches.rope(queries, keys, rotary)

    def linear(
        self, x: Tensor, layer: CudaLayer, norm: Norm | None = None, branch: Tensor | None = None
    ) -> Tensor:
        operand, scales = launches.prepare_rows(x, norm, layer.weight.dtype, branch)
        if scales is None and not layer.gated:
            if layer.activation is None:
                return functional.linear(operand, layer.weight, layer.bias)
            if layer.activation == "gelu_tanh" and layer.bias is not None and x.is_cuda:
                # cuBLAS fuses this one activation, and is then a tenth faster than our kernel.
                return torch._addmm_activation(layer.bias, operand, layer.weight.T, use_gelu=True)
        result = launches.aligned_empty(len(x), layer.outputs, self.dtype, x.device)
        then = Epilogue(result, layer.bias, (scales, layer.scales), layer.activation, layer.gated)
        self._multiply(operand, layer.weight, then)
        return result

    def output_linear(self, x: Tensor, layer: CudaLayer, residual: Tensor | None = None) -> Tensor:
        if residual is not None and not launches.is_aligned(residual):
            return residual.add_(self.output_linear(x, layer))
        operand, scales = launches.prepare_rows(x, None, layer.weight.dtype)
        result = residual
        if result is None:
            result = launches.aligned_empty(len(x), layer.columns, torch.float32, x.device)
        then = Epilogue(result, layer.bias, (scales, layer.scales), accumulate=residual is not None)
        self._multiply(operand, layer.weight, then)
        return result.contiguous()

    def _tile(self, tiles: tuple[Tile, Tile], then: Epilogue) -> Tile:
        return tiles[then.result.numel() * (1 + then.gated) >= self.large_from]


class HopperPath(Path):
    """Triton matmuls with everything fused, whose loads need Hopper's tensor descriptors."""

    name = "CUDA with Triton"

    def has_tiles(self, layer: CudaLayer) -> bool:
        return True

    def adds_in_norm(self, layer: CudaLayer) -> bool:
        return False

    def _multiply(self, x: Tensor, weight: Tensor, then: Epilogue) -> None:
        is_roomy = then.activation == "gelu" or self.capability >= (10, 0)
        tiles = launches.ROOMY_TILES if is_roomy else launches.FLOAT_TILES
        launches.matmul(x, weight, then, self._tile(tiles, then))


class CublasPath(Path):
    """cuBLAS matmuls between small kernels, from Turing on.

    In int8, cuBLAS writes 32-bit sums that are then read again, which can take as long as the
    product. So a Triton kernel multiplies where Triton drives the tensor cores: from Ampere on.
    """

    name = "CUDA with cuBLAS and Triton"

    def has_tiles(self, layer: CudaLayer) -> bool:
        return layer.scales is not None and self.capability >= (8, 0)

    def adds_in_norm(self, layer: CudaLayer) -> bool:
        # Otherwise the epilogue adds, with no rounding to 16 bits. A branch can overflow float16.
        return layer.weight.dtype == torch.bfloat16

    def _multiply(self, x: Tensor, weight: Tensor, then: Epilogue) -> None:
        if weight.dtype == torch.float16 and then.result.dtype == torch.float32:
            launches.epilogue(torch.mm(x, weight.T, out_dtype=torch.float32), then)
        elif weight.dtype != torch.int8:
            launches.epilogue(functional.linear(x, weight, then.bias), then._replace(bias=None))
        elif self.capability < (8, 0):
            launches.epilogue(torch._int_mm(x, weight.T), then)
        else:
            tiles = launches.SM100_INT8_TILES if self.capability[0] == 10 else launches.INT8_TILES
            launches.int8_matmul(x, weight, then, self._tile(tiles, then))


def choose_path(capability: tuple[int, int], precision: Precision) -> Path:
    in_float16 = precision == "float16" or capability < (8, 0)
    # On 12.x, Triton 3.6 makes each load through a descriptor a call into the driver.
    suits_hopper = (9, 0) <= capability < (12, 0) and precision != "int8"
    kind = HopperPath if suits_hopper or precision == "fp8" else CublasPath
    return kind(capability, torch.float16 if in_float16 else torch.bfloat16)
