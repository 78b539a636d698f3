"""Making the reference: FP32 PyTorch on the CPU, from the original weights. It never opens a bundle's graphs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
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
from cosodrt.runtime.devices.cpu import CpuDevice, check_libraries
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


def _record(
    stages: Stages, group: Group, folder: Path, advance: Callable[[float], None], bit_depth: int | None
) -> RecordedGroup:
    size, grouping, axis = stages.method.size, stages.method.grouping, None
    files = [folder / f"{index}.npz" for index in range(len(group.images))]
    with closing(Store(stages.device)) as store:
        for photo in group.images:
            image = oracles.downscale(images.read_photo(photo, size, bit_depth).pixels, size)
            store.add(encoded := stages.encode(image[None]))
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
    return RecordedGroup(group, group.images, files)


def record(
    bundle: Bundle,
    recipe: Recipe,
    method: Method,
    groups: Sequence[Group],
    advance: Callable[[float], None],
    bit_depth: int | None = None,
) -> Recording:
    """Return PyTorch's results for the groups. `advance` is called with each image that has been run.

    A group is run only when it is asked for, and its results lie on disk until the next group is asked for.
    """
    check_libraries(method.refinement)
    device, assembly = CpuDevice(), recipe.assemble()
    stages = Stages(method, torch_runners(assembly, device), device)

    def each_group() -> Iterator[RecordedGroup]:
        for group in groups:
            with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as folder:
                yield _record(stages, group, Path(folder), advance, bit_depth)

    return Recording("FP32 PyTorch, from the original weights", _sample(bundle, assembly, stages), groups, each_group())
