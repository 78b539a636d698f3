"""Getting a bundle's engines: for a pipeline that is about to run, or to be stored in the bundle."""

from collections.abc import Callable
from pathlib import Path

from cosodrt.bundle.folder import Bundle
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, check_batch, default_batch
from cosodrt.engines.store import Engines, Loader
from cosodrt.errors import DeviceError
from cosodrt.runtime.backends.tensorrt.runner import EngineRunner, Scratch
from cosodrt.runtime.devices import selection
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.reference import check_reference


def current_target(device: CudaDevice) -> Target:
    return Target(library.load(), device.architecture, device.product)


def engine_loader(engines: Engines, device: CudaDevice, scratch: Scratch) -> Loader[EngineRunner]:
    """Return what loads and checks one network's engines. Use it inside `device.working()`."""
    bundle, name = engines.bundle, engines.network
    return Loader(
        lambda plan: EngineRunner(plan, bundle.network(name), engines.target, device, scratch),
        lambda runner: check_reference(bundle, name, runner, device, "engine"),
    )


def _longest_batch(bundle: Bundle, max_batch: int | None) -> int:
    """Return the batch to build for. An engine that takes whole groups must also fit the group of its check."""
    batch = max_batch or default_batch(bundle.manifest.size)
    if bundle.manifest.takes_whole_group:
        return max(batch, *map(len, bundle.reference().values()))
    return batch


def engine_runners(
    bundle: Bundle, device: CudaDevice, max_batch: int | None, build: bool, trust: bool
) -> dict[str, EngineRunner]:
    """Load an engine for each network. With `build`, a missing one is built into the cache."""
    target = current_target(device)
    batch = _longest_batch(bundle, max_batch)
    settings, wanted = BuildSettings(batch) if build else None, max_batch and batch
    runners = {}
    with device.working():
        scratch = Scratch(device.xp)
        for name in bundle.manifest.networks:
            engines = Engines(bundle, name, target)
            runners[name] = engines.obtain(engine_loader(engines, device, scratch), wanted, settings, trust)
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
    settings = BuildSettings(_longest_batch(bundle, max_batch), workspace, progress)
    check_batch(settings.max_batch, size)
    if architecture:
        absent, unloaded = Target.absent(library.load(rtx_only=True), architecture), Loader(len, None)
        return {name: Engines(bundle, name, absent).install(settings, unloaded) for name in names}
    gpu = 0 if device == "auto" else selection.parse_device(device)
    if gpu is None or not selection.gpu_count():
        raise DeviceError(
            "An engine is built on its GPU, and none is available. Build on that machine or, with TensorRT-RTX, "
            "name its architecture, as in --target sm86."
        )
    cuda = selection.open_gpu(gpu)
    with cuda.working():
        every = [Engines(bundle, name, current_target(cuda)) for name in names]
        return {one.network: one.install(settings, engine_loader(one, cuda, Scratch(cuda.xp))) for one in every}
