"""A training run, from folders of images and masks to a file of weights."""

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
from cosodrt.training.task import EpochScores, Job, Split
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
) -> list[EpochScores]:
    """Train a model, or resume a run with the same settings and data that was stopped.

    Args:
        settings: The model, and the options that determine its weights.
        images: A folder of images, which may have subfolders.
        masks: A folder that has a mask with the same stem at the same place for each image.
        output: The safetensors file to write. It is replaced after each epoch.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The precision of the arithmetic: "auto", "bf16", "fp16" or "fp32".
        cache: A folder that keeps the downscaled images and the features for later runs. Without one, they are deleted
            when the run ends.
        overwrite: Whether to replace an existing `output`, or an unfinished run with other settings or data.
        progress: Opens a progress display for each phase of the run. By default, nothing is shown.

    Returns:
        The loss and the validation scores of each epoch, by name.

    Raises:
        InputError: A file is missing or damaged, or `output` may not be replaced.
        DeviceError: The device is not available, or has too little memory.
        NumericalError: The loss or the weights are no longer finite. What was saved before is kept.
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
    description = asdict(settings) | {
        "version": __version__,
        "weights": settings.weights and sha256(settings.weights),
        "backbone": settings.backbone and settings.backbone.name,
        "boxes": settings.boxes and sha256(settings.boxes),
        "data": [training.fingerprint, validation.fingerprint],
    }
    workspace = Workspace(output, description, overwrite)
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
