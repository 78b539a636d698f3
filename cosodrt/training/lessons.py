"""Putting a scene in a random group, and saying what its map should be there."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from cosodrt.models.group_head import kinds_of
from cosodrt.training import groups

_STRANGER, _BY_KIND = 0.16, 0.5  # shares of the groups
_TRIES = 2
_LEANING = 0.5  # the most of another object, or of the background, that is mixed into an axis
_UNSALIENT = 0.5  # the odds that a thing outside the masks gets a group, against one inside

# Each pair is (yes, no), and what lies between carries no loss.
_MEMBER, _NO_MEMBER = 0.34, 0.27  # an object's cosine with the axis
_RIVAL, _NO_RIVAL = 0.9, 0.78  # that cosine as a share of the best in its scene
_KIN, _NO_KIN = 0.75, 0.55  # the same share, for a thing of the group's own kind
_FOREIGN, _NOT_FOREIGN = 0.3, 0.22  # how much better a token fits some cluster of objects than the axis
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
    shown = (salient @ (kinds_of(scene.descriptors.flatten(1, 2)) > _NAMED).float()).squeeze(1).sqrt()
    alike = ((own @ bank.kind_centres.T).clamp(min=0) ** 10 + 1e-9) * (shown == 0) * (kinds_of(own) < groups.HOLDS)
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


@torch.no_grad()
def draw_lesson(scene: Scene, bank: groups.Objects, random: Generator) -> Lesson:
    axes, leaning = _draw_axes(scene, bank, random)
    attention = torch.einsum("nhwc,nc->nhw", scene.descriptors, leaning)
    leading, kinds = kinds_of(axes)[:, 1:].topk(2)
    kind, named = kinds[:, 0], leading[:, :1] > (_LEAD * leading[:, 1:]).clamp(min=_PURE)

    def shares(vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Of the group's kind, and of all other named kinds."""
        kinds = kinds_of(vectors)[..., 1:]
        ours = kinds.take_along_dim(kind.view(-1, *[1] * (kinds.ndim - 1)), -1).squeeze(-1)
        return ours, kinds.sum(-1) - ours

    # Which objects count
    ours, theirs = shares(scene.objects)
    cosines = (scene.objects @ axes.unsqueeze(2)).squeeze(2)
    kin, alien = named & (ours > groups.HOLDS), named & (ours < groups.HOLDS / 4) & (theirs > _NAMED)
    best = (cosines * (scene.cover.sum((2, 3)) > 0.5) * ~alien).amax(1, keepdim=True)
    sure = (cosines > (_RIVAL * best).clamp(min=_MEMBER)) & ~alien
    sure |= kin & (cosines > (_KIN * best).clamp(min=_NO_MEMBER))
    possible = (cosines > (_NO_RIVAL * best).clamp(min=_NO_MEMBER)) & (~alien | (cosines > _TWIN))
    possible |= kin & (cosines > _NO_KIN * best)
    mixed = kin & (theirs > _MIXED)

    # A mask may join a rider to the horse, and leaves out things that are not salient.
    ours, theirs = shares(scene.descriptors)
    fit = (scene.descriptors @ bank.clusters.T).amax(3) - attention
    misfit = F.avg_pool2d(fit.unsqueeze(1), 3, 1, 1, count_include_pad=False).squeeze(1)
    peak = (attention * ours).amax((1, 2), keepdim=True)
    beyond = named.unsqueeze(2) & ~_grown(scene.cover.sum(1) > 0.1, 1)
    surely = beyond & (ours > 0.7) & (attention > _KIN * peak) & ~_grown(scene.cover.sum(1) > 0.1, 2)
    perhaps = _grown(beyond & (ours > 0.3) & (attention > _NO_KIN * peak), 1) & beyond
    coarse = torch.stack([misfit, theirs - ours, surely, perhaps], 1)
    misfit, foreign, surely, perhaps = F.interpolate(coarse, scene.masks.shape[2:], mode="bilinear").unbind(1)

    chosen = torch.stack([sure, possible | sure, mixed, ~kin], 1).float() @ scene.masks.flatten(2)
    sure, possible, mixed, unnamed = chosen.clamp(max=1).unflatten(2, scene.masks.shape[2:]).unbind(1)
    foreign, misfit = torch.where(mixed > 0.5, foreign, -1), torch.where(unnamed > 0.5, misfit, 0)
    kept = (misfit <= _NOT_FOREIGN) & (foreign < -0.1)
    left = (misfit <= _FOREIGN) & (foreign < 0.4)
    target = torch.maximum(sure * left, surely > 0.6)
    doubt = torch.maximum(possible * left - sure * kept, (perhaps > 0.5) & (surely <= 0.6))
    return Lesson(leaning, attention, target, 1 - doubt)
