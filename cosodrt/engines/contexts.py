"""A loaded engine, and an execution context for each batch length."""

import contextlib
from collections.abc import Mapping
from typing import Any

from cosodrt.bundle.manifest import Network
from cosodrt.engines.builder import Target
from cosodrt.io import cache
from cosodrt.io.files import write_atomically

_LOWER_BATCH = "If memory ran out, lower --max-batch."


class _KernelCache:
    """TensorRT-RTX compiles kernels for each shape when it first runs, which takes seconds. This keeps them."""

    def __init__(self, trt: Any, engine: Any, name: str) -> None:
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Otherwise a graph would record the slow kernels that stand in meanwhile.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._path, self._kernels = cache.root() / "kernels" / name, self.config.create_runtime_cache()
        stored = self._path.read_bytes() if self._path.exists() else b""
        self._length = len(stored) if stored and self._kernels.deserialize(stored) else 0
        self.config.set_runtime_cache(self._kernels)

    def save(self) -> None:
        if (now := memoryview(self._kernels.serialize())).nbytes != self._length:
            self._length = now.nbytes
            with contextlib.suppress(OSError):  # A cache that is full or read-only only costs time.
                write_atomically(self._path, now)


class LoadedEngine:
    def __init__(self, plan: bytes | memoryview, network: Network, target: Target) -> None:
        self._contexts: dict[int, Any] = {}
        self._library, self._network, trt = target.library, network, target.library.trt
        self._runtime = self._library.start(trt.Runtime)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise self._library.failure("load the engine", "Run `cosodrt doctor`, or use --backend onnxruntime.")
        self.scratch_size: int = self._engine.device_memory_size_v2
        self.profile_batches = [
            network.fixed_batch or self._engine.get_tensor_profile_shape(network.signature.image, profile)[2][0]
            for profile in range(self._engine.num_optimization_profiles)
        ]
        """The longest batch of each optimisation profile."""
        self.max_batch: int = max(self.profile_batches)
        name = f"{network.file.sha256[:16]}-{target.key}-b{self.max_batch}"
        self._kernels = _KernelCache(trt, self._engine, name) if self._library.rtx else None

    def __del__(self) -> None:
        # The contexts must go first, because they use the kernel cache and the engine without keeping them alive.
        self._contexts.clear()
        self._kernels = None

    def prepare(self, length: int, addresses: Mapping[str, int], scratch: int, stream: int) -> None:
        """Make the context for batches of one length, on the smallest profile that takes them."""
        managed = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engine.create_execution_context(self._kernels.config if self._kernels else managed)
        profile = self.profile_batches.index(min(longest for longest in self.profile_batches if longest >= length))
        try:
            if context is not None and profile:
                # Unlike the other calls, this one raises an exception if it fails.
                context.set_optimization_profile_async(profile, stream)
        except RuntimeError as error:
            raise self._library.failure("select the engine's profile", _LOWER_BATCH) from error
        shapes = {name: (length, *spec.shape[1:]) for name, spec in self._network.inputs.items()}
        if not (
            context is not None
            and all(context.set_input_shape(name, shape) for name, shape in shapes.items())
            and all(context.set_tensor_address(name, address) for name, address in addresses.items())
        ):
            raise self._library.failure("prepare the engine", _LOWER_BATCH)
        context.set_device_memory(scratch, self.scratch_size)
        self._contexts[length] = context

    def enqueue(self, length: int, stream: int) -> None:
        """Queue one run of the context for this batch length."""
        self._library.logger.take()
        if not self._contexts[length].execute_async_v3(stream):
            raise self._library.failure("run the engine", _LOWER_BATCH)

    def keep_kernels(self) -> None:
        """Save the kernels that TensorRT-RTX has compiled. Call this after a context's first run."""
        if self._kernels:
            self._kernels.save()
