"""The TensorRT back end."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Network
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, check_batch, default_batch
from cosodrt.engines.contexts import LoadedEngine
from cosodrt.engines.store import Engines, Loader
from cosodrt.errors import DeviceError
from cosodrt.runtime.devices import selection
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.devices.cuda.graphs import padded_length
from cosodrt.runtime.protocols import Array, Runner, Tensors
from cosodrt.runtime.reference import check_reference


class Scratch:
    """Working memory that a pipeline's engines share. They run in turn on one stream."""

    def __init__(self, xp: Any) -> None:
        self._xp, self._block = xp, xp.empty(256, "uint8")

    def reserve(self, size: int) -> None:
        """Make room for an engine that needs `size` bytes. That may change the address."""
        if size > self._block.size:
            self._block = self._xp.empty(size, "uint8")

    @property
    def address(self) -> int:
        return self._block.data.ptr


class EngineRunner:
    """An engine on fixed buffers. A batch is padded to one of a few lengths, each of which has its own context.

    The padding is whatever the buffers last held. Images do not affect each other, and its results are never read.
    Engines on one device share the buffers of tensors that have the same name, so that within a CUDA graph one
    engine reads another's output in place.
    """

    def __init__(
        self, plan: bytes | memoryview, network: Network, target: Target, device: CudaDevice, scratch: Scratch
    ) -> None:
        self.inputs, self.outputs = tuple(network.inputs), tuple(network.outputs)
        self._engine, self._device, self._scratch = LoadedEngine(plan, network, target), device, scratch
        self.max_batch, self._fixed_batch = self._engine.max_batch, network.fixed_batch
        self.profile_batches = self._engine.profile_batches
        self._buffers = {
            name: device.buffer(name, (self.max_batch, *spec.shape[1:]), spec.dtype)
            for name, spec in (network.inputs | network.outputs).items()
        }
        scratch.reserve(self._engine.scratch_size)
        self._scratch_address = scratch.address
        self._graph_keys: dict[int, object] = {}  # for each length that has a context

    def _enqueue(self, length: int) -> None:
        engine, stream = self._engine, self._device.xp.cuda.get_current_stream
        if self._scratch_address != self._scratch.address:  # an engine that was loaded later has moved it
            self._device.wait()
            self._scratch_address, self._graph_keys = self._scratch.address, {}
        if is_new := length not in self._graph_keys:
            addresses = {name: buffer.data.ptr for name, buffer in self._buffers.items()}
            engine.prepare(length, addresses, self._scratch_address, stream().ptr)
            self._graph_keys[length] = object()
        self._device.replay(self._graph_keys[length], lambda: engine.enqueue(length, stream().ptr))
        if is_new:
            engine.keep_kernels()

    def run(self, inputs: Mapping[str, Array]) -> Tensors:
        count = len(inputs["image"])
        for name in self.inputs:
            if inputs[name].data.ptr != self._buffers[name].data.ptr:
                self._buffers[name][:count] = inputs[name]
        self._enqueue(self._fixed_batch or padded_length(count, self.max_batch))
        outputs = {name: self._buffers[name][:count] for name in self.outputs}
        return outputs if self._device.graphs.inside else {name: output.copy() for name, output in outputs.items()}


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
