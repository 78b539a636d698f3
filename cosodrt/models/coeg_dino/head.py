"""The head of `coeg-dino`. One half of it runs before the group's axis is known, and the other half afterwards.

Cosines with the axis alone cannot tell a sheep from a group of horses, so the head also has a classifier. Each
descriptor ends in its token's class probabilities, scaled down, and so the group's axis ends in the group's classes.
Class 0 stands for all that the classifier does not know. For such objects, the cosines decide alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosodrt.images import Size
from cosodrt.models.coeg_dino.folding import WIDTH, token_grid
from cosodrt.models.layers import conv_block, resize_like

CLASSES = 96
CONTEXT = 128
"""The number of channels in each half of the context."""

_TOKEN_STRIDE = 17
"""The token stride of a new head. It gives 15×15 tokens at 256×256."""
_LOWEST_PEAK = 0.05
_CLASS_SCALE = 0.1
"""The length of a descriptor's class probabilities, where its token has a length of 1."""
_KNOWN_CLASS_BONUS = 2.0
"""This is added to the probe where the class is known, so that an aeroplane outweighs its smoke in the PCA."""
_UNKNOWN_LOGIT = 12.0
"""The logit of class 0 in a classifier that has not been trained."""


class HeadFeatures(NamedTuple):
    """What the head keeps of an image's tokens."""

    descriptors: Tensor
    """N×h×w×C features for the PCA."""
    probe: Tensor
    """N×h×w logits of coarse saliency, which weight the PCA."""
    context: Tensor
    """N×C×h×w features for `GroupHead.forward`. The second half of the channels describes detail within a token."""


def _two_convolutions(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv_block(inputs, width, 3, stride), conv_block(width, width))


def _up(x: Tensor, other: Tensor) -> Tensor:
    return resize_like(x, other, align_corners=False)


def _peak(x: Tensor) -> Tensor:
    """Return each map's maximum, but no less than `_LOWEST_PEAK`."""
    # With clamp, the unused upper bound would be the largest FP32 number, which TensorRT narrows with a warning.
    return (x.amax((2, 3), keepdim=True) - _LOWEST_PEAK).relu() + _LOWEST_PEAK


def with_neighbours(tokens: Tensor) -> Tensor:
    """Return the classifier's input: each of the N×h×w×C tokens, mixed with the mean of those around it."""
    return 0.55 * (tokens + F.avg_pool2d(tokens.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1))


def class_shares(vectors: Tensor) -> Tensor:
    """Return the share of each class in descriptors, in means of descriptors or in axes, whatever their length."""
    classes = vectors[..., WIDTH:].relu()
    return classes / (classes.sum(-1, keepdim=True) + 1e-3)


def _class_cues(attention: Tensor, descriptors: Tensor, direction: Tensor) -> Tensor:
    """Return N×6×h×w maps that tell how well each token's class and appearance agree with the group's."""
    own = class_shares(descriptors)[..., 1:]
    wanted = class_shares(direction)[:, None, None, 1:].square()  # Squaring removes the classes of a few distractors.
    certainty = wanted.sum(3, keepdim=True)
    match, known = (own * (wanted / (certainty + 0.02))).sum(3).unsqueeze(1), own.sum(3).unsqueeze(1)
    cosines = attention.unsqueeze(1)
    cues = match, known, certainty, cosines, _peak(match), _peak(cosines)
    return torch.cat([cue.expand_as(match) for cue in cues], 1)


