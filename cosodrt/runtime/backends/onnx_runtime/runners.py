"""Running one network in ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cosodrt.bundle.contract import Stage
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Network
from cosodrt.errors import BundleError, DeviceError, InputError, first_line
from cosodrt.passes.at_load import widened, with_constant_sizes
from cosodrt.runtime.backends.onnx_runtime import CUDA_PROVIDER, distributions
from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession, open_session, require_onnxruntime
from cosodrt.runtime.protocols import Array, Device, Runner, Tensors
from cosodrt.system import extras

_TYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}
_REINSTALL = 'Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[ort-gpu]"'


class CpuRunner(Runner):
    """Runs a network on host arrays.

    An INT8 network takes its images `one_at_a_time`. The order of a floating-point sum can follow the batch's length,
    and quantisation would turn that rounding into whole levels.
    """

    def __init__(self, session: CpuSession, network: Network, one_at_a_time: bool = False) -> None:
        self.signature = network.signature
        self._session, self._one_at_a_time = session, one_at_a_time
        self.max_batch = None if one_at_a_time else network.fixed_batch
        self._types = {value.name: _TYPES[value.type] for value in session.get_inputs()}

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        feed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._types.items()}
        names = list(self.signature.outputs)
        try:
            if self._one_at_a_time:
                count = len(feed[self.signature.image])
                singles = [{name: array[index : index + 1] for name, array in feed.items()} for index in range(count)]
                results = zip(*self._session.run_each(names, singles), strict=True)
                return dict(zip(names, map(np.concatenate, results), strict=True))
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            if self.signature.stage is not Stage.GROUP:
                raise
            count = len(feed[self.signature.image])  # A user's model may fail on some group sizes only.
            raise InputError(
                f"The model fails on a group of {count} ({first_line(error)}). Export it again for any group size."
            ) from error


def _device_buffers(xp: Any, network: Network, inputs: Mapping[str, Array]) -> tuple[Tensors, Tensors]:
    """Return a network's inputs in their declared types, contiguous and aligned to 256 bytes, and new outputs."""
    feed = {name: xp.ascontiguousarray(inputs[name], spec.dtype) for name, spec in network.inputs.items()}
    feed = {name: array.copy() if array.data.ptr % 256 else array for name, array in feed.items()}
    count = len(feed[network.signature.image])
    return feed, {name: xp.empty((count, *spec.shape[1:]), spec.dtype) for name, spec in network.outputs.items()}


class CudaRunner(Runner):
    """Binds CuPy's arrays, so that nothing leaves the GPU, and computes on the pipeline's stream."""

    def __init__(self, path: Path, network: Network, device: Device) -> None:
        self.signature = network.signature
        self.max_batch, self._network, self._device = network.fixed_batch, network, device
        ort = extras.require("onnxruntime", "ort-gpu", "ONNX Runtime on a GPU")
        if CUDA_PROVIDER not in ort.get_available_providers():
            found = " and ".join(distributions())
            raise DeviceError(
                f"ONNX Runtime has no CUDA provider (installed: {found}). {_REINSTALL}, or use --device cpu."
            )
        if hasattr(ort, "preload_dlls"):  # It exists from version 1.21.
            ort.preload_dlls()
        graph = with_constant_sizes(path.read_bytes())
        settings = {
            "device_id": device.gpu,
            "user_compute_stream": device.stream,
            "prefer_nhwc": 1,
            "fuse_conv_bias": 1,
            "use_tf32": 0,
            "cudnn_conv_algo_search": "HEURISTIC",  # An exhaustive search would repeat for every batch length.
        }
        try:
            self._session = open_session(
                ort, graph, (CUDA_PROVIDER, {name: str(value) for name, value in settings.items()}), 1
            )
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise DeviceError(f"ONNX Runtime cannot use the GPU ({first_line(error)}). Use --device cpu.") from error
        if CUDA_PROVIDER not in self._session.get_providers():
            raise DeviceError(f"ONNX Runtime could not load CUDA or cuDNN. {_REINSTALL}, or use --device cpu.")
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        feed, outputs = _device_buffers(self._device.xp, self._network, inputs)
        binding = self._session.io_binding()
        for bind, arrays in ((binding.bind_input, feed), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cuda", self._device.gpu, array.dtype.type, array.shape, array.data.ptr)
        try:
            self._session.run_with_iobinding(binding, self._options)
        except Exception as error:
            raise DeviceError(
                f"ONNX Runtime failed on the GPU ({first_line(error)}). If memory ran out, lower --max-batch."
            ) from error
        return outputs


def onnx_runner(bundle: Bundle, name: str, device: Device, threads: int | None = None) -> Runner:
    network = bundle.network(name)
    path = bundle.path(network.file)
    if device.gpu is not None:
        return CudaRunner(path, network, device)
    require_onnxruntime("Running on the CPU")
    is_int8 = bundle.manifest.precision == "int8"
    graph = widened(path, network.file.sha256, is_int8) if bundle.manifest.has_half_tensors else path
    try:
        return CpuRunner(CpuSession(graph, threads), network, one_at_a_time=is_int8)
    except Exception as error:
        raise BundleError(f"ONNX Runtime cannot load {path} ({first_line(error)}). Export the bundle again.") from error
