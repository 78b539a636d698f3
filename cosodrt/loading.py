"""`cosodrt.load`: from a model's name or a bundle to a pipeline."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from msgspec.structs import replace

from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.bundle.manifest import Method
from cosodrt.engines.builder import check_batch, default_batch
from cosodrt.errors import BundleError, InputError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.depth import check_bit_depth
from cosodrt.models import registry
from cosodrt.models.recipe import PathLike, Recipe, parse_size
from cosodrt.runtime.assembly import Assembly
from cosodrt.runtime.backends import registry as backends
from cosodrt.runtime.backends.protocol import Request
from cosodrt.runtime.devices import cpu
from cosodrt.runtime.devices.selection import open_device
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Device
from cosodrt.runtime.stages import Stages
from cosodrt.system import extras, forking, resources

logger = logging.getLogger(__name__)
ExportPrecision = Literal["fp16", "fp32"]
_CPU_BATCH = 4


def require_pytorch(feature: str) -> None:
    for module in ("torch", "safetensors", "onnx", "onnxscript"):
        extras.require(module, "export", feature)


def make_bundle(
    recipe: Recipe, folder: Path, precision: ExportPrecision, scan: Literal["scan", "unrolled"] = "scan"
) -> Bundle:
    """Write the recipe's bundle: from the model's template if that fits, and otherwise by exporting from PyTorch."""
    if recipe.fits_template:
        for module in ("onnx", "onnx_ir") if precision == "fp16" else ("onnx",):
            extras.require(module, "hub", f"Making the bundle of {recipe.model.name}")
        from cosodrt.export.template import fill_template

        return fill_template(recipe, folder, precision)
    require_pytorch(
        f"Only a ready bundle, or {registry.DEFAULT} with its default size, weights and backbone, runs without "
        f"PyTorch. Exporting {recipe.model.name} with these options"
    )
    from cosodrt.export.exporter import export

    return export(recipe, folder, precision, scan)


def cached_bundle(recipe: Recipe, precision: ExportPrecision, build: bool = True) -> Bundle:
    """Return the recipe's bundle from the user's cache, into which it is exported on first use."""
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
        return make_bundle(recipe, folder, precision)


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


@dataclass
class _Request(Request):
    """A model by name or a bundle, which can be turned into whichever form a back end runs."""

    source: Recipe | Bundle
    weights: PathLike | None
    backbone: PathLike | None
    precision: str | None
    max_batch: int | None
    threads: int | None
    build: bool
    trust_engines: bool

    @property
    def method(self) -> Method:
        """What the model does. For a name, the size is only final once the networks have been made."""
        source = self.source
        return source.manifest if isinstance(source, Bundle) else source.method(source.size or source.model.size)

    def bundle(self, device: Device) -> Bundle:
        if isinstance(self.source, Recipe):
            precision = cast(ExportPrecision, self.precision or ("fp32" if device.gpu is None else "fp16"))
            self.source = cached_bundle(self.source, precision, self.build)
        elif self.weights or self.backbone:
            Recipe.of_bundle(self.source, self.weights, self.backbone)  # This refuses any but the bundle's own.
        return self.source

    def assembly(self) -> Assembly:
        source = self.source
        recipe = source if isinstance(source, Recipe) else Recipe.of_bundle(source, self.weights, self.backbone)
        require_pytorch("The torch back end")
        return recipe.assemble()


def _usual_batch(size: Size, device: Device) -> int:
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
    """Get a model ready to run. The first use of a name makes its bundle and its engines, in the cache.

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

    Returns:
        A pipeline, whose `predict` makes the maps.
    """
    check_bit_depth(bit_depth)
    resources.check_threads(threads)
    resources.limit_library_threads()
    chosen, gpu = backends.select(backend, device)
    where = open_device(gpu)
    source: Recipe | Bundle
    if model is None or (isinstance(model, str) and model in registry.MODELS):
        if precision not in (None, "fp16", "fp32"):
            raise InputError(
                f"The precision is '{precision}'; expected fp16 or fp32. For others, see `cosodrt calibrate`."
            )
        source = Recipe.choose(model, weights, backbone, size, custom_backbone)
    else:
        source = _open(model, size, precision)
    request = _Request(source, weights, backbone, precision, max_batch, threads, build, trust_engines)
    refinement = request.method.refined(ranking, crf)
    if gpu is None:
        cpu.check_libraries(refinement)
    if max_batch is not None:
        check_batch(max_batch, request.method.size)

    networks = chosen.load(request, where)
    stages = Stages(replace(request.method, size=networks.size, refinement=refinement), networks.runners, where)
    if gpu is not None:
        forking.never_freed_by_children(stages)
    batch = max_batch or networks.batch or _usual_batch(networks.size, where)
    return Pipeline(stages, chosen.name, networks.precision, batch, FileReader(networks.size, bit_depth, threads))
