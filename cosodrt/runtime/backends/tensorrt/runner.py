"""Running one TensorRT engine."""

from collections.abc import Mapping
from typing import Any

from cosodrt.bundle.contract import Stage
from cosodrt.bundle.manifest import Network
from cosodrt.engines.builder import Target
from cosodrt.engines.contexts import LoadedEngine
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.devices.cuda.graphs import padded_length
from cosodrt.runtime.protocols import Array, Runner, Tensors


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


class EngineRunner(Runner):
    """An engine on fixed buffers. A batch is padded to one of a few lengths, each of which has its own context.

    The padding is whatever the buffers last held. Images do not affect each other, and its results are never read.
    A network of the group stage is the exception: its batch is never padded, and every length gets a context.

    Engines on one device share the buffers of tensors that have the same name, so that within a CUDA graph one
    engine reads another's output in place.
    """

    can_be_recorded = True
    max_batch: int

    def __init__(
        self, plan: bytes | memoryview, network: Network, target: Target, device: CudaDevice, scratch: Scratch
    ) -> None:
        self.signature = network.signature
        self._engine, self._device, self._scratch = LoadedEngine(plan, network, target), device, scratch
        self.max_batch, self._fixed_batch = self._engine.max_batch, network.fixed_batch
        self.profile_batches = self._engine.profile_batches
        self._buffers = {
            name: device.buffer(name, (self.max_batch, *spec.shape[1:]), spec.dtype)
            for name, spec in (network.inputs | network.outputs).items()
        }
        scratch.reserve(self._engine.scratch_size)
        self._scratch_address = scratch.address
        self._graph_keys: dict[int, object] = {}  # There is one for each batch length that has a context.

    def _enqueue(self, length: int) -> None:
        engine, stream = self._engine, self._device.xp.cuda.get_current_stream
        if self._scratch_address != self._scratch.address:  # An engine that was loaded later has moved it.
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
        count = len(inputs[self.signature.image])
        for name in self.signature.inputs:
            if inputs[name].data.ptr != self._buffers[name].data.ptr:
                self._buffers[name][:count] = inputs[name]
        is_group = self.signature.stage is Stage.GROUP
        self._enqueue(count if is_group else self._fixed_batch or padded_length(count, self.max_batch))
        outputs = {name: self._buffers[name][:count] for name in self.signature.outputs}
        return outputs if self._device.graphs.inside else {name: output.copy() for name, output in outputs.items()}
