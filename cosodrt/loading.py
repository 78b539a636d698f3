"""`cosodrt.load`: from a model's name or a bundle to a pipeline."""

import functools
import logging
import os
import shutil
from pathlib import Path
from typing import Literal, cast

from msgspec.structs import replace

from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.engines.builder import check_batch, default_batch
from cosodrt.errors import BundleError, InputError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.depth import check_bit_depth
from cosodrt.models import registry
from cosodrt.models.recipe import PathLike, Recipe, parse_size
from cosodrt.runtime.backends.onnx_runtime import onnx_runner
from cosodrt.runtime.backends.tensorrt import engine_runners
from cosodrt.runtime.devices import cpu, selection
from cosodrt.runtime.devices.cuda.device import CudaDevice
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Device, Runner
from cosodrt.runtime.stages import Stages
from cosodrt.system import extras, forking, resources

logger = logging.getLogger(__name__)
ExportPrecision = Literal["fp16", "fp32"]
_CPU_BATCH = 4


def require_pytorch(feature: str) -> None:
    for module in ("torch", "safetensors", "onnx", "onnxscript"):
        extras.require(module, "export", feature)


def cached_bundle(recipe: Recipe, precision: ExportPrecision, build: bool = True) -> Bundle:
    """The recipe's bundle in the user's cache, exported on first use."""
    folder = cache.root() / "bundles" / recipe.cache_name(precision)
    with cache.lock(folder.name):
        if folder.exists():
            try:
                return open_bundle(folder)
            except BundleError as error:
                logger.warning("Discarding a damaged bundle in the cache. %s", error)
                cache.folder("bundles")  # If the cache is read-only, this says what to do.
                shutil.rmtree(folder)
        if not build:
            raise BundleError(
                f"{recipe.model.name} is not in the cache, and --no-build forbids exporting it. "
                "Run once without --no-build, or give a bundle from `cosodrt export`."
            )
        cache.folder("bundles")  # A read-only cache fails here, before the long work.
        logger.info("Exporting %s into %s. This happens once.", recipe.model.name, folder)
        require_pytorch(f"Exporting {recipe.model.name} (a ready bundle does not need this)")
        from cosodrt.export.exporter import export

        return export(recipe, folder, precision)


def _open(model: PathLike, size: int | str | Size | None, precision: str | None) -> Bundle:
    if not Path(model).exists():
        raise InputError(
            f"'{os.fspath(model)}' is neither a model nor a bundle. Give a bundle's folder, or one of "
            f"{', '.join(registry.MODELS)}."
        )
    bundle = open_bundle(Path(model))
    manifest = bundle.manifest
    if (size is not None and parse_size(size) != manifest.size) or precision not in (None, manifest.precision):
        raise InputError(
            f"{model} is {manifest.size[0]}x{manifest.size[1]} in {manifest.precision}, and a bundle's size and "
            "precision are fixed. Leave those options out, or export another bundle."
        )
    return bundle


@functools.cache
def _keep_pytorch_usable_in_children() -> None:
    """A forked child lacks OpenMP's threads, and would wait for them for ever. With one thread it needs none."""
    import torch

    forking.after_fork(lambda: torch.set_num_threads(1))


def _in_pytorch(recipe: Recipe, device: Device) -> tuple[Size, dict[str, Runner]]:
    require_pytorch("The torch back end")
    _keep_pytorch_usable_in_children()
    from cosodrt.models.assembly import assemble
    from cosodrt.runtime.backends.pytorch import torch_runners

    assembly = assemble(recipe)
    return assembly.size, torch_runners(assembly, device, device.gpu)


def _usual_batch(size: Size, runners: dict[str, Runner], backend: str, device: Device) -> int:
    if backend == "tensorrt":
        return max(runner.max_batch or 0 for runner in runners.values())
    return min(_CPU_BATCH, default_batch(size)) if device.gpu is None else default_batch(size)


