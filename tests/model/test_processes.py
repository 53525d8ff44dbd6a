"""A model in real processes: without PyTorch, across a fork, in a pickle, and its threads."""

import copy
import io
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file
from support import cores
from support.pictures import AWKWARD, fill_folder

import vitpack
from vitpack.arrays.interop import to_numpy
from vitpack.arrays.tensor_files import safetensors_saved, torch_saved
from vitpack.system.hardware import usable_cores

needs_core = pytest.mark.skipif(not cores.REAL, reason="no C++ core")
needs_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="one core starts no threads")
_PRELUDE = """
import os, sys, threading, time, numpy as np, vitpack
path, *arguments = sys.argv[1:]
images = [np.full((50, 60, 3), 9 * n, np.uint8) for n in range(20)]
"""


def run(script, *arguments, **environment):
    """On the C++ core, whatever GPU or AMX the machine has."""
    settings = {"VITPACK_ISA": cores.REAL[-1], "CUDA_VISIBLE_DEVICES": "", **environment}
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


@needs_core
@pytest.mark.parametrize("name", ["clip", "naflex"])
def test_calls_that_return_numpy_never_import_torch(zoo, tmp_path, name):
    fill_folder(tmp_path / "photos", 3)
    script = """
        import pickle
        from vitpack.cli import run
        os.chdir(arguments[0])
        model = pickle.loads(pickle.dumps(vitpack.load(path, precision="int8")))
        model.classify(images, ["cat", "dog"]), model.embed_texts(input_ids=[[1, 575 if "clip" in path else 399]])
        model.embed_images(pixel_values=np.zeros((1, 3, 28, 42), np.float32), interpolate=True)
        repr(model), model.dim, model.feature_width, model.count_image_tokens(images[0])
        for words in [
            "embed photos -o store -m", "search store cat --html page.html -m", "info",
            "classify photos -l cat -m", "check photos -m", "features photos -o features -m",
        ]:
            sys.argv = ["vitpack", *words.split(), path]
            assert run() == 0
        print("torch" in sys.modules)
    """
    assert run(script, zoo(name).path, tmp_path)[-1] == "False"


@needs_core
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_the_server_never_imports_torch(zoo, precision):
    script = """
        import base64, io
        from fastapi.testclient import TestClient
        from PIL import Image
        from vitpack.engine import open_engine
        from vitpack.parallel.pool import ThisProcess
        from vitpack.server import app, running, service, settings
        engine, png = open_engine(path, precision=arguments[0]), io.BytesIO()
        Image.fromarray(images[3]).save(png, "PNG")
        sent = {"images": ["data:image/png;base64," + base64.b64encode(png.getvalue()).decode()]}
        served = service.Service({"m": engine}, [ThisProcess([engine])], settings.Settings())
        client = TestClient(app.make_app(served))
        for route, body in [
            ("embeddings", {"input": "a cat"}), ("classify", sent | {"labels": ["cat"]}),
            ("features", sent), ("features", sent | {"encoding_format": "safetensors"}),
        ]:
            print(client.post(f"/v1/{route}", json=body).status_code)
        print("torch" in sys.modules)
    """
    assert run(script, zoo("clip").path, precision) == ["200"] * 4 + ["False"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (300, 700)])
def test_torch_reads_what_is_saved_without_it(dtype, shape):
    rows = torch.randn(shape).to(dtype)
    loaded = torch.load(io.BytesIO(torch_saved(to_numpy(rows))), weights_only=True)
    assert loaded.dtype == dtype and torch.equal(loaded, rows)
    both = load(safetensors_saved({"é": to_numpy(rows), "b": to_numpy(rows.T)}, {"a": '"é"'}))
    assert (
        both["é"].dtype == dtype and torch.equal(both["é"], rows) and torch.equal(both["b"], rows.T)
    )