class GroupHead(nn.Module):
    """Turns the backbone's tokens into descriptors, and later draws the object that follows the group's axis."""

    centre: Tensor
    """The mean of the last block's tokens over the training set."""
    token_stride: Tensor
    """The number of pixels along an image's side for each token. A larger stride makes the backbone cheaper."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("token_stride", torch.tensor(float(_TOKEN_STRIDE)))
        self.probe = nn.Conv2d(WIDTH, 1, 1)
        self.reduce = conv_block(4 * WIDTH, CONTEXT, 1)
        self.hint = conv_block(2, CONTEXT)
        self.context1, self.context2 = _two_convolutions(CONTEXT, CONTEXT), _two_convolutions(CONTEXT, CONTEXT)
        self.stem2, self.stem4 = _two_convolutions(3, 16, 2), _two_convolutions(16, 32, 2)
        self.stem8 = conv_block(32, 64, 3, 2)
        self.lift = nn.Conv2d(CONTEXT, 64, 1)
        self.up8 = _two_convolutions(64, 64).append(nn.Conv2d(64, 32, 1))
        self.up4 = _two_convolutions(32, 32).append(nn.Conv2d(32, 16, 1))
        self.up2 = nn.Sequential(conv_block(16, 16), nn.Conv2d(16, 1, 3, padding=1))
        self.classifier = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, CLASSES))
        self.class_hint = nn.Sequential(nn.Conv2d(6, 64, 1), nn.ReLU(), nn.Conv2d(64, CONTEXT, 1))
        self.detail = nn.Conv2d(4 * WIDTH, CONTEXT, 1)
        self.spread_detail = nn.Sequential(nn.ReLU(), nn.PixelShuffle(4), nn.Conv2d(CONTEXT // 16, 32, 3, padding=1))
        self.sharpen = nn.Sequential(nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
        # The side branches start at zero, so that they have no effect until they are trained.
        for last_layer in (self.classifier[-1], self.class_hint[-1], self.spread_detail[-1], self.sharpen[0]):
            for parameter in last_layer.parameters():
                nn.init.zeros_(parameter)
        nn.init.constant_(self.classifier[-1].get_parameter("bias")[:1], _UNKNOWN_LOGIT)

    def grid(self, size: Size) -> Size:
        """Return the grid of tokens that this head expects for images of this size."""
        return token_grid(size, int(self.token_stride))

    def centred(self, last: Tensor) -> Tensor:
        """Return the last block's N×C×h×w tokens as N×h×w×C offsets from the training set's mean."""
        return last.permute(0, 2, 3, 1) - self.centre

    def appearance(self, last: Tensor) -> Tensor:
        """Return the centred tokens, each scaled to a mean square of 1."""
        centred = self.centred(last)
        return WIDTH**0.5 * centred / torch.linalg.vector_norm(centred, dim=3, keepdim=True)

    def describe(self, last: Tensor) -> Tensor:
        """Return the descriptors: each token's appearance, followed by its class probabilities."""
        appearance = self.appearance(last)
        probabilities = self.classifier(with_neighbours(appearance)).softmax(3)
        return torch.cat([appearance, _CLASS_SCALE * WIDTH**0.5 * probabilities], 3)

    def encode(self, taps: list[Tensor]) -> HeadFeatures:
        """Run the half of the head that comes before the PCA, on the backbone's four N×C×h×w outputs."""
        descriptors, stacked = self.describe(taps[-1]), torch.cat(taps, 1)
        known = 1 - class_shares(descriptors)[..., 0]
        probe = self.probe(taps[-1]).squeeze(1) + _KNOWN_CLASS_BONUS * known
        return HeadFeatures(descriptors, probe, torch.cat([self.reduce(stacked), self.detail(stacked)], 1))

    def forward(self, x: Tensor, context: Tensor, attention: Tensor, descriptors: Tensor, direction: Tensor) -> Tensor:
        """Run the half of the head that comes after the PCA.

        Args:
            x: The normalised N×3×H×W images.
            context: The context from `encode`.
            attention: The N×h×w cosines between the descriptors and the group's axis.
            descriptors: The descriptors from `encode`, at unit length.
            direction: The group's axis for each image, or zeros where there is no group.

        Returns:
            The N×H×W logits of the map.
        """
        context, detail = context.split(CONTEXT, 1)
        cosines = attention.unsqueeze(1)
        y = context + self.hint(torch.cat([3 * cosines, cosines / _peak(cosines)], 1))
        y = y + self.class_hint(3 * _class_cues(attention, descriptors, direction))
        y = y + self.context1(y)
        y = y + self.context2(y)

        half = self.stem2(x)
        quarter = self.stem4(half)
        eighth = self.stem8(quarter)
        y = self.up8(eighth + _up(self.lift(y), eighth))
        y = self.up4(quarter + _up(y, quarter) + _up(self.spread_detail(detail), quarter))
        y = self.up2[0](half + _up(y, half))
        return (_up(self.up2[1](y), x) + _up(self.sharpen(y), x)).squeeze(1)
