import shutil

import pytest

from cosodrt.runtime.devices.selection import open_gpu
from tests.runtime.emulation import EmulatedDevice


@pytest.fixture(scope="session", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device whose operations are the CUDA kernels."""
    if request.param == "cuda":
        return open_gpu(0)
    if not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs g++")
    return EmulatedDevice()