@needs_core
def test_what_needs_torch_says_so(zoo, tmp_path):
    for name in ("config.json", "preprocessor_config.json"):
        (tmp_path / name).write_bytes((zoo("clip").path / name).read_bytes())
    torch.save(load_file(zoo("clip").path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    script = """
        sys.modules["torch"] = None
        model = vitpack.load(path)
        assert (vitpack.load(arguments[0]).embed_images(images) == model.embed_images(images)).all()
        def without_a_build():
            del os.environ["VITPACK_ISA"]
            vitpack.backends.usable_builds = lambda: ((), "this processor has no build")
            vitpack.load(path)
        for call in [
            lambda: vitpack.load(path, device="cuda"), lambda: vitpack.load(path, parallel="data"),
            lambda: model.dtype,
            lambda: model.image_features(images), lambda: model.text_features("a"),
            lambda: model.token_embeddings([1]), lambda: model.device, without_a_build,
        ]:
            try:
                call()
            except vitpack.VitpackError as error:
                print(error)
    """
    messages = run(script, zoo("clip").path, tmp_path)
    assert len(messages) == 8 and all(line.endswith("`pip install torch`") for line in messages)


@needs_core
@pytest.mark.parametrize("before", ["pass", "import torch; torch.randn(999, 999).exp().sum()"])
def test_a_used_model_works_after_fork(zoo, before):
    script = f"""
        import multiprocessing
        {before}
        model = vitpack.load(path)
        def work(_):
            features = model.image_features(images)[3].float().numpy() if "torch" in sys.modules else 0
            return model.embed_images(images), model.embed_texts(["a cat"] * 9), features
        expected = work(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            found = [*pool.map(work, range(4)), work(0)]
        print(all(np.array_equal(*pair) for each in found for pair in zip(each, expected)))
    """
    assert run(script, zoo("siglip").path) == ["True"]


@needs_core
def test_a_fork_while_another_thread_is_computing(zoo):
    script = """
        model = vitpack.load(path)
        expected = model.embed_images(images)
        def keep_busy():
            while True:
                model.embed_images(images)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(30):
            if not os.fork():
                os._exit(int(not np.array_equal(model.embed_images(images), expected)))
            print(os.wait()[1], flush=True)
        os._exit(0)
    """
    assert run(script, zoo("siglip").path) == ["0"] * 30


_COUNT_THREADS = """
        model, ids = vitpack.load(path), [[1] * 9 + [575]] * 20
        before = set(os.listdir("/proc/self/task"))
        model.embed_texts(input_ids=ids)
        started = set(os.listdir("/proc/self/task")) - before
"""


@needs_core
@needs_two_cores
@pytest.mark.parametrize(
    ("setting", "started"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '2'", 1),
        ("os.environ['OMP_NUM_THREADS'] = '1'", 0),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 0),
        ("import torch; torch.set_num_threads(1)", 0),
        ("from vitpack.system import hardware as h; h._CGROUPS = h.Path(arguments[0])", 0),
    ],
)
def test_limits_on_threads(zoo, tmp_path, setting, started):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    script = f"        {setting}{_COUNT_THREADS}        print(len(started))"
    assert run(script, zoo("clip").path, tmp_path) == [str(started)]


@needs_core
@needs_two_cores
def test_the_threads_go_to_sleep(zoo):
    script = f"""{_COUNT_THREADS}
        (thread,) = started
        while open(f"/proc/self/task/{{thread}}/stat").read().split()[2] != "S":
            time.sleep(0.01)  # one that spins for ever runs into the time limit
        print("asleep")
    """
    assert run(script, zoo("clip").path, OMP_NUM_THREADS="2") == ["asleep"]


def test_a_pickle_keeps_the_options(zoo, device):
    options = {"precision": "int8", "image_size": vitpack.Size(width=42, height=28)}
    model = vitpack.load(zoo("siglip").path, device=torch.device(device), **options)
    expected = model.embed_images(AWKWARD)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (other.precision, other.image_size) == tuple(options.values())
        assert np.array_equal(other.embed_images(AWKWARD), expected)


def test_a_model_from_weights_makes_a_store_but_no_pickle(zoo, tmp_path):
    saved = zoo("clip")
    weights = {name: tensor.numpy() for name, tensor in saved.model.state_dict().items()}
    model = vitpack.from_weights(saved.model.config.to_dict(), weights)
    photos = fill_folder(tmp_path / "photos", 2)
    assert vitpack.embed_to_store(model, photos, tmp_path / "store").embedded == 2
    found = vitpack.open_store(tmp_path / "store", model=model).search(image=photos[1])
    assert found[0].id == str(photos[1])
    assert copy.copy(model).dim == model.dim
    with pytest.raises(vitpack.VitpackError, match="came from from_weights"):
        pickle.dumps(model)
