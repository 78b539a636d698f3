"""Training of the head of `coeg-dino`, which learns to mark the objects that follow a group's axis and no others."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt.evaluation import metrics
from cosodrt.models.checkpoints import State
from cosodrt.models.coeg_dino.backbone import read_backbone
from cosodrt.models.coeg_dino.head import GroupHead, HeadFeatures, with_neighbours
from cosodrt.models.coeg_dino.weights import head_from_state
from cosodrt.runtime.presence import EMPTY_SHARE
from cosodrt.runtime.stages import LONE_ATTENTION
from cosodrt.training import classifier, losses
from cosodrt.training.boxes import Boxes
from cosodrt.training.features import BackboneFeatures
from cosodrt.training.groups import ObjectBank
from cosodrt.training.hardware import Batch, in_order
from cosodrt.training.heads import HeadTask
from cosodrt.training.pseudo_labels import PseudoLabeller, PseudoLabels, SceneBatch
from cosodrt.training.task import EpochScores, Job, score_logits

_SINGLE_IMAGE_PROBABILITY = 0.1
"""The probability that a scene is treated as a group of one image, in which every object is a target."""
_SAMPLES_FOR_CENTRE = 1024
"""The number of samples over which the mean token is taken."""
_LAST_FEATURE_MAP = slice(-1, None)


def _coverage(batch: Batch, feature_map: Tensor) -> Tensor:
    """Return the N×M×h×w share of each token that each of the batch's masks covers."""
    return F.adaptive_avg_pool2d(batch.masks, (feature_map.shape[2], feature_map.shape[3]))


def _single_image_attention(encoded: HeadFeatures) -> Tensor:
    """Return the attention that the runtime gives to an image without a group."""
    return LONE_ATTENTION * encoded.probe.detach().float().sigmoid()


