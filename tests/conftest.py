import os

# Tests run side by side, and threads that spin would take the others' cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

if not torch.cuda.is_available():  # before transformers imports Triton, which reads it once
    os.environ["TRITON_INTERPRET"] = "1"

import transformers
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from pyarrow import fs
from support import zoo as zoo_module
from support.buckets import options_for
from support.pictures import picture

from vitpack.backends.cpu.library import usable_builds

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It also draws constants from the modules that are loaded, which vary with the order of tests.
providers._get_local_constants = lambda: providers._local_constants
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for _name in [name for name in os.environ if name.startswith("VITPACK_")]:
    del os.environ[_name]

# Make targets of their own run these: they need gigabytes of packages, or an emulator.
collect_ignore = ["install", "emulator", "arm", "against_open_clip", "against_vllm", "windows"]

pytest_plugins = ["support.stores"]

CORES = list(usable_builds()[0])
DEVICES = ["cuda"] if torch.cuda.is_available() else []


def pytest_collection_modifyitems(items):
    """The longest files first, so that no worker is left with one at the end."""
    longest = "test_real_weights.py", "test_operations.py", "test_parallel.py", "test_manual.py"
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session")
def image_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for seed, name in enumerate(["a.png", "b.jpg", "c.png"]):
        picture(90 + 17 * seed, 120 - 25 * seed, seed).save(folder / name)
    return sorted(folder.iterdir())


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """`zoo(name)` is a small checkpoint with random weights, saved by transformers."""
    return zoo_module.Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def s3(monkeypatch):
    """A file system with the bucket `bucket` on moto, and the options that reach it.

    It is also the default endpoint, so that no request can leave the machine.
    """
    moto = pytest.importorskip("moto.server", reason="moto is not installed")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host = f"127.0.0.1:{server.get_host_and_port()[1]}"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    query = options_for(host)
    system, _ = fs.FileSystem.from_uri(f"s3://bucket{query}&allow_bucket_creation=true")
    system.create_dir("bucket")
    system.delete_dir_contents("bucket")  # moto's servers share one state
    yield system, query
    server.stop()


@pytest.fixture
def on_start(tmp_path, monkeypatch):
    """Sets the code that every new Python process runs first. This process is not touched."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return (site / "sitecustomize.py").write_text


def _select(name, monkeypatch):
    if name == "torch":
        monkeypatch.setenv("VITPACK_BACKEND", "torch")
    elif name in CORES:
        monkeypatch.setenv("VITPACK_ISA", name)
    return "cuda" if name == "cuda" else "cpu"


@pytest.fixture(
    params=["torch", *(CORES if os.environ.get("ALL_BUILDS") else CORES[-1:]), *DEVICES]
)
def device(request, monkeypatch):
    """Runs a test on every back end that this machine has, with the core's best build."""
    return _select(request.param, monkeypatch)


@pytest.fixture(params=CORES or [pytest.param("", marks=pytest.mark.skip(reason="no C++ core"))])
def core_device(request, monkeypatch):
    """Runs a test on every build of the core that this processor runs."""
    return _select(request.param, monkeypatch)


@pytest.fixture
def threads():
    """Sets the number of compute threads, even beyond this machine's cores."""
    from vitpack.system import hardware

    before, cores = torch.get_num_threads(), hardware.usable_cores
    hardware.usable_cores = lambda: 512
    yield torch.set_num_threads
    hardware.usable_cores = cores
    torch.set_num_threads(before)
