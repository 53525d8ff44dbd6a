"""Apple silicon and MPS, through stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.pictures import picture

import vitpack
from vitpack.backends.pytorch import base
from vitpack.backends.pytorch.choosing import resolve_device, resolve_precision
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.engine import features
from vitpack.system import hardware

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("feature", "has_onednn", "onednn_takes_it", "expected"),
    [
        ("bf16", False, False, "float32"),  # an M2 or later
        ("bf16", True, False, "float32"),
        ("bf16", True, True, "bfloat16"),  # Graviton 3
        ("neon", True, True, "float32"),
        ("avx512_bf16", True, True, "bfloat16"),
    ],
)
def test_auto_is_bfloat16_only_where_pytorch_is_fast_in_it(
    monkeypatch, feature, has_onednn, onednn_takes_it, expected
):
    monkeypatch.setattr(base, "processor_has", feature.__eq__)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_takes_it)
    assert resolve_precision("auto", CPU) == expected
    assert PortableBackend(CPU, "bfloat16")._matmul_dtype == getattr(torch, expected)


def is_free(lock):
    """As another thread finds it."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("cpu", False)])
def test_back_ends_on_mps_take_turns(device, waits):
    first, second = (PortableBackend(torch.device(device), "float32") for _ in range(2))
    entered = threading.Event()

    def enter():
        with second.computing():
            entered.set()

    with ThreadPoolExecutor(1) as other:
        with first.computing(), first.computing():  # a tower is read within the first call
            task = other.submit(enter)
            assert is_free(base._MPS_TURN) != waits
            assert entered.wait(0.2 if waits else 60) != waits
        task.result()
    assert entered.is_set()


def test_loading_probes_the_device_within_its_turn(monkeypatch):
    free, probe = [], torch.zeros(1)
    monkeypatch.setattr(
        torch, "zeros", lambda *_, device: free.append(is_free(base._MPS_TURN)) or probe
    )
    resolve_device("mps")
    resolve_device("cpu")
    assert free == [False, True]


def test_all_of_a_models_work_on_the_device_is_within_its_turn(zoo, monkeypatch):
    ops, free = PortableBackend(CPU, "float32"), {}
    monkeypatch.setattr(ops, "computing", PortableBackend(torch.device("mps"), "float32").computing)
    monkeypatch.setattr("vitpack.engine.loading.choose_backend", lambda *_: (ops, ""))

    def watch(owner, name):
        def watched(*arguments):
            free.setdefault(name, set()).add(is_free(base._MPS_TURN))
            return real(*arguments)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for name in ("pack", "upload_pixels", "linear", "cast", "download"):
        watch(ops, name)
    watch(features, "require_finite")
    model = vitpack.load(zoo("siglip").path)
    # Taking a tower's lock first, and the turn second, could deadlock with a call.
    watch(model._engine.towers, "text")
    model._engine.towers.read_weights()
    model.embed_images(picture())
    model.image_features(picture())
    assert len(free) == 7 and all(seen == {False} for seen in free.values())


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({"Performance": 8, "Efficiency": 4}, 8),  # M2 Max
        ({"Super": 6, "Performance": 12}, 18),  # M5 Max
        ({}, 5),  # a Mac with an Intel processor
    ],
)
def test_every_fast_core_gets_a_thread(monkeypatch, levels, threads):
    values = {"hw.physicalcpu": 5, "hw.nperflevels": len(levels) or ""}
    for number, (name, cores) in enumerate(levels.items()):
        values |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": cores}
    monkeypatch.setattr(hardware, "_sysctl", lambda name: str(values.get(name, "")))
    monkeypatch.setattr(hardware.sys, "platform", "darwin")
    assert hardware._physical_cores(range(32)) == threads
