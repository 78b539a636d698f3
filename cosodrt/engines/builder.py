"""Building a serialised engine from an ONNX graph, with the API that TensorRT 10.3 to 11 and TensorRT-RTX share."""

import math
import numbers
import platform
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cosodrt.bundle.contract import Stage
from cosodrt.bundle.manifest import Network
from cosodrt.engines.library import Library
from cosodrt.errors import EngineError, InputError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.files import write_atomically

_USUAL_BATCH, _USUAL_PIXELS = 20, 256 * 256
_SMALL_BATCHES = (2, 4)
_RTX_SETTINGS = "v2"  # This is part of an engine's name, so that one built with other settings is never loaded.
# These are bytes. SAC-Net needs the most workspace, about 1,400 bytes for each pixel.
_WORKSPACE_PER_PIXEL, _LEAST_WORKSPACE = 2048, 1 << 30
# A network's largest tensor has this many elements for each input pixel, and must have fewer than 2³¹ in all.
_WIDEST = 128


def default_batch(size: Size) -> int:
    """Return the batch for images of this size: 20, or fewer if they are large."""
    return max(1, min(_USUAL_BATCH, _USUAL_BATCH * _USUAL_PIXELS // (size[0] * size[1])))


def profiles(max_batch: int) -> list[tuple[int, int]]:
    """Return each optimisation profile as the batch that it is tuned for and its longest batch.

    Small batches get a profile of their own, because kernels that were chosen for 20 images leave most of a GPU idle.
    """
    return [(max_batch, max_batch), _SMALL_BATCHES] if max_batch > 2 * _SMALL_BATCHES[1] else [(max_batch, max_batch)]


def check_batch(max_batch: int, size: Size) -> None:
    """Refuse a value of `--max-batch` with which a tensor would have more elements than TensorRT can index."""
    most = (2**31 - 1) // (_WIDEST * size[0] * size[1])
    if not (isinstance(max_batch, numbers.Integral) and 1 <= max_batch <= most):
        raise InputError(
            f"--max-batch is {max_batch!r}; at {size[0]}x{size[1]}, expected 1 to {most}. "
            "Unless the model is one ONNX file, it does not limit the group, which runs in as many batches as it needs."
        )


@dataclass(frozen=True)
class Target:
    """The library by which an engine is built, and the GPU for which it is built."""

    library: Library
    architecture: str
    """The compute capability, such as sm87."""
    product: str | None
    """The GPU's name, or None if it is not in this machine."""

    @property
    def key(self) -> str:
        """Engines with the same key are interchangeable. TensorRT-RTX tunes at load, TensorRT at build."""
        parts = (
            self.library.name,
            platform.machine(),
            self.architecture,
            _RTX_SETTINGS if self.library.rtx else self.product,
        )
        return re.sub(r"[^a-z0-9.]+", "_", " ".join(map(str, parts)).strip().lower())

    @classmethod
    def absent(cls, library: Library, architecture: str) -> "Target":
        """Return the target for an architecture whose GPU is not in this machine. Only TensorRT-RTX allows that."""
        known = [name.lower() for name in library.trt.ComputeCapability.__members__ if name.startswith("SM")]
        if (chosen := architecture.lower().replace("_", "")) not in known:
            raise InputError(f"--target is '{architecture}'; {library.name} builds for {', '.join(known)}.")
        return cls(library, chosen, None)


@dataclass(frozen=True)
class BuildSettings:
    max_batch: int
    workspace: int | None = None
    """The limit in MiB. By default it grows with the batch. TensorRT itself would take all of a Jetson's memory."""
    progress: Callable[[float], None] = lambda share: None
    """Called with the share of the build that has been done since the last call."""


def _monitor(trt: Any, advance: Callable[[float], None]) -> Any:
    """Return a monitor that follows the build's outermost phases. Setting its `interrupted` stops the build."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.interrupted = False

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                self.steps[phase_name] = max(num_steps, 1)

        def step_complete(self, phase_name: str, step: int) -> bool:
            advance(1 / self.steps[phase_name] if phase_name in self.steps else 0)
            return not self.interrupted

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


@contextmanager
def _interruptible(monitor: Any) -> Iterator[None]:
    """TensorRT swallows what its callbacks raise, so Ctrl-C asks the monitor to stop, and is raised afterwards."""
    ours = threading.current_thread() is threading.main_thread()
    if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: setattr(monitor, "interrupted", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if monitor.interrupted:
        raise KeyboardInterrupt


def _configure(builder: Any, target: Target, network: Network, settings: BuildSettings) -> Any:
    trt, config = target.library.trt, builder.create_builder_config()
    pixels = settings.max_batch * math.prod(network.image.shape[1:3])
    workspace = settings.workspace << 20 if settings.workspace else max(_WORKSPACE_PER_PIXEL * pixels, _LEAST_WORKSPACE)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    config.max_aux_streams = 0
    # A group model's stored sample cannot be repeated to other lengths, so it could check only one profile.
    batches = profiles(settings.max_batch)[: 1 if network.stage is Stage.GROUP else None]
    for usual, longest in batches if network.fixed_batch is None else ():
        profile = builder.create_optimization_profile()
        for name, spec in network.inputs.items():
            profile.set_shape(name, *((length, *spec.shape[1:]) for length in (1, usual, longest)))
        if config.add_optimization_profile(profile) < 0:
            raise target.library.failure("take the batch profile", "Lower --max-batch.")
    if target.library.rtx:
        # REQUIRE_USER_ALLOCATION must stay unset: with it, TensorRT-RTX 1.4 crashes in an engine's first run.
        config.num_compute_capabilities = 1
        capability = getattr(trt.ComputeCapability, "CURRENT" if target.product else target.architecture.upper())
        if not config.set_compute_capability(capability, 0):
            raise target.library.failure(f"build for {target.architecture}", "Use the 'tensorrt' extra instead.")
    return config


def _attach_timings(config: Any, path: Path) -> Any:
    """Give the builder the timings of earlier builds if it accepts them. Keep the result until the build ends."""
    for stored in (path.read_bytes() if path.exists() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    return None


def build_plan(
    path: Path, network: Network, target: Target, settings: BuildSettings, exact: bool = False
) -> memoryview:
    """Build an engine, and return its serialised plan.

    Args:
        path: The network's ONNX file.
        network: Its entry in the manifest.
        target: The library and the GPU. If that GPU is present, the caller has made it the current device.
        settings: The longest batch, and the limit on memory.
        exact: Forbid TF32. An FP16 graph does not need this, since its FP32 parts are there for their range, which
            TF32 has too.
    """
    library, trt = target.library, target.library.trt
    builder = library.start(trt.Builder)
    definition = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(definition, library.logger)
    if not parser.parse(path.read_bytes()):  # A graph that is parsed from bytes cannot name weights in other files.
        said = "\n  ".join(str(parser.get_error(index)) for index in range(min(parser.num_errors, 5)))
        raise EngineError(f"{library.name} could not parse {path}:\n  {said}\nUse --backend onnxruntime.")

    config = _configure(builder, target, network, settings)
    if exact:
        config.clear_flag(trt.BuilderFlag.TF32)
    config.progress_monitor = monitor = _monitor(trt, settings.progress)
    timings_path = cache.root() / "timings" / target.key
    # TensorRT-RTX times no kernels while it builds.
    timings = None if library.rtx else _attach_timings(config, timings_path)
    with _interruptible(monitor):
        plan = builder.build_serialized_network(definition, config)
    if plan is None:
        raise library.failure(
            f"build {path}",
            "If memory ran out, lower --max-batch or change --workspace. If the bundle is INT8 or FP8, use FP16.",
        )
    if timings is not None:
        write_atomically(timings_path, memoryview(config.get_timing_cache().serialize()))
    return memoryview(plan)
