"""Putting a scene in a random group, and saying what its map should be there."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from cosodrt.models.coeg_dino.head import CLASSES, class_shares
from cosodrt.training import groups

_STRANGER, _BY_KIND = 0.16, 0.6  # shares of the groups
_MISNAMED = 0.25  # the share of the scenes in which the head is shown partly wrong kinds
_WRONG = (0.45, 0.8)  # how much of each kind then goes to another
_TRIES = 2
_LEANING = 0.5  # the most of another object, or of the background, that is mixed into an axis
_UNSALIENT = 2  # the odds that a thing outside the masks gets a group, against one inside

# Each pair is (yes, no), and what lies between carries no loss.
_MEMBER, _NO_MEMBER = 0.34, 0.27  # an object's cosine with the axis
_RIVAL, _NO_RIVAL = 0.9, 0.78  # that cosine as a share of the best in its scene
_KIN, _NO_KIN = 0.75, 0.55  # the same share, for a thing of the group's own kind
_FOREIGN, _NOT_FOREIGN = 0.3, 0.22  # how much better a token fits some cluster of objects than the axis
_OTHER, _NOT_OTHER = 0.4, -0.1  # how much likelier a token is of another kind than of the group's
_UNMASKED, _NOT_UNMASKED = 0.55, 0.3  # how likely a token outside the masks is of the group's kind

_NAMED = 0.5  # the share of one kind from which a token or an object goes by that name
_PURE, _LEAD = 0.4, 2.5  # the same for a group, and its ratio to the next kind's
_MIXED = 0.15  # the share of other kinds from which an object may hold a part that is not wanted
_TWIN = 0.75  # a cosine so high that two names for it are the namer's fault


class Scene(NamedTuple):
    """A batch of N scenes, each of M objects and h×w tokens."""

    masks: Tensor
    """N×M×H×W."""
    cover: Tensor
    """N×M×h×w: how much of each token each mask covers."""
    descriptors: Tensor
    """N×h×w×C, of unit length."""
    objects: Tensor
    """N×M×C: each object's embedding in its own picture, where it is neither small nor hidden."""


class Lesson(NamedTuple):
    axis: Tensor
    attention: Tensor
    target: Tensor
    known: Tensor
    """N×H×W weights of the target's pixels."""


def _choose_kinds(scene: Scene, bank: groups.Objects, own: Tensor, absent: Tensor, random: Generator) -> Tensor:
    """For some scenes, a kind that they show; for a stranger, one that they lack but resemble. Otherwise 0."""
    salient = scene.cover.sum(1).flatten(1).unsqueeze(1) + _UNSALIENT
    shown = (salient @ (class_shares(scene.descriptors.flatten(1, 2)) > _NAMED).float()).squeeze(1).sqrt()
    alike = ((own @ bank.kind_centres.T).clamp(min=0) ** 10 + 1e-9) * (shown == 0) * (class_shares(own) < groups.HOLDS)
    odds = torch.where(absent[:, None], alike, shown / (bank.kind_sizes + 1) ** 0.25) * (bank.kind_sizes > 0)
    return groups.draw(odds, 1, random).squeeze(1) * torch.from_numpy(random.random(len(odds)) < _BY_KIND).to(absent)


def _draw_axes(scene: Scene, bank: groups.Objects, random: Generator) -> tuple[Tensor, Tensor]:
    """For each scene, a group's axis that one of its objects follows, or for a stranger, none. Then that, leaning."""
    descriptors, cover = scene.descriptors.flatten(1, 2), scene.cover.flatten(2)
    count, device = len(cover), cover.device
    strangers = random.random(count) < _STRANGER
    rows, absent = torch.arange(count, device=device), torch.from_numpy(strangers).to(device)
    chosen = groups.draw((cover.sum(2) - 1).clamp(min=0) ** 0.25, 1, random).squeeze(1)
    own, tokens = scene.objects[rows, chosen], groups.sample_tokens(descriptors, cover[rows, chosen])
    kinds = _choose_kinds(scene, bank, own, absent, random)
    axes, settled = torch.zeros_like(own), torch.zeros_like(absent)
    for _ in range(_TRIES):
        axes = torch.where(settled[:, None], axes, bank.draw_axes(tokens, kinds, strangers, random))
        cosines = (own * axes).sum(1)
        settled = (kinds > 0) | torch.where(absent, cosines < _NO_MEMBER, cosines > _MEMBER)

    # A random partner is seldom a look-alike, so the axis is made to lean towards it, or to the scene.
    # A stranger's leans towards the stranger, as if the group held several.
    other = torch.where(absent[:, None], cover[rows, chosen] / 2, cover.sum(1) - cover[rows, chosen])
    rest = groups.embed(descriptors, torch.stack([other, (1 - cover.sum(1)).clamp(min=0)], 1))
    leaning = _LEANING * random.uniform((-0.4, -1.5), 1, (count, 1, 2)).clip(min=0)
    leaning[strangers] *= (0.6, 0)
    shares = torch.from_numpy(leaning).to(axes)
    shares[:, 0, 1] *= 1 + (kinds > 0)  # where the kind says what is wanted, the scene may weigh as much as the object
    return axes, F.normalize(axes + (shares @ rest).squeeze(1), dim=1)


