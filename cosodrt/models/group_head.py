"""The head of `coeg-dino`. One half runs before the group's axis is known, the other after."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cosodrt.models.dino import WIDTH
from cosodrt.models.layers import conv_block, resize_like

_LOWEST_PEAK = 0.05


class Summary(NamedTuple):
    """What the head keeps of an image's tokens."""

    descriptors: Tensor
    """N×h×w×384 centred tokens, which the runtime makes unit length."""
    probe: Tensor
    """N×h×w logits of coarse saliency, which weight the PCA."""
    context: Tensor
    """N×128×h×w features for `GroupHead.forward`."""


def _pair(inputs: int, width: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv_block(inputs, width, 3, stride), conv_block(width, width))


def _up(x: Tensor, other: Tensor) -> Tensor:
    return resize_like(x, other, align_corners=False)


class GroupHead(nn.Module):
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

    def summarise(self, taps: list[Tensor]) -> Summary:
        last = taps[-1]
        descriptors = last.permute(0, 2, 3, 1) - self.centre
        return Summary(descriptors, self.probe(last).squeeze(1), self.reduce(torch.cat(taps, 1)))

    def forward(self, x: Tensor, context: Tensor, attention: Tensor) -> Tensor:
        """N×H×W logits from the normalised image and N×h×w cosines with the group's axis."""
        attention = attention.unsqueeze(1)
        # Not clamp: its unused upper bound becomes the largest FP32 number, which TensorRT narrows with a warning.
        peak = (attention.amax((2, 3), keepdim=True) - _LOWEST_PEAK).relu() + _LOWEST_PEAK
        y = context + self.hint(torch.cat([3 * attention, attention / peak], 1))
        y = y + self.context1(y)
        y = y + self.context2(y)
        half = self.stem2(x)
        quarter = self.stem4(half)
        eighth = self.stem8(quarter)
        y = self.up8(eighth + _up(self.lift(y), eighth))
        y = self.up4(quarter + _up(y, quarter))
        return _up(self.up2(half + _up(y, half)), x).squeeze(1)
