import shutil
import sys

import pytest

from cosodrt.runtime.devices.selection import open_gpu
from tests.runtime.emulation import EmulatedDevice
from tests.runtime.emulation.cupy import CuPy


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", stand_in := CuPy())
    monkeypatch.setattr("cosodrt.system.extras.installed", lambda module: True)
    return stand_in


@pytest.fixture(scope="session", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device whose operations are the CUDA kernels."""
    if request.param == "cuda":
        return open_gpu(0)
    if not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs g++")
    return EmulatedDevice()
