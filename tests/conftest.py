import os
import tempfile

import pytest
import torch

# No test, nor any process that one starts, reads or writes the user's calibration.
_cache = tempfile.TemporaryDirectory()
os.environ["FOVEATE_CACHE_DIR"] = _cache.name

# Each worker of pytest-xdist has a core of its own.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def device(request):
    return request.param


@pytest.fixture
def poisoned_memory():
    """Fill uninitialised tensors with NaN, which PyTorch does when it is asked to be deterministic."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
