"""Expands layers that compressed-tensors or bitsandbytes stored in few bits."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from vitpack.arrays.dtypes import HostArray, as_float32
from vitpack.checkpoint.tensors import Tensors
from vitpack.errors import CheckpointError
from vitpack.families.base import Config
from vitpack.nn.builder import RowReader

Parts = dict[str, HostArray]

# What quantizing libraries store under a layer's name, beside or in place of its weight.
_PART = re.compile(
    r"(.+?)\.(weight[._].+|SCB|(?:input|output)_(?:global_scale|scale|zero_point)"
    r"|qweight|qzeros|scales|g_idx|W_q)"
)
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")


class ExpandedTensors:
    """Shows each quantized layer as one plain `weight`. Layers that nobody reads cost nothing."""

    def __init__(self, stored: Tensors, config: Config) -> None:
        if not isinstance(config, Mapping):
            raise CheckpointError(f"quantization_config must be a dictionary, not {config!r}")
        self._stored, self._config = stored, config
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        plain = set()
        for name in stored.names:
            if match := _PART.fullmatch(name):
                self._parts[f"{match[1]}.weight"][match[2]] = name
            else:
                plain.add(name)
        for name in plain & self._parts.keys():
            self._parts[name]["weight"] = name
        self.names = plain | self._parts.keys()

    def read(self, name: str) -> HostArray:
        if name not in self._parts:
            return self._stored.read(name)
        method = self._config.get("quant_method") or self._config.get("quant_algo")
        expand: Callable[[Parts, Config], HostArray]
        if method == "compressed-tensors":
            expand = _expand_compressed
        elif method == "bitsandbytes" or self._config.get("load_in_8bit"):
            expand = _expand_bitsandbytes
        else:
            raise _refusal(str(method))
        parts = {part: self._stored.read(stored) for part, stored in self._parts[name].items()}
        try:
            with np.errstate(all="ignore"):  # a result that is not finite is refused later
                return expand(parts, self._config)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"the {method} layer {name} is incomplete or malformed ({error!r})"
            ) from error

    def row_reader(self, name: str) -> RowReader | None:
        return None if name in self._parts else self._stored.row_reader(name)

    def release(self, names: Iterable[str]) -> None:
        self._stored.release(
            stored for name in names for stored in self._parts.get(name, {"": name}).values()
        )


def _refusal(scheme: str) -> CheckpointError:
    return CheckpointError(
        f"the tower is quantized with {scheme}, which is not implemented; use the unquantized "
        "checkpoint, compressed-tensors (int8, fp8, 4-bit) or bitsandbytes (8-bit, NF4)"
    )


def _expand_compressed(parts: Parts, config: Config) -> HostArray:
    groups = [group for group in config["config_groups"].values() if isinstance(group, dict)]
    formats = {group.get("format") or config.get("format") for group in groups}
    if config.get("transform_config"):
        raise _refusal("compressed-tensors transforms")
    packed = parts.get("weight_packed")
    quantized = parts["weight"] if packed is None else packed
    # Groups may differ in format, so a layer is judged by what it stores.
    if (
        np.dtype(np.uint8) in (quantized.dtype, parts["weight_scale"].dtype)
        or "weight_global_scale" in parts
    ):
        others = sorted(str(name) for name in formats if name not in _COMPRESSED_FORMATS)
        raise _refusal(f"the compressed-tensors format {', '.join(others)}")
    if packed is None and quantized.itemsize > 1:
        return quantized  # calibrated, but stored in full
    zeros = parts.get("weight_zero_point")
    if packed is not None:
        rows, columns = parts["weight_shape"].tolist()
        widths = {group["weights"]["num_bits"] for group in groups if group.get("weights")}
        fitting = [bits for bits in widths if math.ceil(columns * bits / 32) == packed.shape[1]]
        if fitting not in ([4], [8]):
            raise _refusal(f"compressed-tensors in {sorted(widths)} bits")
        quantized = _unpack(packed, fitting[0], columns)
        if zeros is not None and zeros.dtype == np.int32:
            zeros = _unpack(zeros.T, fitting[0], rows).T

    blocks = [group["weights"].get("block_structure") for group in groups if group.get("weights")]
    order = parts.get("weight_g_idx")
    expanded = as_float32(quantized)
    if zeros is not None:
        expanded = expanded - _spread(zeros, quantized.shape, blocks, order)
    return expanded * _spread(parts["weight_scale"], quantized.shape, blocks, order)


def _unpack(words: HostArray, bits: int, count: int) -> HostArray:
    """Each 32-bit word holds offset integers, the first in its lowest bits."""
    fields = words[:, :, None] >> np.arange(0, 32, bits, dtype=np.int32) & (1 << bits) - 1
    return fields.reshape(len(words), -1)[:, :count] - (1 << bits - 1)


def _spread(
    values: HostArray,
    shape: tuple[int, ...],
    blocks: list[list[int] | None],
    order: HostArray | None,
) -> HostArray:
    """One value for each weight, from one for the tensor, or for each row, group or block."""
    values = as_float32(values).reshape(max(1, values.shape[0] if values.ndim else 1), -1)
    even = [math.ceil(size / count) for size, count in zip(shape, values.shape, strict=True)]
    declared = (
        b for b in blocks if b and [*values.shape] == [-(-shape[i] // b[i]) for i in (0, 1)]
    )
    block = next(declared, None)
    if block is None and values.size > 1 and len(values) != shape[0]:
        raise ValueError(f"scales of shape {[*values.shape]} do not fit a weight of {[*shape]}")
    height, width = block or even
    columns = np.arange(shape[1]) // width
    if order is not None and order.min() >= 0:
        columns = order.astype(np.int64)
    return values[np.arange(shape[0]) // height][:, columns]


def _expand_bitsandbytes(parts: Parts, config: Config) -> HostArray:
    if "SCB" in parts:
        if "weight_format" in parts and parts["weight_format"].item() != 0:
            raise _refusal("bitsandbytes in a tiled 8-bit layout")
        if parts["SCB"].shape != parts["weight"].shape[:1]:
            raise ValueError(f"SCB has the shape {[*parts['SCB'].shape]}, not one scale a row")
        return as_float32(parts["weight"]) * (as_float32(parts["SCB"])[:, None] / 127)
    if "weight.quant_state.bitsandbytes__nf4" not in parts:
        raise _refusal(f"bitsandbytes {config.get('bnb_4bit_quant_type')}")
    state = json.loads(parts["weight.quant_state.bitsandbytes__nf4"].tobytes())
    peaks = as_float32(parts["weight.absmax"])
    if "weight.nested_absmax" in parts:  # the blocks' scales are themselves quantized
        scales = as_float32(parts["weight.nested_absmax"]).repeat(state["nested_blocksize"])
        peaks = (
            as_float32(parts["weight.nested_quant_map"])[peaks.astype(np.int64)]
            * scales[: len(peaks)]
        )
        peaks = peaks + state["nested_offset"]
    pairs = parts["weight"].reshape(-1).view(np.uint8)
    count = math.prod(state["shape"])
    codes = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)[:count]
    values = as_float32(parts["weight.quant_map"])[codes.astype(np.int64)]
    return (values * peaks.repeat(state["blocksize"])[:count]).reshape(state["shape"])
