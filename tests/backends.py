"""Every pairing of a back end and a device, for tests that run on all that this machine has."""

import pytest

from cosodrt.engines import library
from cosodrt.runtime.backends import onnx_runtime

GPU_BACKENDS = ["tensorrt", "onnxruntime", "torch"]
EVERYWHERE = [
    ("torch", "cpu"),
    ("onnxruntime", "cpu"),
    *(pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in GPU_BACKENDS),
]


def require_backend(backend, device):
    if backend == "tensorrt" and not library.is_installed():
        pytest.skip("needs TensorRT or TensorRT-RTX")
    if backend == "onnxruntime" and device == "cuda" and "onnxruntime-gpu" not in onnx_runtime.distributions():
        pytest.skip("needs onnxruntime-gpu")
    if backend == "torch" and not pytest.importorskip("torch").cuda.is_available() and device == "cuda":
        pytest.skip("needs PyTorch's CUDA build")
    return backend
