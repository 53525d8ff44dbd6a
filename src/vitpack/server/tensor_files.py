"""A matrix as the bytes of `torch.save`, which vLLM takes, written without PyTorch."""

import io
import pickle
import zipfile

from vitpack.interop import HostArray

_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}


def torch_saved(rows: HostArray) -> bytes:
    storage = _tuple(
        _plain("storage"),
        _global("torch", _STORAGES[rows.dtype.name]),
        *map(_plain, ("0", "cpu", rows.size)),
    )
    offset, strides, requires_grad = 0, (rows.shape[1], 1), False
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
