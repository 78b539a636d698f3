"""The interface between the training loop and a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt.evaluation import metrics
from cosodrt.training import losses
from cosodrt.training.boxes import Boxes
from cosodrt.training.cache import ArrayCache
from cosodrt.training.hardware import Batch, Hardware, in_order
from cosodrt.training.pairs import Pair, Progress, read_each
from cosodrt.training.settings import Settings
from cosodrt.training.views import MirroredViews, NativeViews, Views

Module = TypeVar("Module", bound=nn.Module)
EpochScores = dict[str, float]
"""The loss and the validation scores of one epoch, by name."""


@dataclass(frozen=True)
class Split:
    """The pairs for training, or those for validation."""

    pairs: list[Pair]
    fingerprint: str
    """The hash of the pairs' contents."""
    boxes: Sequence[Boxes | None] = ()
    """The boxes of each pair, if the run has boxes."""


@dataclass(frozen=True)
class Job:
    """Everything that a run gives to its task."""

    settings: Settings
    hardware: Hardware
    training: Split
    validation: Split
    cache_folder: Path
    """The folder for the downscaled samples and their features."""
    progress: Progress

    def to_device(self, module: Module) -> Module:
        """Move a module to the training device, in channels-last layout, and return it."""
        return module.to(self.hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def mirrored_views(self, split: Split, seed: int | None) -> Views | NativeViews:
        """Return views of a split that are mirrored at random, or that are left as they are if `seed` is None.

        Every file is read now, so that a bad one stops the run before its first step.
        """
        if self.settings.sample_size:
            return MirroredViews(self.cached_samples(split), seed)
        bit_depth = self.settings.bit_depth
        for _ in read_each(split.pairs, lambda pair: pair.read(bit_depth=bit_depth), self.progress):
            pass
        return NativeViews(split.pairs, seed, bit_depth)

    def cached_samples(self, split: Split) -> ArrayCache:
        """Return a split's samples at the training size. Their files are read unless the cache already has them."""
        size, bit_depth = self.settings.sample_size, self.settings.bit_depth
        samples = read_each(split.pairs, lambda pair: pair.read(size, bit_depth), self.progress)
        return ArrayCache(self.cache_folder, "samples", split.fingerprint, size, bit_depth).fill(
            len(split.pairs), samples
        )


class Task(ABC):
    """A network with its data, loss and schedule. Each trainable model has a subclass."""

    network: nn.Module
    """The module that is trained and saved."""
    views: Views | NativeViews
    validation_views: Views | NativeViews
    """This is set only if the job has validation pairs."""
    cached_views = 0
    """The number of views of each sample that the epochs take in turn. With 0, every epoch has a new view."""
    max_gradient_norm = float("inf")

    def __init__(self, job: Job) -> None:
        self.job, self.hardware = job, job.hardware
        self.rate = job.settings.rate or job.settings.defaults.rate
        self.batch = job.settings.batch or job.settings.defaults.batch

    @abstractmethod
    def optimiser(self) -> torch.optim.Optimizer:
        """Return a new optimiser for the network, at the highest learning rate."""

    @abstractmethod
    def rate_factor(self, step: int, steps: int) -> float:
        """Return the factor by which the learning rate is multiplied at `step`, in a run of `steps` steps."""

    @abstractmethod
    def loss(self, batch: Batch, random: Generator) -> Tensor:
        """Return the loss of each image in the batch. All random choices must come from `random`."""

    @abstractmethod
    def saliency(self, batch: Batch) -> Tensor:
        """Return the N×H×W logits for a batch of validation images, without treating them as a group."""

    def set_training_mode(self) -> None:
        """Switch the network from evaluation to training."""
        self.network.train()

    def resets_optimiser(self, step: int, steps: int) -> bool:
        """Return whether the optimiser discards its moments before `step`, in a run of `steps` steps."""
        return False

    def validation_batches(self, views: Views | NativeViews, view: int = 0) -> Iterator[Batch]:
        """Yield the view with this number of every sample in `views`, in batches, and report the progress."""
        with self.job.progress("Validating", len(views)) as advance:
            for batch in self.hardware.batches(views, in_order(len(views), self.batch, view)):
                yield batch
                advance(len(batch.keys))

    def validate(self) -> EpochScores:
        """Return the network's mean scores on the validation images."""
        batches = self.validation_batches(self.validation_views)
        mean = metrics.mean(each for batch in batches for each in score_logits(self.saliency(batch), batch.masks[:, 0]))
        return {"s": mean.s, "max_f": mean.max_f, "mae": mean.mae, "ber": mean.ber}


def score_logits(logits: Tensor, masks: Tensor) -> Iterable[metrics.Scores]:
    """Return the metrics of each of N×H×W logits against its mask, after rounding to an 8-bit map."""
    maps = np.rint(255 * logits.float().sigmoid().nan_to_num().cpu().numpy()).astype(np.uint8)
    return map(metrics.score, maps, losses.binary(masks).bool().cpu().numpy())
