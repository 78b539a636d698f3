"""Small heads on frozen backbones."""

import math
from abc import abstractmethod
from pathlib import Path

import torch
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt.io.files import sha256
from cosodrt.models import registry, weights
from cosodrt.models.checkpoints import State, load_strictly
from cosodrt.models.coegnet.slim_head import SlimHead
from cosodrt.models.vgg import read_vgg16
from cosodrt.training import imagenet, losses
from cosodrt.training.features import Features
from cosodrt.training.hardware import Batch
from cosodrt.training.scenes import Scenes
from cosodrt.training.task import Job, Split, Task

_WARM_UP = 100
_CPU_VIEWS = 2
_FINE_TUNING = 0.25  # of the default rate


class HeadTask(Task):
    head: type[nn.Module]
    views: Scenes
    fewest_views = 1
    gradient_limit = 1.0

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, model = job.settings, registry.find(job.settings.model)
        assert model.backbone is not None
        if settings.weights:
            state = weights.read_state(settings.weights, model.weights)
            self.network = job.place(self.read_head(state, settings.weights))
            self.rate = settings.rate or _FINE_TUNING * self.rate
        else:
            self.network = job.place(self.head())
        file = imagenet.locate(model.backbone, settings)
        self._backbone, self._backbone_hash = job.place(self.read_backbone(file)), sha256(file)

        views = (0 if job.hardware.on_gpu else _CPU_VIEWS) if settings.views is None else settings.views
        self.kept_views = views and max(views, self.fewest_views)
        self.views = Scenes(job.shelf(job.training), settings.seed)
        if job.validation.pairs:
            self.held_out_features = self.features_of(job.validation, None)
            self.held_out = self.held_out_features.views
        self.features = self.features_of(job.training, settings.seed, self.kept_views)

    @abstractmethod
    def read_backbone(self, file: Path) -> nn.Module: ...

    def read_head(self, state: State, file: Path) -> nn.Module:
        return load_strictly(self.head, state, file, f"a {self.job.settings.model} head")

    def features_of(self, split: Split, seed: int | None, views: int = 1) -> Features:
        features = Features(self._backbone, Scenes(self.job.shelf(split), seed), self.hardware)
        features.keep(min(views, self.kept_views), self._backbone_hash, self.job.progress)
        return features

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.network.parameters(), self.rate, weight_decay=0.02, fused=True)

    def rate_factor(self, step: int, steps: int) -> float:
        warm_up = min(_WARM_UP, math.ceil(steps / 10))
        return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2


class SlimTask(HeadTask):
    """The prior marks every object of a scene, since the group's attention can only take away from it."""

    head = SlimHead

    def read_backbone(self, file: Path) -> nn.Module:
        return read_vgg16(file)

    def _logits(self, batch: Batch, features: Features) -> Tensor:
        taps, mixed = features(batch), self.hardware.mixes_wide_kernels(batch)
        with self.hardware.autocast(mixed):
            return self.network(features.normalise(batch.image), taps if mixed else [x.float() for x in taps])

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        return losses.region_loss(self._logits(batch, self.features), batch.union)

    def saliency(self, batch: Batch) -> Tensor:
        return self._logits(batch, self.held_out_features)
