"""The ONNX Runtime back end, on the CPU and on CUDA."""

import importlib.metadata
import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Network
from cosodrt.errors import BundleError, DeviceError, first_line
from cosodrt.passes.at_load import widened, with_constant_sizes
from cosodrt.runtime.protocols import Array, Device, Runner, Tensors
from cosodrt.system import extras
from cosodrt.system.forking import never_freed_by_children
from cosodrt.system.resources import cores

_CUDA = "CUDAExecutionProvider"
_TYPES = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}
REINSTALL = 'Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[ort-gpu]"'


def distributions() -> list[str]:
    """Which of ONNX Runtime's two packages are installed. They overwrite each other."""
    names = ("onnxruntime", "onnxruntime-gpu")
    return [name for name in names if any(True for _ in importlib.metadata.distributions(name=name))]


def _session(ort: Any, model: Path | bytes, provider: object, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next stage needs the cores
    # Q/DQ runs as written. Fused, it quantises biases too, and saturates on x86 processors without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    unsound = ["ReluQuantRewrite", "ClipQuantRewrite"]  # before an FP8 pair, one drops the ReLU and one may fail
    return ort.InferenceSession(model, options, [provider], enable_fallback=False, disabled_optimizers=unsound)


def require_onnxruntime(feature: str) -> Any:
    return extras.require("onnxruntime", "cpu", feature)


class CpuSession:
    """An ONNX Runtime session on the CPU that also works in a forked child, which opens one with its own threads."""

    def __init__(self, model: Path | bytes, threads: int | None = None) -> None:
        self._threads = threads or cores()
        self._open(model)
        self._graph: bytes | mmap.mmap
        if isinstance(model, bytes):
            self._graph = model
        else:  # A mapping takes no memory until it is read, and outlives a file that is replaced or deleted.
            with model.open("rb") as file:
                self._graph = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _open(self, model: Path | bytes) -> None:
        session = _session(require_onnxruntime("Running ONNX graphs"), model, "CPUExecutionProvider", self._threads)
        self._session, self._process = never_freed_by_children(session), os.getpid()

    def get_inputs(self) -> list[Any]:
        return self._session.get_inputs()

    def run(self, outputs: Sequence[str] | None, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if self._process != os.getpid():
            self._open(self._graph[:])
        return self._session.run(outputs, feed)


def cpu_session(model: Path | bytes, threads: int | None = None) -> CpuSession:
    return CpuSession(model, threads)


class CpuRunner:
    def __init__(self, session: CpuSession, network: Network) -> None:
        self.inputs, self.outputs = tuple(network.inputs), tuple(network.outputs)
        self.max_batch, self._session = network.fixed_batch, session
        self._types = {value.name: _TYPES[value.type] for value in session.get_inputs()}  # FP32 if widened

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        feed = {name: np.ascontiguousarray(inputs[name], kind) for name, kind in self._types.items()}
        return dict(zip(self.outputs, self._session.run(self.outputs, feed), strict=True))


def _device_buffers(xp: Any, network: Network, inputs: Mapping[str, Array]) -> tuple[Tensors, Tensors]:
    """A network's inputs as it wants them (typed, contiguous, aligned to 256 bytes), and new outputs."""
    feed = {name: xp.ascontiguousarray(inputs[name], spec.dtype) for name, spec in network.inputs.items()}
    feed = {name: array.copy() if array.data.ptr % 256 else array for name, array in feed.items()}
    count = len(feed["image"])
    return feed, {name: xp.empty((count, *spec.shape[1:]), spec.dtype) for name, spec in network.outputs.items()}


class CudaRunner:
    """Binds CuPy's arrays, so that nothing leaves the GPU, and computes on the pipeline's stream."""

    def __init__(self, path: Path, network: Network, device: Device) -> None:
        self.inputs, self.outputs = tuple(network.inputs), tuple(network.outputs)
        self.max_batch, self._network, self._device = network.fixed_batch, network, device
        ort = extras.require("onnxruntime", "ort-gpu", "ONNX Runtime on a GPU")
        if _CUDA not in ort.get_available_providers():
            found = " and ".join(distributions())
            raise DeviceError(
                f"ONNX Runtime has no CUDA provider (installed: {found}). {REINSTALL}, or use --device cpu."
            )
        if hasattr(ort, "preload_dlls"):  # from 1.21
            ort.preload_dlls()
        graph = with_constant_sizes(path.read_bytes())
        settings = {
            "device_id": device.gpu,
            "user_compute_stream": device.stream,
            "prefer_nhwc": 1,
            "fuse_conv_bias": 1,
            "use_tf32": 0,
            "cudnn_conv_algo_search": "HEURISTIC",  # the exhaustive search repeats for every batch length
        }
        try:
            self._session = _session(ort, graph, (_CUDA, {name: str(value) for name, value in settings.items()}), 1)
        except Exception as error:  # ONNX Runtime's types share no base
            raise DeviceError(f"ONNX Runtime cannot use the GPU ({first_line(error)}). Use --device cpu.") from error
        if _CUDA not in self._session.get_providers():
            raise DeviceError(f"ONNX Runtime could not load CUDA or cuDNN. {REINSTALL}, or use --device cpu.")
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
    graph = path if bundle.manifest.precision == "fp32" else widened(path, network.file.sha256)
    try:
        return CpuRunner(cpu_session(graph, threads), network)
    except Exception as error:
        raise BundleError(f"ONNX Runtime cannot load {path} ({first_line(error)}). Export the bundle again.") from error
