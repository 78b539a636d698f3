"""Pseudo-labels for `coeg-dino`: the map that a scene should get in a randomly drawn group.

Saliency masks say where the objects are, but not which of them a group has in common. So each scene is put in a group
of training objects, and rules decide from the group's axis which of the scene's objects are targets and which are
background. Pixels about which the rules are uncertain carry no loss.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from cosodrt.models.coeg_dino.head import CLASSES, class_shares
from cosodrt.training import groups
from cosodrt.training.pseudo_label_settings import PseudoLabelSettings


class SceneBatch(NamedTuple):
    """N scenes, each of which has M objects and h×w tokens."""

    masks: Tensor
    """The N×M×H×W masks of the objects."""
    coverage: Tensor
    """The N×M×h×w share of each token that each mask covers."""
    descriptors: Tensor
    """The N×h×w×C descriptors, at unit length."""
    embeddings: Tensor
    """The N×M×C embeddings of the objects, taken from their own samples, where they are neither small nor hidden."""


class PseudoLabels(NamedTuple):
    """What the head is told about the groups of N scenes, and what it should answer."""

    axis: Tensor
    """The N×C axes of the groups."""
    attention: Tensor
    """The N×h×w cosines between the descriptors and the axis."""
    target: Tensor
    """The N×H×W maps that the head should draw."""
    certainty: Tensor
    """The N×H×W weights of the target's pixels in the loss, which are 0 where the rules are uncertain."""


