"""One run, from folders of images and masks to a file of weights."""

import logging
import pkgutil
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import torch

from cosodrt import __version__
from cosodrt.errors import DeviceError, InputError
from cosodrt.io.files import sha256
from cosodrt.io.ownership import check_spares_inputs
from cosodrt.system.resources import limit_library_threads
from cosodrt.training import pairs
from cosodrt.training.boxes import read_boxes
from cosodrt.training.hardware import Hardware
from cosodrt.training.loop import Loop
from cosodrt.training.settings import Settings
from cosodrt.training.task import Job, Scores, Split
from cosodrt.training.workspace import Workspace

logger = logging.getLogger(__name__)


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

    Downscaled images and features go to `cache` and stay there. Without one they go when the run is done.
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
                return Loop(pkgutil.resolve_name(settings.defaults.task)(job), workspace).run()
        except torch.OutOfMemoryError as error:
            raise DeviceError(
                "PyTorch ran out of GPU memory. Lower --batch and raise --accumulate, or lower --size."
            ) from error


def _check_output(output: Path, inputs: list[Path | None]) -> None:
    if output.is_dir():
        raise InputError(f"{output} is a folder; expected a file's name, such as {output / 'my.safetensors'}.")
    check_spares_inputs([output], filter(None, inputs))
