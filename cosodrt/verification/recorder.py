"""Making the reference: FP32 PyTorch on the CPU, from the original weights. It never opens a bundle's graphs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cosodrt import images
from cosodrt.batch.groups import Group
from cosodrt.bundle.folder import Bundle
from cosodrt.bundle.manifest import Method
from cosodrt.errors import NumericalError
from cosodrt.io import cache
from cosodrt.models.assembly import Assembly, Part, assemble
from cosodrt.models.recipe import Recipe
from cosodrt.runtime.backends.pytorch import torch_runners
from cosodrt.runtime.devices.cpu import CpuDevice, check_libraries
from cosodrt.runtime.protocols import Tensors
from cosodrt.runtime.stages import GUIDES, Stages
from cosodrt.runtime.store import Store
from cosodrt.verification import oracles
from cosodrt.verification.checks import OUTPUT_STAGES
from cosodrt.verification.preprocessing import first_layer_key, thinned
from cosodrt.verification.recording import RecordedGroup, Recording, write_tensors

_KEPT = {"image", *OUTPUT_STAGES, *GUIDES, "gate", "map"}


class _Reached(Exception):
    """Ends a forward pass, and carries the tensor that it had reached."""


def _first_layer_input(part: Part, inputs: Tensors) -> np.ndarray | None:
    """None for a user's ONNX model, which has no layers in PyTorch."""

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _Reached(arguments[0])

    layers = [layer for layer in part.module.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3]
    if not layers:
        return None
    hook = layers[0].register_forward_pre_hook(stop)
    try:
        part.module(*(torch.from_numpy(inputs[name][:1]) for name in part.inputs))
    except _Reached as reached:
        return thinned(reached.args[0].numpy())
    finally:
        hook.remove()
    return None


def first_layer_inputs(assembly: Assembly, sample: Tensors) -> Tensors:
    """What to add to a sample so that the graphs' own preprocessing can be checked."""
    inputs = sample | {"image": oracles.noise(assembly.size)[None]}
    found = {first_layer_key(name): _first_layer_input(part, inputs) for name, part in assembly.parts.items()}
    return {key: planes for key, planes in found.items() if planes is not None}


def _sample(bundle: Bundle, assembly: Assembly, stages: Stages) -> Tensors:
    """The bundle's first stored input, with outputs that do not come from the bundle."""
    tensors = {name: stored[:1] for name, stored in bundle.reference().items() if name in ("image", *GUIDES)}
    for runner in stages.runners.values():
        tensors |= runner.run(tensors)
    return tensors | first_layer_inputs(assembly, tensors)


def _finite(tensors: Tensors, photo: Path) -> Tensors:
    if not tensors["finite"].all():
        raise NumericalError(f"FP32 PyTorch itself gives NaN or infinity for {photo}. Check the weights.")
    return tensors


def _record(
    stages: Stages, group: Group, folder: Path, advance: Callable[[float], None], bit_depth: int | None
) -> RecordedGroup:
    size, grouping, axis = stages.method.size, stages.method.grouping, None
    files = [folder / f"{index}.npz" for index in range(len(group.images))]
    with closing(Store(stages.device)) as store:
        for photo in group.images:
            image = oracles.downscale(images.read_photo(photo, size, bit_depth).pixels, size)
            store.add(_finite(stages.encode(image[None]), photo))
            advance(1)
        if grouping and len(files) > 1:
            axis = oracles.principal_axis(store.descriptors, grouping)
        for index, (photo, file) in enumerate(zip(group.images, files, strict=True)):
            tensors = _finite(stages.decode(store.chunk(index), axis), photo)
            kept = {name: tensor[0] for name, tensor in tensors.items() if name in _KEPT}
            if axis is not None:
                kept |= {"axis": axis.direction, "attention": oracles.cosines(kept["descriptors"], axis)}
            write_tensors(file, kept)
    return RecordedGroup(group, group.images, files)


def record(
    bundle: Bundle,
    recipe: Recipe,
    method: Method,
    groups: Sequence[Group],
    advance: Callable[[float], None],
    bit_depth: int | None = None,
) -> Recording:
    """Each group is run when it is asked for, and lies on disk until the next is. `advance` counts images."""
    check_libraries(method.refinement)
    device, assembly = CpuDevice(), assemble(recipe)
    stages = Stages(method, torch_runners(assembly, device), device)

    def each_group() -> Iterator[RecordedGroup]:
        for group in groups:
            with tempfile.TemporaryDirectory(dir=cache.scratch_folder()) as folder:
                yield _record(stages, group, Path(folder), advance, bit_depth)

    return Recording("FP32 PyTorch, from the original weights", _sample(bundle, assembly, stages), groups, each_group())