class _Group(NamedTuple):
    """The group of each of N scenes."""

    axis: Tensor
    leading_class: Tensor
    """The index of the class with the largest share of the axis, among the classes after class 0."""
    has_class: Tensor
    """N×1 flags that say whether that class is dominant enough to be the group's class."""

    def shares(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the share that the leading class has of N×…×C vectors, and the share of all other known classes."""
        known = class_shares(vectors)[..., 1:]
        own = known.take_along_dim(self.leading_class.view(-1, *[1] * (known.ndim - 1)), -1).squeeze(-1)
        return own, known.sum(-1) - own


def _dilate(maps: Tensor, tokens: int) -> Tensor:
    return F.max_pool2d(maps.float(), 2 * tokens + 1, 1, tokens) > 0


def _is_enclosed(walls: Tensor) -> Tensor:
    """Return which of N×h×w tokens have a wall on all four sides, at any distance."""
    sides = [
        side
        for axis in (1, 2)
        for side in (walls.cumsum(axis) > walls.int(), walls.flip(axis).cumsum(axis).flip(axis) > walls.int())
    ]
    return torch.stack(sides).all(0)


@dataclass(frozen=True)
class PseudoLabeller:
    """Puts scenes in groups of objects from `bank`, and labels them by the rules in `settings`."""

    bank: groups.ObjectBank
    settings: PseudoLabelSettings = field(default_factory=PseudoLabelSettings)

    @torch.no_grad()
    def label(self, scenes: SceneBatch, random: Generator) -> PseudoLabels:
        """Draw a group for each scene with `random`, and return the scenes' pseudo-labels in those groups."""
        axes, tilted_axes = self._draw_axes(scenes, random)
        group, size = self._describe_group(axes), scenes.masks.shape[2:]
        attention = torch.einsum("nhwc,nc->nhw", scenes.descriptors, tilted_axes)

        # The verdicts on objects reach the pixels through the masks, and those on tokens by upscaling.
        by_object = self._judge_objects(scenes, group).float() @ scenes.masks.flatten(2)
        certain, possible, mixed, lacks_class = by_object.clamp(max=1).unflatten(2, size).unbind(1)
        by_token = F.interpolate(self._judge_tokens(scenes, group, attention), size, mode="bilinear")
        cluster_margin, class_margin, certain_unmasked, possible_unmasked = by_token.unbind(1)

        class_margin = torch.where(mixed > 0.5, class_margin, -1)
        cluster_margin = torch.where(lacks_class > 0.5, cluster_margin, 0)
        other_cluster, other_class = self.settings.other_cluster_margin, self.settings.other_class_margin
        certainly_kept = (cluster_margin <= other_cluster.no) & (class_margin < other_class.no)
        possibly_kept = (cluster_margin <= other_cluster.yes) & (class_margin < other_class.yes)
        # The outline of an object's tokens is coarser than the object, so the target stays a little inside it.
        unmasked = certain_unmasked > 0.6
        doubt = torch.maximum(
            possible * possibly_kept - certain * certainly_kept, (possible_unmasked > 0.5) & ~unmasked
        )
        return PseudoLabels(tilted_axes, attention, torch.maximum(certain * possibly_kept, unmasked), 1 - doubt)

    def add_class_noise(self, descriptors: Tensor, random: Generator) -> Tensor:
        """Return the N×h×w×C descriptors, with partly wrong class probabilities in scenes that `random` chooses.

        The classifier makes more mistakes on new images than on its training set, so the head must learn to doubt it.
        """
        count, settings = len(descriptors), self.settings
        corrupted = random.random(count) < settings.class_noise_probability
        moved = corrupted * random.uniform(*settings.class_noise_range, count)
        rest, known = descriptors.split([descriptors.shape[3] - CLASSES + 1, CLASSES - 1], 3)
        return torch.cat([rest, known.lerp(known.roll(1, 3), torch.from_numpy(moved).to(known).view(-1, 1, 1, 1))], 3)

    def _draw_classes(self, scenes: SceneBatch, embeddings: Tensor, is_distractor: Tensor, random: Generator) -> Tensor:
        """Return the class of each scene's group, or 0 for a group of objects that merely look alike.

        A scene gets a class that it shows. A distractor gets one that it lacks, but that resembles its object, whose
        embedding is given.
        """
        bank, settings = self.bank, self.settings
        token_weights = scenes.coverage.sum(1).flatten(1).unsqueeze(1) + settings.background_class_weight
        token_classes = class_shares(scenes.descriptors.flatten(1, 2)) > settings.class_share
        shown = (token_weights @ token_classes.float()).squeeze(1).sqrt()
        similarity = (embeddings @ bank.class_centres.T).clamp(min=0) ** 10 + 1e-9
        similar_but_absent = similarity * (shown == 0) * (class_shares(embeddings) < groups.CONTAINS_CLASS)
        weights = torch.where(is_distractor[:, None], similar_but_absent, shown / (bank.class_sizes + 1) ** 0.25)
        classes = groups.weighted_choice(weights * (bank.class_sizes > 0), 1, random).squeeze(1)
        by_class = random.random(len(classes)) < settings.class_group_probability
        return classes * torch.from_numpy(by_class).to(is_distractor)

    def _draw_axes(self, scenes: SceneBatch, random: Generator) -> tuple[Tensor, Tensor]:
        """Draw a group for one object of each scene. The object follows the group, unless it is made a distractor.

        Returns:
            The groups' N×C axes, by which the scenes are labelled, and tilted copies of them, which the head is shown.
        """
        settings, descriptors, coverage = self.settings, scenes.descriptors.flatten(1, 2), scenes.coverage.flatten(2)
        count, device = len(coverage), coverage.device
        distractors = random.random(count) < settings.distractor_probability
        rows, is_distractor = torch.arange(count, device=device), torch.from_numpy(distractors).to(device)
        chosen = groups.weighted_choice((coverage.sum(2) - 1).clamp(min=0) ** 0.25, 1, random).squeeze(1)
        embeddings, chosen_coverage = scenes.embeddings[rows, chosen], coverage[rows, chosen]
        picked = groups.pick_descriptors(descriptors, chosen_coverage)
        classes = self._draw_classes(scenes, embeddings, is_distractor, random)
        axes, accepted = torch.zeros_like(embeddings), torch.zeros_like(is_distractor)
        for _ in range(settings.group_attempts):
            axes = torch.where(accepted[:, None], axes, self.bank.draw_axes(picked, classes, distractors, random))
            cosines = (embeddings * axes).sum(1)
            as_intended = torch.where(is_distractor, cosines < settings.cosine.no, cosines > settings.cosine.yes)
            accepted = (classes > 0) | as_intended

        # The other objects of a scene seldom resemble the chosen one, which would make the task too easy. So the axis
        # is tilted towards them and towards the background. A distractor's axis is tilted towards the distractor
        # itself, as if the group held several like it.
        others = torch.where(is_distractor[:, None], chosen_coverage / 2, coverage.sum(1) - chosen_coverage)
        directions = groups.embed(descriptors, torch.stack([others, (1 - coverage.sum(1)).clamp(min=0)], 1))
        drawn_tilts = settings.max_axis_tilt * random.uniform((-0.4, -1.5), 1, (count, 1, 2)).clip(min=0)
        drawn_tilts[distractors] *= (0.6, 0)
        tilts = torch.from_numpy(drawn_tilts).to(axes)
        # If the group has a class, the head can still find the target, so the tilt towards the background is doubled.
        tilts[:, 0, 1] *= 1 + (classes > 0)
        return axes, F.normalize(axes + (tilts @ directions).squeeze(1), dim=1)

    def _describe_group(self, axes: Tensor) -> _Group:
        shares, classes = class_shares(axes)[:, 1:].topk(2)
        needed = (self.settings.group_class_lead * shares[:, 1:]).clamp(min=self.settings.group_class_share)
        return _Group(axes, classes[:, 0], shares[:, :1] > needed)

    def _judge_objects(self, scenes: SceneBatch, group: _Group) -> Tensor:
        """Return N×4×M flags for the scenes' objects.

        They say whether an object is certainly a target, whether it is possibly one, whether it contains other classes
        besides the group's, and whether it lacks the group's class.
        """
        settings = self.settings
        own_share, other_share = group.shares(scenes.embeddings)
        cosines = (scenes.embeddings @ group.axis.unsqueeze(2)).squeeze(2)
        same_class = group.has_class & (own_share > groups.CONTAINS_CLASS)
        other_class = group.has_class & (own_share < groups.CONTAINS_CLASS / 4) & (other_share > settings.class_share)
        visible = scenes.coverage.sum((2, 3)) > 0.5
        best = (cosines * visible * ~other_class).amax(1, keepdim=True)

        absolute, relative, lenient = settings.cosine, settings.relative_cosine, settings.same_class_relative_cosine
        certain = (cosines > (relative.yes * best).clamp(min=absolute.yes)) & ~other_class
        certain |= same_class & (cosines > (lenient.yes * best).clamp(min=absolute.no))
        possible = cosines > (relative.no * best).clamp(min=absolute.no)
        possible &= ~other_class | (cosines > settings.misclassified_cosine)
        possible |= certain | (same_class & (cosines > lenient.no * best))
        mixed = same_class & (other_share > settings.mixed_object_share)
        return torch.stack([certain, possible, mixed, ~same_class], 1)

    def _judge_tokens(self, scenes: SceneBatch, group: _Group, attention: Tensor) -> Tensor:
        """Return N×4×h×w maps that correct the masks, which may join a rider to a horse and omit unsalient objects.

        The first two are the margins by which a token fits another cluster, and other classes, better than the group.
        The last two say whether a token outside the masks is certainly a target, and whether it is possibly one.
        """
        own_share, other_share = group.shares(scenes.descriptors)
        cluster_margin = (scenes.descriptors @ self.bank.cluster_centres.T).amax(3) - attention
        cluster_margin = F.avg_pool2d(cluster_margin.unsqueeze(1), 3, 1, 1, count_include_pad=False).squeeze(1)

        share, relative = self.settings.unmasked_class_share, self.settings.same_class_relative_cosine
        best, masked = (attention * own_share).amax((1, 2), keepdim=True), scenes.coverage.sum(1) > 0.1
        # The tokens next to an object resemble it, so they are not taken for another object.
        outside = group.has_class.unsqueeze(2) & ~_dilate(masked, 1)
        certain = outside & (own_share > share.yes) & (attention > relative.yes * best) & ~_dilate(masked, 2)
        possible = _dilate(outside & (own_share > share.no) & (attention > relative.no * best), 1) & outside
        # What the object surrounds, such as a face on a bottle's label, is a part of it whatever its class.
        open_to_one_side = ~_is_enclosed(masked & (own_share > other_share) & group.has_class.unsqueeze(2))
        class_margin = torch.where(open_to_one_side, other_share - own_share, -1)
        return torch.stack([cluster_margin * open_to_one_side, class_margin, certain, possible], 1)
