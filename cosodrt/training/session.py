"""One run, from folders of images and masks to a file of weights."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch

from cosodrt import __version__
from cosodrt.errors import DeviceError, InputError
from cosodrt.files import sha256
from cosodrt.ownership import check_spares_inputs
from cosodrt.runtime.resources import limit_library_threads
from cosodrt.training import pairs
from cosodrt.training.boxes import read_boxes
from cosodrt.training.group_task import GroupTask
from cosodrt.training.hardware import Hardware
from cosodrt.training.heads import SlimTask
from cosodrt.training.loop import Loop
from cosodrt.training.networks import EGNetTask, SACNetTask
from cosodrt.training.settings import Settings
from cosodrt.training.task import Job, Scores, Split, Task
from cosodrt.training.workspace import Workspace

logger = logging.getLogger(__name__)
_TASKS: dict[str, Callable[[Job], Task]] = {
    "coeg-dino": GroupTask,
    "coegnet-slim": SlimTask,
    "egnet": EGNetTask,
    "sacnet": SACNetTask,
}


def train(
    settings: Settings,
    images: Path,
    masks: Path,
    output: Path,
    *,
    device: str = "auto",
    precision: str = "auto",
    cache: Path | None = None,
    overwrite: bool = False,
    progress: pairs.Progress = lambda description, total: nullcontext(lambda amount: None),
) -> list[Scores]:
    """Train, or resume, and write `output` after each epoch. Gives each epoch's loss and validation scores.

    Shrunk images and features go to `cache` and stay there. Without one they go when the run is done.
    """
    limit_library_threads()
    hardware = Hardware.choose(device, precision)
    found = pairs.find_pairs(images, masks)
    _check_output(
        output, [settings.weights, settings.backbone, settings.boxes, *(file for pair in found for file in pair)]
    )
    training, validation = (Split(part, pairs.fingerprint(part)) for part in pairs.hold_out(found, settings.validation))
    if settings.boxes:
        training = replace(training, boxes=read_boxes(settings.boxes, images, [pair.image for pair in training.pairs]))
    run = asdict(settings) | {
        "version": __version__,
        "weights": settings.weights and sha256(settings.weights),
        "backbone": settings.backbone and settings.backbone.name,
        "boxes": settings.boxes and sha256(settings.boxes),
        "data": [training.fingerprint, validation.fingerprint],
    }
    workspace = Workspace(output, run, overwrite)
    with workspace.claimed():
        counts = len(training.pairs), len(validation.pairs)
        logger.info("Training %s on %d images, with %d held out: %s", settings.model, *counts, hardware)
        job = Job(settings, hardware, training, validation, cache or workspace.folder, progress)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(settings.seed)
                return Loop(_TASKS[settings.model](job), workspace).run()
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                "PyTorch ran out of GPU memory. Lower --batch and raise --accumulate, or lower --size."
            ) from error


def _check_output(output: Path, inputs: list[Path | None]) -> None:
    if output.is_dir():
        raise InputError(f"{output} is a folder; expected a file's name, such as {output / 'my.safetensors'}.")
    check_spares_inputs([output], filter(None, inputs))
