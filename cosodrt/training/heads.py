"""Training of small heads on frozen backbones."""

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
from cosodrt.training.features import BackboneFeatures
from cosodrt.training.hardware import Batch
from cosodrt.training.scenes import SceneViews
from cosodrt.training.task import Job, Split, Task

_WARM_UP_STEPS = 100
_CPU_VIEWS = 2
"""The number of views whose features are cached by default on a CPU, where the backbone would be most of the work."""
_FINE_TUNING_FACTOR = 0.25
"""The default learning rate is multiplied by this when a run starts from trained weights."""


class HeadTask(Task):
    """Trains a head on scenes, with AdamW, a warm-up and a cosine schedule. A subclass adds the networks and loss."""

    head: type[nn.Module]
    """The class of the head, which is built without arguments."""
    views: SceneViews
    min_cached_views = 1
    max_gradient_norm = 1.0

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings, model = job.settings, registry.find(job.settings.model)
        assert model.backbone is not None
        if settings.weights:
            state = weights.read_state(settings.weights, model.weights)
            self.network = job.to_device(self.read_head(state, settings.weights))
            self.rate = settings.rate or _FINE_TUNING_FACTOR * self.rate
        else:
            self.network = job.to_device(self.head())
        file = imagenet.locate(model.backbone, settings)
        self._backbone, self._backbone_hash = job.to_device(self.read_backbone(file)), sha256(file)

        views = (0 if job.hardware.on_gpu else _CPU_VIEWS) if settings.views is None else settings.views
        self.cached_views = views and max(views, self.min_cached_views)
        self.views = SceneViews(job.cached_samples(job.training), settings.seed)
        if job.validation.pairs:
            self.validation_features = self.features_of(job.validation, None)
            self.validation_views = self.validation_features.views
        self.features = self.features_of(job.training, settings.seed, self.cached_views)

    @abstractmethod
    def read_backbone(self, file: Path) -> nn.Module:
        """Return the frozen backbone, with the weights in `file`."""

    def read_head(self, state: State, file: Path) -> nn.Module:
        """Return a head with the tensors in `state`. Error messages name `file` as their origin."""
        return load_strictly(self.head, state, file, f"a {self.job.settings.model} head")

    def features_of(self, split: Split, seed: int | None, views: int = 1) -> BackboneFeatures:
        """Return the backbone's features for scenes of a split.

        Args:
            split: The training or the validation pairs.
            seed: Determines the scenes. With None, each sample is shown as it is.
            views: The number of views to cache, if this run caches that many.
        """
        features = BackboneFeatures(self._backbone, SceneViews(self.job.cached_samples(split), seed), self.hardware)
        features.fill_cache(min(views, self.cached_views), self._backbone_hash, self.job.progress)
        return features

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.network.parameters(), self.rate, weight_decay=0.02, fused=True)

    def rate_factor(self, step: int, steps: int) -> float:
        warm_up = min(_WARM_UP_STEPS, math.ceil(steps / 10))
        return min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2


class SlimTask(HeadTask):
    """Trains the saliency head of `coegnet-slim`.

    It learns to mark every object of a scene, because the group's attention can only remove objects from its map.
    """

    head = SlimHead

    def read_backbone(self, file: Path) -> nn.Module:
        return read_vgg16(file)

    def _logits(self, batch: Batch, features: BackboneFeatures) -> Tensor:
        feature_maps, mixed = features(batch), self.hardware.can_autocast_wide_kernels(batch)
        if not mixed:
            feature_maps = [feature_map.float() for feature_map in feature_maps]
        with self.hardware.autocast(mixed):
            return self.network(features.normalise(batch.image), feature_maps)

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        return losses.region_loss(self._logits(batch, self.features), batch.union)

    def saliency(self, batch: Batch) -> Tensor:
        return self._logits(batch, self.validation_features)
