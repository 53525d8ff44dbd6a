"""On a GPU these tests run as they are. Without one, Triton's interpreter runs the kernels."""

import contextlib
import dataclasses
import itertools

import pytest
import torch

ON_GPU = torch.cuda.is_available()


class StandIns:
    """For DeviceCalls. Like the real graph, a replay sees only what was put in its buffers."""

    def __init__(self, capability):
        self.capability = capability

    def selected(self):
        return contextlib.nullcontext()

    def upload(self, parts):
        return torch.cat(list(parts))

    def download(self, rows):
        return iter(rows.numpy())

    def on_default_stream(self):
        return True

    def capture(self, work):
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


def convert_float(values, source, target, rounding=None):
    """The interpreter's own conversion truncates to bfloat16, and drops the carry in fp8."""
    kinds = {
        "fp8e4nv": torch.float8_e4m3fn,
        "bf16": torch.bfloat16,
        "fp16": torch.float16,
        "fp32": torch.float32,
    }
    raw = torch.from_numpy(values.copy()).view(kinds[source.name])
    return raw.to(kinds[target.name]).view(torch.uint8).numpy()


def int_mm(a, b):
    """With the limits of `torch._int_mm` on CUDA, and the one layout that every card takes."""
    assert len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0
    assert a.dtype == b.dtype == torch.int8 and a.is_contiguous() and b.T.is_contiguous()
    return (a.double() @ b.double()).int()


def mm(a, b, out_dtype):
    """PyTorch has this form only on CUDA."""
    assert a.dtype == b.dtype == torch.float16 and out_dtype == torch.float32
    return a.float() @ b.float()


def mend_the_interpreter(monkeypatch):
    import triton.language as tl
    from triton.runtime import interpreter

    def widened(x):
        if x.dtype.scalar.name not in ("fp8e4nv", "bf16", "fp16", "int8"):
            return x
        if x.dtype.scalar == tl.int8:  # NumPy multiplies only floats fast; these sums are exact
            return interpreter.TensorHandle(x.data.astype("float32"), tl.float32)
        return interpreter.TensorHandle(
            convert_float(x.data, x.dtype.scalar, tl.float32).view("float32"), tl.float32
        )

    def dot(self, a, b, sums, *_):
        product = (widened(a).data @ widened(b).data).astype(sums.data.dtype)
        return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)

    # It patches the language again in every inner call, which takes most of its time.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    look_up, dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    def launch_afresh(self, *arguments, **keywords):
        patched.clear()
        launch(self, *arguments, **keywords)

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # Two more savings: a table that it builds for every value, and a test of overflow whose
    # outcome it ignores outside debugging.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(
        builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
    )


@pytest.fixture
def tuned(monkeypatch):
    """Makes the CUDA back end as it is on a card. A real GPU stands in for older ones too."""
    pytest.importorskip("triton", reason="Triton is not installed")
    from vitpack.backends.cuda.backend import CudaBackend
    from vitpack.backends.cuda.device_calls import DeviceCalls

    if not ON_GPU:
        mend_the_interpreter(monkeypatch)
        monkeypatch.setattr(torch, "_int_mm", int_mm)
        monkeypatch.setattr(torch, "mm", mm)
        monkeypatch.setattr("vitpack.backends.cuda.checked._TRIAL_ROWS", 3)

    def make(card, precision="float16", graphs=False, trials=False):
        """With `trials`, a faulty kernel would be replaced, and a test of it would pass."""
        capability = divmod(card, 10)
        if not ON_GPU:
            return CudaBackend(torch.device("cpu"), precision, StandIns(capability), graphs, trials)
        calls = DeviceCalls(device := torch.device("cuda:0"))
        if calls.capability < capability:
            pytest.skip(f"this GPU is older than sm_{card}")
        calls.capability = capability
        return CudaBackend(device, precision, calls, graphs, trials)

    return make


@pytest.fixture
def load_on(monkeypatch):
    import vitpack

    def load(backend, path):
        with monkeypatch.context() as patch:
            patch.setattr("vitpack.engine.loading.choose_backend", lambda *_: (backend, ""))
            return vitpack.load(path)

    return load
