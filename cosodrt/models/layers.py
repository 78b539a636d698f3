"""The layers that several networks share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Normalise(nn.Module):
    """Turns N×H×W×3 RGB uint8 frames into the normalised N×3×H×W floats that a backbone was trained on."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], bgr: bool) -> None:
        super().__init__()
        self.bgr = bgr
        self.register_buffer("mean", torch.tensor(mean, device="cpu").view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 1 / torch.tensor(std, device="cpu").view(3, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        x = image.to(self.mean.dtype).permute(0, 3, 1, 2)  # TensorRT needs the cast to come before the transpose.
        return ((x.flip(1) if self.bgr else x) - self.mean) * self.scale


def imagenet_input() -> Normalise:
    """Return the normalisation for backbones that were trained on RGB with ImageNet's mean and deviation."""
    return Normalise((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), bgr=False)


def caffe_input() -> Normalise:
    """Return the normalisation for backbones from Caffe, which take BGR with only the mean subtracted."""
    return Normalise((104.00699, 116.66877, 122.67892), (1.0, 1.0, 1.0), bgr=True)


def resize_like(x: Tensor, other: Tensor, *, align_corners: bool) -> Tensor:
    """Resize `x` bilinearly to the height and width of `other`."""
    if x.shape[2:] == other.shape[2:]:
        return x
    return F.interpolate(x, other.shape[2:], mode="bilinear", align_corners=align_corners)


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Return a convolution with "same" padding, followed by batch normalisation and a ReLU."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