def _grown(maps: Tensor, cells: int) -> Tensor:
    return F.max_pool2d(maps.float(), 2 * cells + 1, 1, cells) > 0


class _Group(NamedTuple):
    """One for each of N scenes."""

    axis: Tensor
    kind: Tensor
    """Its commonest kind, counted from 0 among the named ones."""
    named: Tensor
    """N×1: whether the group goes by that kind."""

    @classmethod
    def along(cls, axis: Tensor) -> "_Group":
        leading, kinds = class_shares(axis)[:, 1:].topk(2)
        return cls(axis, kinds[:, 0], leading[:, :1] > (_LEAD * leading[:, 1:]).clamp(min=_PURE))

    def shares(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """In N×…×C vectors: of the group's kind, and of all other named kinds."""
        kinds = class_shares(vectors)[..., 1:]
        ours = kinds.take_along_dim(self.kind.view(-1, *[1] * (kinds.ndim - 1)), -1).squeeze(-1)
        return ours, kinds.sum(-1) - ours


def _judge_objects(scene: Scene, group: _Group) -> Tensor:
    """N×4×M flags: a target, possibly one, of the group's kind and of others too, and not of the group's kind."""
    ours, theirs = group.shares(scene.objects)
    cosines = (scene.objects @ group.axis.unsqueeze(2)).squeeze(2)
    kin, alien = group.named & (ours > groups.HOLDS), group.named & (ours < groups.HOLDS / 4) & (theirs > _NAMED)
    best = (cosines * (scene.cover.sum((2, 3)) > 0.5) * ~alien).amax(1, keepdim=True)
    sure = (cosines > (_RIVAL * best).clamp(min=_MEMBER)) & ~alien
    sure |= kin & (cosines > (_KIN * best).clamp(min=_NO_MEMBER))
    possible = (cosines > (_NO_RIVAL * best).clamp(min=_NO_MEMBER)) & (~alien | (cosines > _TWIN))
    possible |= sure | (kin & (cosines > _NO_KIN * best))
    return torch.stack([sure, possible, kin & (theirs > _MIXED), ~kin], 1)


def _judge_tokens(scene: Scene, group: _Group, attention: Tensor, clusters: Tensor) -> Tensor:
    """A mask may join a rider to the horse, and leaves out things that are not salient.

    N×4×h×w: how foreign a token is by its looks and by its kind, and whether it is surely, or perhaps, such a thing.
    """
    ours, theirs = group.shares(scene.descriptors)
    misfit = (scene.descriptors @ clusters.T).amax(3) - attention
    misfit = F.avg_pool2d(misfit.unsqueeze(1), 3, 1, 1, count_include_pad=False).squeeze(1)
    peak, masked = (attention * ours).amax((1, 2), keepdim=True), scene.cover.sum(1) > 0.1
    beyond = group.named.unsqueeze(2) & ~_grown(masked, 1)  # tokens next to an object resemble it
    surely = beyond & (ours > _UNMASKED) & (attention > _KIN * peak) & ~_grown(masked, 2)
    perhaps = _grown(beyond & (ours > _NOT_UNMASKED) & (attention > _NO_KIN * peak), 1) & beyond
    return torch.stack([misfit, theirs - ours, surely, perhaps], 1)


def misnamed(descriptors: Tensor, random: Generator) -> Tensor:
    """The namer errs more on new images than on those that it learnt from, so the head must not trust it wholly."""
    count = len(descriptors)
    wrong = (random.random(count) < _MISNAMED) * random.uniform(*_WRONG, count)
    rest, named = descriptors.split([descriptors.shape[3] - CLASSES + 1, CLASSES - 1], 3)
    return torch.cat([rest, named.lerp(named.roll(1, 3), torch.from_numpy(wrong).to(named).view(-1, 1, 1, 1))], 3)


@torch.no_grad()
def draw_lesson(scene: Scene, bank: groups.Objects, random: Generator) -> Lesson:
    axes, leaning = _draw_axes(scene, bank, random)
    group, size = _Group.along(axes), scene.masks.shape[2:]
    attention = torch.einsum("nhwc,nc->nhw", scene.descriptors, leaning)
    by_object = (_judge_objects(scene, group).float() @ scene.masks.flatten(2)).clamp(max=1).unflatten(2, size)
    by_token = F.interpolate(_judge_tokens(scene, group, attention, bank.clusters), size, mode="bilinear")
    (sure, possible, mixed, unnamed), (misfit, other, surely, perhaps) = by_object.unbind(1), by_token.unbind(1)

    other, misfit = torch.where(mixed > 0.5, other, -1), torch.where(unnamed > 0.5, misfit, 0)
    kept, left = (misfit <= _NOT_FOREIGN) & (other < _NOT_OTHER), (misfit <= _FOREIGN) & (other < _OTHER)
    unmasked = surely > 0.6  # a little inside its tokens, whose outline is not the thing's
    doubt = torch.maximum(possible * left - sure * kept, (perhaps > 0.5) & ~unmasked)
    return Lesson(leaning, attention, torch.maximum(sure * left, unmasked), 1 - doubt)
