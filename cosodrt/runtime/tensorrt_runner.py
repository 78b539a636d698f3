"""The TensorRT back end."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cosodrt.bundle import Bundle
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, check_batch, default_batch
from cosodrt.engines.store import Engines, Loader
from cosodrt.errors import DeviceError
from cosodrt.manifest import Network
from cosodrt.runtime import selection
from cosodrt.runtime.cuda import CudaDevice
from cosodrt.runtime.onnx_runner import device_buffers
from cosodrt.runtime.protocols import Array, Runner, Tensors
from cosodrt.runtime.reference import check_reference


class Scratch:
    """Working memory that a pipeline's engines share. They run in turn on one stream."""

    def __init__(self, xp: Any) -> None:
        self._xp, self._block = xp, xp.empty(256, "uint8")

    def address(self, size: int) -> int:
        if size > self._block.size:
            self._block = self._xp.empty(size, "uint8")
        return self._block.data.ptr


class EngineRunner:
    def __init__(
        self, plan: bytes | memoryview, network: Network, target: Target, device: CudaDevice, scratch: Scratch
    ) -> None:
        self.inputs, self.outputs = tuple(network.inputs), tuple(network.outputs)
        self._network, self._library, self._device, self._scratch = network, target.library, device, scratch
        trt = self._library.trt
        self._runtime = self._library.start(trt.Runtime)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise self._library.failure("load the engine", "Run `cosodrt doctor`, or use --backend onnxruntime.")
        self._context = self._engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._context is None:
            raise self._library.failure("prepare the engine", "If memory ran out, lower --max-batch.")
        self._scratch_size = self._engine.device_memory_size_v2
        self.max_batch: int = network.fixed_batch or self._engine.get_tensor_profile_shape("image", 0)[2][0]

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        context = self._context
        feed, outputs = device_buffers(self._device.xp, self._network, inputs)
        context.set_device_memory(self._scratch.address(self._scratch_size), self._scratch_size)
        # CuPy's pool hands a freed buffer only to later work on this stream, so `feed` may go out of scope.
        if not (
            all(context.set_input_shape(name, array.shape) for name, array in feed.items())
            and all(context.set_tensor_address(name, array.data.ptr) for name, array in (feed | outputs).items())
            and context.execute_async_v3(self._device.stream)
        ):
            raise self._library.failure("run the engine", "If memory ran out, lower --max-batch.")
        return outputs


def current_target(device: CudaDevice) -> Target:
    return Target(library.load(), device.architecture, device.product)


def engine_loader(engines: Engines, device: CudaDevice, scratch: Scratch) -> Loader[EngineRunner]:
    """Use it inside `device.working()`."""
    bundle, name = engines.bundle, engines.network
    return Loader(
        lambda plan: EngineRunner(plan, bundle.network(name), engines.target, device, scratch),
        lambda runner: check_reference(bundle, name, runner, device, "engine"),
    )


def engine_runners(
    bundle: Bundle, device: CudaDevice, *, max_batch: int | None, build: bool, trust: bool
) -> dict[str, Runner]:
    target = current_target(device)
    settings = BuildSettings(max_batch or default_batch(bundle.manifest.size)) if build else None
    runners: dict[str, Runner] = {}
    with device.working():
        scratch = Scratch(device.xp)
        for name in bundle.manifest.networks:
            engines = Engines(bundle, name, target)
            runners[name] = engines.obtain(engine_loader(engines, device, scratch), max_batch, settings, trust)
    return runners


def install_engines(
    bundle: Bundle,
    device: str,
    architecture: str | None,
    max_batch: int | None,
    workspace: int | None,
    progress: Callable[[float], None],
) -> dict[str, Path]:
    """Build into the bundle, for `device` or for an `architecture` that is not here. `progress` counts networks.

    An engine for an absent GPU gets its check when it is first loaded.
    """
    size, names = bundle.manifest.size, bundle.manifest.networks
    settings = BuildSettings(max_batch or default_batch(size), workspace, progress)
    check_batch(settings.max_batch, size)
    if architecture:
        absent, unloaded = Target.absent(library.load(rtx_only=True), architecture), Loader(len, None)
        return {name: Engines(bundle, name, absent).install(settings, unloaded) for name in names}
    gpu = 0 if device == "auto" else selection.parse_device(device)
    if gpu is None or not selection.gpu_count():
        raise DeviceError(
            "An engine is built on its GPU, and none is available. Build on that machine or, with TensorRT-RTX, "
            "name its kind, as in --target sm86."
        )
    cuda = selection.open_gpu(gpu)
    with cuda.working():
        every = [Engines(bundle, name, current_target(cuda)) for name in names]
        return {one.network: one.install(settings, engine_loader(one, cuda, Scratch(cuda.xp))) for one in every}
