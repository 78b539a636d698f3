"""The head of `coeg-dino`, which learns to mark the objects that follow a group's axis and no others."""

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
from cosodrt.models import registry
from cosodrt.models.checkpoints import State
from cosodrt.models.coeg_dino.backbone import read_backbone
from cosodrt.models.coeg_dino.head import GroupHead, HeadFeatures, with_neighbours
from cosodrt.models.coeg_dino.weights import head_from_state
from cosodrt.runtime.stages import EMPTY_SHARE, LONE_ATTENTION
from cosodrt.training import classifier as naming
from cosodrt.training import groups, losses
from cosodrt.training.boxes import Boxes
from cosodrt.training.features import Features
from cosodrt.training.hardware import Batch, in_order
from cosodrt.training.heads import HeadTask
from cosodrt.training.pseudo_labels import Lesson, Scene, draw_lesson, misnamed
from cosodrt.training.task import Job, Scores, score

_LONE = 0.1  # the share of the scenes that are a group of one
_CENTRE_IMAGES = 1024
_LAST = slice(-1, None)


def _cover(batch: Batch, last: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(batch.masks, (last.shape[2], last.shape[3]))


class GroupTask(HeadTask):
    network: GroupHead
    head = GroupHead
    fewest_views = 2  # the first shows its picture alone

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.network.classifier.requires_grad_(False)
        if not job.settings.weights:
            some = self._alone(self.features, min(len(self.views), _CENTRE_IMAGES))
            self.network.centre.copy_(torch.cat([last.mean((2, 3)) for _, last in some]).mean(0))
        if job.training.boxes:
            self._learn_names(job.training.boxes)
        self.objects = self._objects(self.features)
        if job.validation.pairs:
            self.composed_features = self.features_of(job.validation, 0, 2)
            self.held_out_objects = self._objects(self.composed_features)

    def read_backbone(self, file: Path) -> nn.Module:
        assert self.job.settings.picture_size is not None
        return read_backbone(file, self.job.settings.picture_size)

    def read_head(self, state: State, file: Path) -> nn.Module:
        return head_from_state(state, file)

    def _alone(self, features: Features, count: int) -> Iterator[tuple[Batch, Tensor]]:
        """The first pictures, each on its own, with the backbone's last tap."""
        with self.job.progress("Comparing objects", count) as advance:
            for batch in self.hardware.batches(features.views, in_order(count, self.batch)):
                yield batch, features(batch, _LAST)[0].float()
                advance(len(batch.keys))

    def _learn_names(self, boxes: Sequence[Boxes | None]) -> None:
        labelled = {index: each for index, each in enumerate(boxes) if each is not None}
        random, steps = np.random.default_rng(self.job.settings.seed), naming.steps_for(len(labelled))
        order = itertools.chain.from_iterable(random.permutation(list(labelled)).tolist() for _ in itertools.count())
        plan = [[(0, index) for index in itertools.islice(order, naming.BATCH)] for _ in range(steps)]

        places, device = functools.cache(self.views.places), self.hardware.device

        def examples(batch: Batch) -> naming.Examples:
            last, indices = self.features(batch, _LAST)[0].float(), [index for _, index in batch.keys]
            return naming.Examples(
                with_neighbours(self.network.appearance(last)).flatten(1, 2),
                torch.from_numpy(np.stack([places(index, last.shape[2:]) for index in indices]))
                .to(device)
                .flatten(1, 2),
                _cover(batch, last)[:, 0].flatten(1),
                naming.padded([labelled[index] for index in indices]).to(device),
            )

        batches, importance = (
            map(examples, self.hardware.batches(self.views, plan)),
            naming.kind_weights(labelled.values()),
        )
        with self.job.progress("Learning kinds", steps) as advance:
            naming.teach(self.network, batches, steps, importance.to(device), random, advance)

    def _objects(self, features: Features) -> groups.Objects:
        grouping = registry.find(self.job.settings.model).grouping
        assert grouping is not None
        own = (
            (F.normalize(self.network.describe(last), dim=3).flatten(1, 2), _cover(batch, last)[:, 0].flatten(1))
            for batch, last in self._alone(features, len(features.views))
        )
        return groups.Objects(own, grouping.rounds)

    def _lesson(self, batch: Batch, scene: Scene, summary: HeadFeatures, random: Generator) -> Lesson:
        with torch.autocast(self.hardware.device.type, enabled=False):
            lesson = draw_lesson(scene, self.objects, random)
        lone = torch.from_numpy(random.random(len(batch.keys)) < _LONE).to(self.hardware.device).view(-1, 1, 1)
        return Lesson(
            lesson.axis * ~lone[:, 0],
            torch.where(lone, _lone_attention(summary), lesson.attention),
            torch.where(lone, batch.union, lesson.target),
            torch.where(lone, 1, lesson.known),
        )

    def _forward(
        self, batch: Batch, features: Features, pictures: groups.Objects, random: Generator
    ) -> tuple[Tensor, Tensor, Lesson]:
        """The map's logits, the probe's loss, and the lesson."""
        taps = features(batch)
        summary = self.network.encode(taps)
        objects = pictures.embeddings[torch.tensor(list(map(features.views.sources, batch.keys)))]
        scene = Scene(batch.masks, _cover(batch, taps[-1]), F.normalize(summary.descriptors.float(), dim=3), objects)
        lesson = self._lesson(batch, scene, summary, random)
        image = features.normalise(batch.image)
        shown = misnamed(scene.descriptors, random) if self.network.training else scene.descriptors
        logits = self.network(image, summary.context, lesson.attention, shown, lesson.axis)
        probe = self.network.probe(taps[-1]).squeeze(1)
        return logits, losses.region_loss(probe, scene.cover.sum(1).clamp(max=1)), lesson

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        logits, probe, lesson = self._forward(batch, self.features, self.objects, random)
        return losses.region_loss(logits, lesson.target, lesson.known) + probe

    def saliency(self, batch: Batch) -> Tensor:
        features = self.held_out_features
        summary = self.network.encode(features(batch))
        descriptors, image = F.normalize(summary.descriptors, dim=3), features.normalise(batch.image)
        return self.network(image, summary.context, _lone_attention(summary), descriptors, 0 * descriptors[:, 0, 0])

    def validate(self) -> Scores:
        """Adds scores on scenes of the held-out images, in groups of training images."""
        members: list[metrics.Scores] = []
        emptied: list[bool] = []
        for batch in self.held_out_batches(self.composed_features.views, 1):
            random = np.random.default_rng(batch.keys[0])
            logits, _, lesson = self._forward(batch, self.composed_features, self.held_out_objects, random)
            present = losses.binary(lesson.target).mean((1, 2)) >= EMPTY_SHARE
            judged = lesson.known.mean((1, 2)) > 1 - EMPTY_SHARE
            members += score(logits.where(lesson.known > 0, -99)[present], lesson.target[present])
            emptied += ((logits > 0).float().mean((1, 2)) < EMPTY_SHARE)[judged & ~present].tolist()
        scores = super().validate()
        if members:
            scores["group_s"] = metrics.mean(members).s
        if emptied:
            scores["strangers_emptied"] = float(np.mean(emptied))
        return scores


def _lone_attention(summary: HeadFeatures) -> Tensor:
    return LONE_ATTENTION * summary.probe.detach().float().sigmoid()
