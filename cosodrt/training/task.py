"""What the loop needs to know about a model."""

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
from cosodrt.training.cache import Shelf
from cosodrt.training.hardware import Batch, Hardware, in_order
from cosodrt.training.pairs import Pair, Progress, read_each
from cosodrt.training.settings import Settings
from cosodrt.training.views import NativeViews, Views

Module = TypeVar("Module", bound=nn.Module)
Scores = dict[str, float]


@dataclass(frozen=True)
class Split:
    pairs: list[Pair]
    fingerprint: str
    boxes: Sequence[Boxes | None] = ()
    """One entry for each pair, if the run has boxes."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    hardware: Hardware
    training: Split
    validation: Split
    cache: Path
    progress: Progress

    def place(self, module: Module) -> Module:
        return module.to(self.hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def views(self, split: Split, kind: type[Views], seed: int | None) -> Views | NativeViews:
        """This reads every file of the split, so that a bad one stops the run before its first step."""
        if self.settings.picture_size:
            return kind(self.shelf(split), seed)
        bit_depth = self.settings.bit_depth
        for _ in read_each(split.pairs, lambda pair: pair.read(bit_depth=bit_depth), self.progress):
            pass
        return NativeViews(split.pairs, seed, bit_depth)

    def shelf(self, split: Split) -> Shelf:
        size, bit_depth = self.settings.picture_size, self.settings.bit_depth
        pictures = read_each(split.pairs, lambda pair: pair.read(size, bit_depth), self.progress)
        return Shelf(self.cache, "pictures", split.fingerprint, size, bit_depth).fill(len(split.pairs), pictures)


class Task(ABC):
    """A network with its data, loss and schedule."""

    network: nn.Module
    """What is trained and saved."""
    views: Views | NativeViews
    held_out: Views | NativeViews
    """Set only if the job has validation pairs."""
    kept_views = 0
    """Epochs take this many views of a picture in turn; with 0, each takes a new one."""
    gradient_limit = float("inf")

    def __init__(self, job: Job) -> None:
        self.job, self.hardware = job, job.hardware
        self.rate = job.settings.rate or job.settings.defaults.rate
        self.batch = job.settings.batch or job.settings.defaults.batch

    @abstractmethod
    def optimiser(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def rate_factor(self, step: int, steps: int) -> float: ...

    @abstractmethod
    def loss(self, batch: Batch, random: Generator) -> Tensor:
        """One value for each image."""

    @abstractmethod
    def saliency(self, batch: Batch) -> Tensor:
        """N×H×W logits for held-out images, each taken on its own."""

    def begin_epoch(self) -> None:
        self.network.train()

    def restarts(self, step: int, steps: int) -> bool:
        """Whether the optimiser forgets its moments before this step."""
        return False

    def held_out_batches(self, views: Views | NativeViews, view: int = 0) -> Iterator[Batch]:
        with self.job.progress("Validating", len(views)) as advance:
            for batch in self.hardware.batches(views, in_order(len(views), self.batch, view)):
                yield batch
                advance(len(batch.keys))

    def validate(self) -> Scores:
        batches = self.held_out_batches(self.held_out)
        mean = metrics.mean(each for batch in batches for each in score(self.saliency(batch), batch.masks[:, 0]))
        return {"s": mean.s, "max_f": mean.max_f, "mae": mean.mae, "ber": mean.ber}


def score(logits: Tensor, masks: Tensor) -> Iterable[metrics.Scores]:
    maps = np.rint(255 * logits.float().sigmoid().nan_to_num().cpu().numpy()).astype(np.uint8)
    return map(metrics.score, maps, losses.binary(masks).bool().cpu().numpy())