def load(
    model: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    backbone: PathLike | None = None,
    custom_backbone: bool = False,
    backend: str = "auto",
    device: str = "auto",
    size: int | str | Size | None = None,
    precision: str | None = None,
    ranking: bool | None = None,
    crf: bool | None = None,
    max_batch: int | None = None,
    threads: int | None = None,
    bit_depth: int | None = None,
    build: bool = True,
    trust_engines: bool = False,
) -> Pipeline:
    """Get a model ready to run. The first use of a name exports it and builds its engines, into the cache.

    Args:
        model: A model's name or a bundle's folder. By default `coeg-dino`, or the model that `weights` are for.
        weights: A checkpoint, recognised by its content.
        backbone: A folder with the backbone's `model.safetensors`, in place of the hub's.
        custom_backbone: Let `backbone` hold other weights than the published ones, such as fine-tuned ones.
        backend: "auto", "tensorrt", "onnxruntime" or "torch".
        device: "auto", "cpu", "cuda" or "cuda:N".
        size: The networks' input, as a side or (height, width).
        precision: "fp16" or "fp32". By default FP16 on a GPU and FP32 on the CPU.
        ranking: Switch manifold ranking on or off. By default, as the model has it.
        crf: Likewise for the CRF.
        max_batch: The most images that run at once. It bounds memory, not the group.
        threads: For decoding files, and for ONNX Runtime on the CPU. By default, one for each core that the process
            may use, within a container's CPU quota.
        bit_depth: How many bits hold the picture in files that have more than 8, such as 12 in a camera's 16-bit
            files. By default, all that each file declares.
        build: If false, fail rather than export or build.
        trust_engines: Also load engines that this user did not build. They are native code.
    """
    check_bit_depth(bit_depth)
    resources.check_threads(threads)
    resources.limit_library_threads()
    backend, where = selection.select(backend, device)
    source: Recipe | Bundle
    if model is None or (isinstance(model, str) and model in registry.MODELS):
        if precision not in (None, "fp16", "fp32"):
            raise InputError(
                f"The precision is '{precision}'; expected fp16 or fp32. For others, see `cosodrt calibrate`."
            )
        source = Recipe.choose(model, weights, backbone, size, custom_backbone)
        planned = source.method(source.size or (256, 256))
    else:
        source = _open(model, size, precision)
        planned = source.manifest
        if (weights or backbone) and backend != "torch":  # which does this itself, below
            Recipe.behind(source, weights, backbone)  # refuses any but the bundle's own
    refinement = registry.refine(planned.refinement, planned.grouping, ranking, crf)
    if where.gpu is None:
        cpu.check_libraries(refinement)
    if max_batch is not None:
        check_batch(max_batch, planned.size)

    if backend == "torch":
        if precision not in (None, "fp32"):
            raise InputError(f"The torch back end is the FP32 reference, not {precision}. Leave --precision out.")
        recipe = source if isinstance(source, Recipe) else Recipe.behind(source, weights, backbone)
        final_size, runners = _in_pytorch(recipe, where)
        method, running = replace(planned, size=final_size), "fp32"
    else:
        if isinstance(source, Recipe):
            chosen = cast(ExportPrecision, precision or ("fp32" if where.gpu is None else "fp16"))
            source = cached_bundle(source, chosen, build)
        method, running = source.manifest, source.manifest.precision
        if backend == "tensorrt":
            assert isinstance(where, CudaDevice)
            runners = engine_runners(source, where, max_batch=max_batch, build=build, trust=trust_engines)
        else:
            runners = {name: onnx_runner(source, name, where, threads) for name in source.manifest.networks}
            if where.gpu is None and running != "fp32":
                running += " widened to fp32" if running == "fp16" else " simulated in fp32"

    max_batch = max_batch or _usual_batch(method.size, runners, backend, where)
    stages = Stages(replace(method, refinement=refinement), runners, where)
    if where.gpu is not None:
        forking.never_freed_by_children(stages)
    return Pipeline(stages, backend, running, max_batch, FileReader(method.size, bit_depth, threads))
