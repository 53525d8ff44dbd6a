"""`device="auto"` beside a GPU that the installed PyTorch cannot use."""

import pytest
import torch

from vitpack import backends
from vitpack.backends.pytorch import choosing
from vitpack.errors import VitpackError


@pytest.fixture
def failing_card(monkeypatch):
    def install(message):
        def zeros(*_, device):
            raise RuntimeError(message)

        monkeypatch.setattr(backends, "may_have_gpu", lambda: True)
        monkeypatch.setattr(torch, "zeros", zeros)
        card = {"is_available": True, "device_count": 1, "current_device": 0}
        card |= {"get_device_capability": (7, 0), "get_device_name": "Tesla V100"}
        for name, value in card.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    return install


def test_a_card_without_kernels_gives_way_to_the_cpu(failing_card):
    failing_card("CUDA error: no kernel image is available for execution on the device")
    with pytest.warns(UserWarning, match=r"no kernels for the Tesla V100.*capability 7\.0"):
        assert backends.choose_backend("auto", "auto").backend.device_name == "cpu"
    with pytest.raises(VitpackError, match="no kernel image"):
        backends.choose_backend("cuda", "auto")


def test_another_fault_of_the_card_is_not_hidden(failing_card):
    failing_card("CUDA error: out of memory")
    with pytest.raises(VitpackError, match="out of memory"):
        backends.choose_backend("auto", "auto")


@pytest.mark.parametrize("has_card", [False, True])
def test_windows_says_that_its_pytorch_has_no_cuda(monkeypatch, tmp_path, has_card):
    (tmp_path / "System32").mkdir()
    if has_card:
        (tmp_path / "System32" / "nvcuda.dll").touch()
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(choosing.sys, "platform", "win32")
    device, obstacle = choosing.automatic_device()
    assert device == "cpu" and ("has no CUDA" in obstacle) == has_card
