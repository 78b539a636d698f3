"""The head of `coeg-dino`, which learns to mark the objects that follow a group's axis and no others."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt import catalog
from cosodrt.evaluation import metrics
from cosodrt.models import weights
from cosodrt.models.group_head import GroupHead, Summary
from cosodrt.runtime.stages import EMPTY_SHARE, LONE_ATTENTION
from cosodrt.training import groups, losses
from cosodrt.training.features import Features
from cosodrt.training.hardware import Batch, in_order
from cosodrt.training.heads import HeadTask
from cosodrt.training.task import Job, Scores, score
from cosodrt.training.views import ComposedViews

_LONE, _STRANGER = 0.12, 0.1  # shares of the samples; the rest are members of their group
_TRIES = 3
_LEANING = 0.6  # the most of the other object, or of the background, that is mixed into an axis

# Each pair is (yes, no), and what lies between carries no loss.
_MEMBER, _NO_MEMBER = 0.38, 0.3  # an object's cosine with the axis
_RIVAL, _NO_RIVAL = 0.9, 0.78  # that cosine as a share of the best in its image
_FOREIGN, _NOT_FOREIGN = 0.3, 0.22  # how much better a token fits some other kind of object than the axis
_CENTRE_IMAGES = 1024


class Lesson(NamedTuple):
    attention: Tensor
    target: Tensor
    known: Tensor
    """N×H×W weights of the target's pixels."""


class GroupTask(HeadTask):
    network: GroupHead
    head = GroupHead
    kind = ComposedViews

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not job.settings.weights:
            tokens = [last.mean((2, 3)) for _, last in self._last_taps(min(len(self.views), _CENTRE_IMAGES))]
            self.network.centre.copy_(torch.cat(tokens).mean(0))
        grouping = catalog.find(job.settings.model).grouping
        assert grouping is not None
        own = (
            (self._descriptors(last), self._cover(batch, last)[:, 0])
            for batch, last in self._last_taps(len(self.views))
        )
        self.objects = groups.Objects(own, grouping.rounds)
        if job.validation.pairs:
            self.composed_features = self.features_of(job.validation, 0)

    def read_backbone(self, file: Path) -> nn.Module:
        assert self.job.settings.picture_size is not None
        return weights.read_dino(file, self.job.settings.picture_size)

    def _last_taps(self, count: int) -> Iterator[tuple[Batch, Tensor]]:
        with self.job.progress("Comparing objects", count) as advance:
            for batch in self.hardware.batches(self.views, in_order(count, self.batch)):
                yield batch, self.features(batch)[-1].float()
                advance(len(batch.keys))

    def _descriptors(self, last: Tensor) -> Tensor:
        """N×T×C, as the runtime has them."""
        return F.normalize(last.flatten(2).mT - self.network.centre, dim=2)

    @staticmethod
    def _cover(batch: Batch, last: Tensor) -> Tensor:
        """N×M×T: how much of each token each mask covers."""
        return F.adaptive_avg_pool2d(batch.masks, (last.shape[2], last.shape[3])).flatten(2)

    def _draw_axes(self, descriptors: Tensor, cover: Tensor, strangers: np.ndarray, random: Generator) -> Tensor:
        """For each image, a group's axis that one of its objects follows, or for a stranger, none."""
        count, device = len(cover), cover.device
        rows, absent = torch.arange(count, device=device), torch.from_numpy(strangers).to(device)
        chosen = (torch.from_numpy(random.random(count) < 0.4).to(device) & (cover[:, 1].sum(1) > 1)).long()
        near = groups.embed(descriptors, cover)[rows, chosen]
        tokens = groups.sample_tokens(descriptors, cover[rows, chosen])
        axes, settled = torch.zeros_like(near), torch.zeros_like(absent)
        for _ in range(_TRIES):
            axes = torch.where(settled[:, None], axes, self.objects.draw_axes(tokens, strangers, random))
            cosines = (near * axes).sum(1)
            settled = torch.where(absent, cosines < _NO_MEMBER, cosines > _MEMBER)

        # A random partner is seldom a look-alike, so the axis is made to lean towards it, or to the scene.
        rest = torch.stack([cover[rows, 1 - chosen], (1 - cover.sum(1)).clamp(min=0)], 1)
        leaning = _LEANING * random.uniform((-0.4, -1.5), 1, (count, 1, 2)).clip(min=0)
        towards = torch.from_numpy(leaning).to(near) @ groups.embed(descriptors, rest)
        return F.normalize(axes + towards.squeeze(1) * ~absent[:, None], dim=1)

    @torch.no_grad()
    def lesson(self, batch: Batch, last: Tensor, summary: Summary, random: Generator) -> Lesson:
        """Put each image in a group, and say what its map should be there."""
        with torch.autocast(last.device.type, enabled=False):
            descriptors, cover = self._descriptors(last.float()), self._cover(batch, last)
            draw = random.random(len(cover))
            axes = self._draw_axes(descriptors, cover, draw > 1 - _STRANGER, random).unsqueeze(2)
            cosines = (groups.embed(descriptors, cover) @ axes).unsqueeze(3)
            attention = (descriptors @ axes).view_as(summary.probe)
            fit = (descriptors @ self.objects.kinds.T).amax(2).view_as(attention)

        best, union = cosines.amax(1, keepdim=True), batch.masks.sum(1).clamp(max=1)
        sure, possible = (
            (batch.masks * (cosines > (share * best).clamp(min=least))).sum(1).clamp(max=1)
            for share, least in ((_RIVAL, _MEMBER), (_NO_RIVAL, _NO_MEMBER))
        )
        # A mask may join a rider to the horse.
        misfit = F.avg_pool2d((fit - attention).unsqueeze(1), 3, 1, 1, count_include_pad=False)
        misfit = F.interpolate(misfit, union.shape[1:], mode="bilinear").squeeze(1)
        target = sure * (misfit <= _FOREIGN)
        known = 1 - (possible * (misfit <= _FOREIGN) - sure * (misfit <= _NOT_FOREIGN))

        lone = torch.from_numpy(draw < _LONE).to(last.device).view(-1, 1, 1)
        return Lesson(
            torch.where(lone, _lone_attention(summary), attention),
            torch.where(lone, union, target),
            torch.where(lone, 1, known),
        )

    def _forward(self, batch: Batch, features: Features, random: Generator) -> tuple[Tensor, Summary, Lesson]:
        taps = features(batch)
        summary = self.network.summarise(taps)
        lesson = self.lesson(batch, taps[-1], summary, random)
        return self.network(features.normalise(batch.image), summary.context, lesson.attention), summary, lesson

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        logits, summary, lesson = self._forward(batch, self.features, random)
        salient = self._cover(batch, summary.context).sum(1).clamp(max=1).view_as(summary.probe)
        probe = losses.region_loss(summary.probe, salient)
        return losses.region_loss(logits, lesson.target, lesson.known) + probe

    def saliency(self, batch: Batch) -> Tensor:
        features = self.held_out_features
        summary = self.network.summarise(features(batch))
        return self.network(features.normalise(batch.image), summary.context, _lone_attention(summary))

    def validate(self) -> Scores:
        """Adds scores on composed views of the held-out images, in groups of training images."""
        members: list[metrics.Scores] = []
        emptied: list[bool] = []
        for batch in self.held_out_batches(self.composed_features.views):
            random = np.random.default_rng(batch.keys[0])
            logits, _, lesson = self._forward(batch, self.composed_features, random)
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


def _lone_attention(summary: Summary) -> Tensor:
    return LONE_ATTENTION * summary.probe.float().sigmoid()