class GroupTask(HeadTask):
    """Trains the head on pseudo-labels. If the job has boxes, the classifier is trained first, and then stays fixed."""

    network: GroupHead
    head = GroupHead
    min_cached_views = 2
    """View 0 shows its sample alone, so a second view is needed for any scene to have several objects."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.network.classifier.requires_grad_(False)
        if not job.settings.weights:
            batches = self._plain_batches(self.features, min(len(self.views), _SAMPLES_FOR_CENTRE))
            self.network.centre.copy_(torch.cat([last.mean((2, 3)) for _, last in batches]).mean(0))
        if job.training.boxes:
            self._fit_classifier(job.training.boxes)
        self.objects = self._object_bank(self.features)
        self.labeller = PseudoLabeller(self.objects)
        if job.validation.pairs:
            self.validation_scene_features = self.features_of(job.validation, seed=0, views=2)
            self.validation_objects = self._object_bank(self.validation_scene_features)

    def read_backbone(self, file: Path) -> nn.Module:
        settings = self.job.settings
        assert settings.sample_size is not None
        if settings.token_stride:
            self.network.token_stride.fill_(settings.token_stride)
        return read_backbone(file, self.network.grid(settings.sample_size))

    def read_head(self, state: State, file: Path) -> nn.Module:
        return head_from_state(state, file)

    def _plain_batches(self, features: BackboneFeatures, count: int) -> Iterator[tuple[Batch, Tensor]]:
        """Yield the first `count` samples, each without other objects, and the backbone's last feature map for them."""
        with self.job.progress("Describing objects", count) as advance:
            for batch in self.hardware.batches(features.views, in_order(count, self.batch)):
                yield batch, features(batch, _LAST_FEATURE_MAP)[0].float()
                advance(len(batch.keys))

    def _fit_classifier(self, boxes: Sequence[Boxes | None]) -> None:
        labelled = {index: each for index, each in enumerate(boxes) if each is not None}
        random, steps = np.random.default_rng(self.job.settings.seed), classifier.step_count(len(labelled))
        order = itertools.chain.from_iterable(random.permutation(list(labelled)).tolist() for _ in itertools.count())
        plan = [[(0, index) for index in itertools.islice(order, classifier.BATCH)] for _ in range(steps)]
        token_positions, device = functools.cache(self.views.token_positions), self.hardware.device

        def with_boxes(batch: Batch) -> classifier.BoxBatch:
            last, indices = self.features(batch, _LAST_FEATURE_MAP)[0].float(), [index for _, index in batch.keys]
            positions = np.stack([token_positions(index, last.shape[2:]) for index in indices])
            return classifier.BoxBatch(
                with_neighbours(self.network.appearance(last)).flatten(1, 2),
                torch.from_numpy(positions).to(device).flatten(1, 2),
                _coverage(batch, last)[:, 0].flatten(1),
                classifier.pad_boxes([labelled[index] for index in indices]).to(device),
            )

        batches = map(with_boxes, self.hardware.batches(self.views, plan))
        weights = classifier.class_weights(labelled.values()).to(device)
        with self.job.progress("Training the classifier", steps) as advance:
            classifier.fit(self.network, batches, steps, weights, random, advance)

    def _object_bank(self, features: BackboneFeatures) -> ObjectBank:
        batches = (
            (F.normalize(self.network.describe(last), dim=3).flatten(1, 2), _coverage(batch, last)[:, 0].flatten(1))
            for batch, last in self._plain_batches(features, len(features.views))
        )
        return ObjectBank(batches)

    def _label(self, batch: Batch, scenes: SceneBatch, encoded: HeadFeatures, random: Generator) -> PseudoLabels:
        """Label the scenes in random groups, and then turn a few of them into groups of one image."""
        with torch.autocast(self.hardware.device.type, enabled=False):
            labels = self.labeller.label(scenes, random)
        drawn = random.random(len(batch.keys)) < _SINGLE_IMAGE_PROBABILITY
        single = torch.from_numpy(drawn).to(self.hardware.device).view(-1, 1, 1)
        return PseudoLabels(
            labels.axis * ~single[:, 0],
            torch.where(single, _single_image_attention(encoded), labels.attention),
            torch.where(single, batch.union, labels.target),
            torch.where(single, 1, labels.certainty),
        )

    def _forward(
        self, batch: Batch, features: BackboneFeatures, objects: ObjectBank, random: Generator
    ) -> tuple[Tensor, Tensor, PseudoLabels]:
        """Run the head on scenes in random groups. `features` and `objects` are those of the batch's split.

        Returns:
            The logits of the maps, each scene's loss for the saliency probe, and the pseudo-labels.
        """
        feature_maps = features(batch)
        encoded = self.network.encode(feature_maps)
        embeddings = objects.embeddings[torch.tensor(list(map(features.views.sample_indices, batch.keys)))]
        descriptors = F.normalize(encoded.descriptors.float(), dim=3)
        scenes = SceneBatch(batch.masks, _coverage(batch, feature_maps[-1]), descriptors, embeddings)
        labels = self._label(batch, scenes, encoded, random)
        image = features.normalise(batch.image)
        if self.network.training:
            descriptors = self.labeller.add_class_noise(descriptors, random)
        logits = self.network(image, encoded.context, labels.attention, descriptors, labels.axis)
        probe = self.network.probe(feature_maps[-1]).squeeze(1)
        return logits, losses.region_loss(probe, scenes.coverage.sum(1).clamp(max=1)), labels

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        logits, probe_loss, labels = self._forward(batch, self.features, self.objects, random)
        return losses.region_loss(logits, labels.target, labels.certainty) + probe_loss

    def saliency(self, batch: Batch) -> Tensor:
        features = self.validation_features
        encoded = self.network.encode(features(batch))
        descriptors, image = F.normalize(encoded.descriptors, dim=3), features.normalise(batch.image)
        no_axis = 0 * descriptors[:, 0, 0]
        return self.network(image, encoded.context, _single_image_attention(encoded), descriptors, no_axis)

    def validate(self) -> EpochScores:
        """Add two scores for scenes of the validation samples, which are put in groups of training objects.

        `group_s` is the S-measure of the scenes that have a target. `strangers_emptied` is the share of the
        distractors whose map is empty. Each is left out if there is no such scene.
        """
        with_target: list[metrics.Scores] = []
        emptied: list[bool] = []
        features = self.validation_scene_features
        for batch in self.validation_batches(features.views, view=1):
            random = np.random.default_rng(batch.keys[0])
            logits, _, labels = self._forward(batch, features, self.validation_objects, random)
            has_target = losses.binary(labels.target).mean((1, 2)) >= EMPTY_SHARE
            certain = labels.certainty.mean((1, 2)) > 1 - EMPTY_SHARE
            with_target += score_logits(logits.where(labels.certainty > 0, -99)[has_target], labels.target[has_target])
            emptied += ((logits > 0).float().mean((1, 2)) < EMPTY_SHARE)[certain & ~has_target].tolist()
        scores = super().validate()
        if with_target:
            scores["group_s"] = metrics.mean(with_target).s
        if emptied:
            scores["strangers_emptied"] = float(np.mean(emptied))
        return scores
