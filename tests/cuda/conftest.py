"""On a GPU these tests run as they are. Without one, Triton's interpreter runs the kernels."""

import contextlib
import itertools

import pytest
import torch

ON_GPU = torch.cuda.is_available()


class StandIns:
    """For DeviceCalls. Like the real graph, a replay sees only what was put in its buffers."""

    captures = 0

    def selected(self):
        return contextlib.nullcontext()

    def upload(self, parts):
        return torch.cat(list(parts))

    def download(self, rows):
        return iter(rows.numpy())

    def on_default_stream(self):
        return True

    def capture(self, work):
        StandIns.captures += 1
        return work

    def packed_attention(self, operands, bounds, longest, causal, scale):
        result = torch.full_like(operands[0], torch.nan)
        for asking, seen in zip(*(itertools.pairwise(b.tolist()) for b in bounds), strict=True):
            assert asking[1] - asking[0] <= longest[0] and seen[1] - seen[0] <= longest[1]
            q, k, v = (
                x[slice(*span)].float().transpose(0, 1)
                for x, span in zip(operands, (asking, seen, seen), strict=True)
            )
            attended = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale
            )
            result[slice(*asking)] = attended.transpose(0, 1)
        return result


def convert_fp8(values, source, target, rounding):
    """The interpreter's own conversion drops the carry when it rounds, which halves some values."""
    kinds = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
    raw = torch.from_numpy(values.copy()).view(kinds[source.name])
    return raw.to(kinds[target.name]).view(torch.uint8).numpy()


@pytest.fixture
def tuned(monkeypatch):
    """Makes the CUDA back end. The interpreter has no bfloat16, so it gets float16 throughout."""
    pytest.importorskip("triton", reason="Triton is not installed")
    from vitpack.backends.cuda.backend import CudaBackend
    from vitpack.backends.cuda.device_calls import DeviceCalls

    def make(precision="float16", graphs=False):
        if ON_GPU:
            if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
                pytest.skip("this GPU has no fp8")
            device = torch.device("cuda:0")
            return CudaBackend(device, precision, DeviceCalls(device), graphs)
        if precision == "bfloat16":
            pytest.skip("Triton's interpreter has no bfloat16")
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_fp8)
        backend = CudaBackend(torch.device("cpu"), precision, StandIns(), graphs)
        backend.dtype = torch.float16
        return backend

    return make


@pytest.fixture
def load_on(monkeypatch):
    import vitpack

    def load(backend, path):
        with monkeypatch.context() as patch:
            patch.setattr("vitpack.engine.loading.choose_backend", lambda *_: (backend, ""))
            return vitpack.load(path)

    return load
