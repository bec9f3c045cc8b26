import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

# Test processes share the cores, so idle OpenMP threads must not spin. Torch reads this when it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from mlsys_kit.hardware import threads


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLSYS_KIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def heap(monkeypatch):
    """Generated code gets no memory from `malloc` while this `is_full`."""
    real, heap = ctypes.CDLL(None).malloc, SimpleNamespace(is_full=True)
    real.restype, real.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    malloc = ctypes.CFUNCTYPE(real.restype, *real.argtypes)(lambda size: None if heap.is_full else real(size))
    symbols = threads.symbols() | {"malloc": ctypes.cast(malloc, ctypes.c_void_p).value}
    monkeypatch.setattr(threads, "symbols", lambda: symbols)
    yield heap


@pytest.fixture(scope="session")
def reference():
    """Other people's files with known answers. They are read in place, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return folder
