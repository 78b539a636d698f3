"""`cosodrt.load`: from a model's name, a bundle or an ONNX file to a pipeline."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from msgspec.structs import replace

from cosodrt import __version__
from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.bundle.manifest import Method
from cosodrt.engines.builder import check_batch, default_batch
from cosodrt.errors import BundleError, InputError
from cosodrt.images import Size
from cosodrt.io import cache
from cosodrt.io.depth import check_bit_depth
from cosodrt.io.files import sha256
from cosodrt.models import registry
from cosodrt.models.recipe import PathLike, Recipe, parse_size
from cosodrt.models.spec import ModelSpec
from cosodrt.runtime.assembly import Assembly
from cosodrt.runtime.backends import registry as backends
from cosodrt.runtime.backends.protocol import Request
from cosodrt.runtime.detail.levels import choose_detail
from cosodrt.runtime.devices import cpu
from cosodrt.runtime.devices.selection import open_device
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.protocols import Device
from cosodrt.runtime.stages import Stages
from cosodrt.system import extras, forking, resources

logger = logging.getLogger(__name__)
ExportPrecision = Literal["fp16", "fp32"]
NamedPrecision = Literal["fp16", "fp32", "int8"]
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


def _cached(key: str, title: str, build: bool, make: Callable[[Path], Bundle]) -> Bundle:
    """Return the bundle called `key` in the user's cache. On first use, `make` writes it. Errors call it `title`."""
    folder = cache.root() / "bundles" / key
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
                f"{title} is not in the cache, and --no-build forbids exporting it. "
                "Run once without --no-build, or give a bundle from `cosodrt export`."
            )
        cache.folder("bundles")  # A read-only cache fails here, before the long work.
        return make(folder)


def _announce(action: str, title: str, folder: Path) -> None:
    logger.info("%s %s into %s. This happens once.", action, title, folder)


def cached_bundle(recipe: Recipe, precision: NamedPrecision, build: bool = True) -> Bundle:
    """Return the recipe's bundle from the user's cache, into which it is exported on first use."""
    title = recipe.model.name

    def make(folder: Path) -> Bundle:
        if precision != "int8":
            _announce("Exporting", title, folder)
            return make_bundle(recipe, folder, precision)
        for module in ("onnx", "onnx_ir", "onnxruntime"):
            extras.require(module, "cpu", f"Running {title} in int8")
        from cosodrt.export.integers import with_integer_products

        original = cached_bundle(recipe, "fp32")
        _announce("Quantising", title, folder)
        return with_integer_products(original, folder)

    return _cached(recipe.cache_name(precision), title, build, make)


def named_precision(model: ModelSpec, precision: str | None, on_gpu: bool) -> NamedPrecision:
    """Return the precision in which a model that was given by name runs. `precision` is the user's choice, if any."""
    has_integers = model.integers_on_cpu and not on_gpu
    if precision is None:
        return "fp16" if on_gpu else "int8" if has_integers else "fp32"
    if precision in ("fp16", "fp32") or (precision == "int8" and has_integers):
        return cast(NamedPrecision, precision)
    raise InputError(
        f"The precision is '{precision}'; expected {'int8, ' * has_integers}fp16 or fp32 for {model.name} on "
        f"{'a GPU' if on_gpu else 'the CPU'}. For others, see `cosodrt calibrate`."
    )


def _bundle_of_file(path: Path, size: Size | None, precision: str | None, output: str | None, build: bool) -> Bundle:
    digest = sha256(path)
    key = hashlib.sha256(repr((__version__, path.name, digest, size, precision, output)).encode()).hexdigest()

    def make(folder: Path) -> Bundle:
        _announce("Exporting", str(path), folder)
        for module in ("onnx", "onnx_ir"):
            extras.require(module, "hub", f"Reading {path}")
        from cosodrt.export.group_file import convert

        return convert(path, digest, folder, size, precision, output)

    return _cached(f"file-{key[:16]}", str(path), build, make)


def _check_no_map_output(map_output: str | None) -> None:
    if map_output is not None:
        raise InputError("--map-output chooses among the outputs of an ONNX file. Give such a file, or leave it out.")


def check_fixed_options(bundle: Bundle, size: int | str | Size | None, precision: str | None) -> None:
    """Refuse a size or a precision that is not the bundle's own."""
    manifest = bundle.manifest
    if (size is not None and parse_size(size) != manifest.size) or precision not in (None, manifest.precision):
        raise InputError(
            f"{bundle.folder} is {manifest.size[0]}x{manifest.size[1]} in {manifest.precision}, and a bundle's size "
            "and precision are fixed. Leave those options out, or export another bundle."
        )


def open_model(
    model: PathLike,
    size: int | str | Size | None = None,
    precision: str | None = None,
    map_output: str | None = None,
    build: bool = True,
) -> Bundle:
    """Return the bundle in a folder, or that of a group model's ONNX file. The arguments are those of `load`."""
    if Path(model).is_file():
        return _bundle_of_file(Path(model), None if size is None else parse_size(size), precision, map_output, build)
    _check_no_map_output(map_output)
    if not Path(model).exists():
        raise InputError(
            f"'{os.fspath(model)}' is neither a model nor a bundle. Give a bundle's folder, an ONNX file, or one of "
            f"{', '.join(registry.MODELS)}."
        )
    bundle = open_bundle(Path(model))
    check_fixed_options(bundle, size, precision)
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

    def bundle(self, device: Device, own_operators: bool = False) -> Bundle:
        if isinstance(self.source, Recipe):
            precision = named_precision(self.source.model, self.precision, device.gpu is not None)
            if precision == "int8" and not own_operators:
                if self.precision:
                    raise InputError("Only onnxruntime runs a named model in int8. Use it, or --precision fp32.")
                precision = "fp32"
            self.source = cached_bundle(self.source, precision, self.build)
        elif self.source.manifest.cpu_only and device.gpu is not None:
            raise InputError(
                f"{self.source.folder} runs only on the CPU. Use --device cpu, or a bundle from `cosodrt export`."
            )
        elif self.weights or self.backbone:
            Recipe.of_bundle(self.source, self.weights, self.backbone)  # This refuses any but the bundle's own.
        return self.source

    def assembly(self) -> Assembly:
        source = self.source
        recipe = source if isinstance(source, Recipe) else Recipe.of_bundle(source, self.weights, self.backbone)
        require_pytorch("The torch back end")
        return recipe.assemble()


def _usual_batch(stages: Stages) -> int:
    batch = default_batch(stages.method.size)
    return batch if stages.device.gpu is not None or stages.takes_whole_group else min(_CPU_BATCH, batch)


def load(
    model: PathLike | None = None,
    *,
    map_output: str | None = None,
    weights: PathLike | None = None,
    backbone: PathLike | None = None,
    custom_backbone: bool = False,
    backend: str = "auto",
    device: str = "auto",
    size: int | str | Size | None = None,
    precision: str | None = None,
    ranking: bool | None = None,
    crf: bool | None = None,
    detail: str = "auto",
    max_batch: int | None = None,
    threads: int | None = None,
    bit_depth: int | None = None,
    build: bool = True,
    trust_engines: bool = False,
) -> Pipeline:
    """Get a model ready to run. The first use of a name makes its bundle and its engines, in the cache.

    Args:
        model: A model's name, a bundle's folder, or a group model as one ONNX file. By default `coeg-dino`, or the
            model that `weights` are for.
        map_output: Which output of an ONNX file holds the maps. By default `map`, or the only one.
        weights: A checkpoint, recognised by its content.
        backbone: A folder with the backbone's `model.safetensors`, in place of the hub's.
        custom_backbone: Let `backbone` hold other weights than the published ones, such as fine-tuned ones.
        backend: "auto", "tensorrt", "onnxruntime" or "torch".
        device: "auto", "cpu", "cuda" or "cuda:N".
        size: The networks' input, as a side or (height, width).
        precision: "fp16", "fp32" or, for `coeg-dino` on the CPU, "int8". By default FP16 on a GPU. On the CPU, INT8 for
            `coeg-dino` and FP32 for the other models. A bundle or an ONNX file keeps its own.
        ranking: Switch manifold ranking on or off. By default, as the model has it.
        crf: Likewise for the CRF.
        detail: For `coeg-dino`, how closely to look at frames that are larger than the networks' input. "off" makes one
            pass, "auto" also looks at crops and follows the photograph's edges, and "high" also searches tiles.
        max_batch: The most images that run at once. It bounds memory, and only with an ONNX file the group too.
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
        _check_no_map_output(map_output)
        source = Recipe.choose(model, weights, backbone, size, custom_backbone)
        named_precision(source.model, precision, gpu is not None)
    else:
        source = open_model(model, size, precision, map_output, build)
    request = _Request(source, weights, backbone, precision, max_batch, threads, build, trust_engines)
    refinement = request.method.refined(ranking, crf)
    level = choose_detail(detail, request.method)
    if gpu is None:
        cpu.check_libraries(refinement)
    if max_batch is not None:
        check_batch(max_batch, request.method.size)

    networks = chosen.load(request, where)
    stages = Stages(replace(request.method, size=networks.size, refinement=refinement), networks.runners, where)
    if gpu is not None:
        forking.never_freed_by_children(stages)
    batch = max_batch or networks.batch or _usual_batch(stages)
    reader = FileReader(networks.size, bit_depth, threads)
    return Pipeline(stages, chosen.name, networks.precision, batch, reader, level)
