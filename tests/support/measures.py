import numpy as np
import torch


def _flat(value):
    if isinstance(value, list | tuple):
        return torch.cat([_flat(item) for item in value])
    return torch.as_tensor(value).detach().cpu().double().flatten()


def shapes(value):
    return [tuple(item.shape) for item in value]


def error(ours, reference):
    """The norm of the difference over the norm."""
    assert shapes(ours) == shapes(reference)
    return float((_flat(ours) - _flat(reference)).norm() / _flat(reference).norm())


def assert_close(ours, reference, bound=1e-4):
    """Each item by itself, so that a large one cannot hide a small one."""
    assert shapes(ours) == shapes(reference) and len(reference) > 0
    for one, other in zip(ours, reference, strict=True):
        assert error([one], [other]) <= bound


def cosines(ours, reference):
    a, b = (torch.as_tensor(x).detach().cpu().double() for x in (ours, reference))
    assert a.shape == b.shape
    return np.asarray(torch.cosine_similarity(a, b, dim=-1))
