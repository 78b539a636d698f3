"""Making the reference: FP32 PyTorch on the CPU, from the original weights. It never opens a bundle's graphs."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from cosodrt import images
from cosodrt.batch.groups import Group
from cosodrt.bundle.contract import FROM_THE_PCA, Role, Stage
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Method
from cosodrt.errors import NumericalError
from cosodrt.export.first_layer import first_layer_inputs
from cosodrt.io import cache
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.assembly import Assembly
from cosodrt.runtime.backends.pytorch.runner import torch_runners
from cosodrt.runtime.detail.levels import Detail, holds_more_detail
from cosodrt.runtime.devices.cpu import CpuDevice, check_libraries
from cosodrt.runtime.file_reader import FileReader
from cosodrt.runtime.pipeline import Pipeline
from cosodrt.runtime.predictions import QUIET
from cosodrt.runtime.protocols import Tensors
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.store import Store
from cosodrt.verification import oracles
from cosodrt.verification.image_tensors import ImageTensors
from cosodrt.verification.recording import RecordedGroup, Recording


def _sample(bundle: Bundle, assembly: Assembly, stages: Stages) -> Tensors:
    """Return the bundle's first stored input, with outputs that do not come from the bundle."""
    stored = bundle.reference()
    tensors = {name: stored[name][:1] for name, role in stages.roles.items() if role in (Role.IMAGE, *FROM_THE_PCA)}
    for runner in (*stages.runners_of(Stage.ENCODE), *stages.runners_of(Stage.DECODE)):
        tensors |= runner.run(tensors)
    return tensors | first_layer_inputs(assembly, tensors)


def _check_finite(finite: np.ndarray, photo: Path) -> None:
    if not finite.all():
        raise NumericalError(f"FP32 PyTorch itself gives NaN or infinity for {photo}. Check the weights.")


def _second_looks(pipeline: Pipeline, photos: Sequence[Path], places: Collection[int], folder: Path) -> dict[int, Path]:
    """Save the final maps of the images at these places. The search is the runtime's own, on PyTorch's networks."""
    files = {place: folder / f"{place}.png" for place in places}
    for prediction in pipeline.iter_predict(photos, observer=QUIET) if files else ():
        if prediction.index in files:
            files[prediction.index].write_bytes(images.encode_png(prediction.map))
    return files


def _record(pipeline: Pipeline, group: Group, folder: Path, advance: Callable[[float], None]) -> RecordedGroup:
    stages, size, grouping, axis, large = pipeline.stages, pipeline.size, pipeline.stages.method.grouping, None, []
    files = [folder / f"{index}.npz" for index in range(len(group.images))]
    with closing(Store(stages.device)) as store:
        for index, photo in enumerate(group.images):
            read = images.read_photo(photo, size, pipeline.reader.bit_depth)
            if pipeline.detail != "off" and holds_more_detail(read.size, size):
                large.append(index)
            store.add(encoded := stages.encode(oracles.downscale(read.pixels, size)[None]))
            _check_finite(encoded.finite, photo)
            advance(1)
        if grouping and len(files) > 1:
            axis = oracles.principal_axis(store.descriptors, grouping)
        for index, (photo, file) in enumerate(zip(group.images, files, strict=True)):
            decoded = stages.decode(store.batch(index), axis)
            _check_finite(decoded.finite, photo)
            if axis is not None:
                decoded.attention = oracles.cosines(decoded.encoded.descriptors, axis)
            (tensors,) = ImageTensors.of_batch(stages, decoded, axis)
            tensors.save(file)
    return RecordedGroup(group, group.images, files, _second_looks(pipeline, group.images, large, folder))


def record(
    bundle: Bundle,
    recipe: Recipe,
    method: Method,
    groups: Sequence[Group],
    advance: Callable[[float], None],
    bit_depth: int | None = None,
    detail: Detail = "off",
) -> Recording:
    """Return PyTorch's results for the groups. `advance` is called with each image that has been run.

    A group is run only when it is asked for, and its results lie on disk until the next group is asked for.
    """
    check_libraries(method.refinement)
    device, assembly = CpuDevice(), recipe.assemble()
    stages = Stages(method, torch_runners(assembly, device), device)
    pipeline = Pipeline(stages, "torch", "fp32", 1, FileReader(method.size, bit_depth), detail)

    def each_group() -> Iterator[RecordedGroup]:
        for group in groups:
            with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as folder:
                yield _record(pipeline, group, Path(folder), advance)

    sample = _sample(bundle, assembly, stages)
    return Recording("FP32 PyTorch, from the original weights", sample, groups, each_group(), detail)
