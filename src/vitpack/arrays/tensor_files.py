"""Features as files. The libraries that write these formats need PyTorch for bfloat16."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping

from vitpack.arrays.dtypes import HostArray, name_of

SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in SAFETENSORS_DTYPES.items()}
_STORAGES = {
    "int64": "LongStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
}


def safetensors_saved(arrays: Mapping[str, HostArray], metadata: Mapping[str, str]) -> bytes:
    contents = (array.tobytes() for array in arrays.values())
    return b"".join([safetensors_header(arrays, metadata), *contents])


def safetensors_header(arrays: Mapping[str, HostArray], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays.items():
        offsets = [end, end := end + array.nbytes]
        code = _CODES[name_of(array.dtype)]
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
    header = json.dumps(entries, ensure_ascii=False).encode(errors="replace")
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def torch_saved(rows: HostArray) -> bytes:
    """What `torch.save` writes for a matrix or a row, which vLLM takes."""
    storage = _tuple(
        _plain("storage"),
        _global("torch", _STORAGES[name_of(rows.dtype)]),
        *map(_plain, ("0", "cpu", rows.size)),
    )
    offset, strides, requires_grad = 0, (*rows.shape[1:], 1), False
    arguments = _tuple(
        storage + pickle.BINPERSID,
        *map(_plain, (offset, rows.shape, strides, requires_grad)),
        _global("collections", "OrderedDict") + _tuple() + pickle.REDUCE,
    )
    tensor = _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    records = {
        "data.pkl": pickle.PROTO + b"\2" + tensor + pickle.STOP,
        "byteorder": b"little",
        "data/0": rows.tobytes(),
        "version": b"3\n",
    }
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name, content in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return saved.getvalue()


def _plain(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE
