"""The head of `coeg-dino`. One half runs before the group's axis is known, the other after."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosodrt.models.coeg_dino.backbone import WIDTH
from cosodrt.models.layers import conv_block, resize_like

KINDS = 96
_CONTEXT = 128
_LOWEST_PEAK = 0.05
_FAINT = 0.1  # the length of the kinds in a descriptor, beside 1 for the token
_NAMED_FIRST = 2.0  # added to the probe, so that aeroplanes outvote their smoke
_UNNAMED = 12.0  # the logit of kind 0 before any name has been learnt


class Summary(NamedTuple):
    """What the head keeps of an image's tokens."""

    descriptors: Tensor
    """N×h×w×C, which the runtime makes unit length."""
    probe: Tensor
    """N×h×w logits of coarse saliency, which weight the PCA."""
    context: Tensor
    """N×C×h×w features for `forward`."""


def _pair(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv_block(inputs, width, 3, stride), conv_block(width, width))


def _up(x: Tensor, other: Tensor) -> Tensor:
    return resize_like(x, other, align_corners=False)


def _peak(x: Tensor) -> Tensor:
    # Not clamp: its unused upper bound becomes the largest FP32 number, which TensorRT narrows with a warning.
    return (x.amax((2, 3), keepdim=True) - _LOWEST_PEAK).relu() + _LOWEST_PEAK


class GroupHead(nn.Module):
    """Draws what follows the group's axis."""

    inputs: tuple[str, ...] = ("image", "context", "attention")
    centre: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))  # the training set's mean last-block token
        self.probe = nn.Conv2d(WIDTH, 1, 1)
        self.reduce = conv_block(4 * WIDTH, 128, 1)
        self.hint = conv_block(2, 128)
        self.context1, self.context2 = _pair(128, 128), _pair(128, 128)
        self.stem2, self.stem4, self.stem8 = _pair(3, 16, 2), _pair(16, 32, 2), conv_block(32, 64, 3, 2)
        self.lift = nn.Conv2d(128, 64, 1)
        self.up8 = _pair(64, 64).append(nn.Conv2d(64, 32, 1))
        self.up4 = _pair(32, 32).append(nn.Conv2d(32, 16, 1))
        self.up2 = nn.Sequential(conv_block(16, 16), nn.Conv2d(16, 1, 3, padding=1))

    def describe(self, last: Tensor) -> Tensor:
        return last.permute(0, 2, 3, 1) - self.centre

    def summarise(self, taps: list[Tensor]) -> Summary:
        last = taps[-1]
        return Summary(self.describe(last), self.probe(last).squeeze(1), self.reduce(torch.cat(taps, 1)))

    def _hinted(self, context: Tensor, attention: Tensor) -> Tensor:
        attention = attention.unsqueeze(1)
        return context + self.hint(torch.cat([3 * attention, attention / _peak(attention)], 1))

    def _draw(self, x: Tensor, y: Tensor, detail: Tensor | None = None) -> Tensor:
        """To N×16 features at half of the image's size."""
        y = y + self.context1(y)
        y = y + self.context2(y)
        half = self.stem2(x)
        quarter = self.stem4(half)
        eighth = self.stem8(quarter)
        y = self.up8(eighth + _up(self.lift(y), eighth))
        y = quarter + _up(y, quarter)
        y = self.up4(y if detail is None else y + _up(detail, quarter))
        return self.up2[0](half + _up(y, half))

    def forward(self, x: Tensor, context: Tensor, attention: Tensor) -> Tensor:
        """N×H×W logits from the normalised image and N×h×w cosines with the group's axis."""
        return _up(self.up2[1](self._draw(x, self._hinted(context, attention))), x).squeeze(1)


class NamingHead(GroupHead):
    """Also tells kinds of things apart: a sheep is near the horses' axis, but it is no horse.

    A descriptor ends in its token's faint probabilities of the kinds, so the group's axis ends in the group's.
    Kind 0 is all that has no name, and there the cosines decide alone.
    """

    inputs = (*GroupHead.inputs, "descriptors", "direction")

    def __init__(self) -> None:
        super().__init__()
        self.namer = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, KINDS))
        self.kinship = nn.Sequential(nn.Conv2d(6, 64, 1), nn.ReLU(), nn.Conv2d(64, _CONTEXT, 1))
        self.inside = nn.Conv2d(4 * WIDTH, _CONTEXT, 1)
        self.unfold = nn.Sequential(nn.ReLU(), nn.PixelShuffle(4), nn.Conv2d(_CONTEXT // 16, 32, 3, padding=1))
        self.sharpen = nn.Sequential(nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
        for last in (
            self.namer[-1],
            self.kinship[-1],
            self.unfold[-1],
            self.sharpen[0],
        ):  # so it starts as a plain `GroupHead`
            for parameter in last.parameters():
                nn.init.zeros_(parameter)
        nn.init.constant_(self.namer[-1].get_parameter("bias")[:1], _UNNAMED)

    def looks(self, last: Tensor) -> Tensor:
        """N×h×w×384: the centred tokens, with a mean square of 1."""
        centred = super().describe(last)
        return WIDTH**0.5 * centred / torch.linalg.vector_norm(centred, dim=3, keepdim=True)

    def describe(self, last: Tensor) -> Tensor:
        looks = self.looks(last)
        return torch.cat([looks, _FAINT * WIDTH**0.5 * self.namer(with_neighbours(looks)).softmax(3)], 3)

    def summarise(self, taps: list[Tensor]) -> Summary:
        summary = super().summarise(taps)
        named = 1 - kinds_of(summary.descriptors)[..., 0]
        context = torch.cat([summary.context, self.inside(torch.cat(taps, 1))], 1)
        return Summary(summary.descriptors, summary.probe + _NAMED_FIRST * named, context)

    def forward(self, x: Tensor, context: Tensor, attention: Tensor, descriptors: Tensor, direction: Tensor) -> Tensor:  # type: ignore[override]
        """`direction` has the group's axis for each image, or zeros where there is no group."""
        kinds, wanted = kinds_of(descriptors)[..., 1:], kinds_of(direction)[:, None, None, 1:].square()
        sure = wanted.sum(3, keepdim=True)  # squared, the kinds of a few strangers count for nothing
        match, named = (kinds * (wanted / (sure + 0.02))).sum(3).unsqueeze(1), kinds.sum(3).unsqueeze(1)
        cosines = attention.unsqueeze(1)
        cues = [
            match,
            named,
            sure.expand_as(match),
            cosines,
            _peak(match).expand_as(match),
            _peak(cosines).expand_as(match),
        ]
        context, inside = context.split(_CONTEXT, 1)
        y = self._hinted(context, attention) + self.kinship(3 * torch.cat(cues, 1))
        y = self._draw(x, y, self.unfold(inside))
        return (_up(self.up2[1](y), x) + _up(self.sharpen(y), x)).squeeze(1)


def with_neighbours(looks: Tensor) -> Tensor:
    """What the namer sees: each token, mixed with those around it."""
    return 0.55 * (looks + F.avg_pool2d(looks.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1))


def kinds_of(vectors: Tensor) -> Tensor:
    """The kinds' shares in descriptors, in means of descriptors, or in axes, of any length."""
    tail = vectors[..., WIDTH:].relu()
    return tail / (tail.sum(-1, keepdim=True) + 1e-3)


def head_class(state: Mapping[str, Tensor]) -> type[GroupHead]:
    return NamingHead if "namer.0.weight" in state else GroupHead
