import os

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
thorough = pytest.mark.skipif(
    not (torch.cuda.is_available() or os.environ.get("ALL_CUDA_TESTS")),
    reason="slow under Triton's interpreter; `make test-gpu` runs it",
)


def slow(*values):
    return pytest.param(*values, marks=thorough)
