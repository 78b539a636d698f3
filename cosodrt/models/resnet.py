"""The bottleneck ResNets of EGNet and SAC-Net, under torchvision's key names.

Both descend from Caffe's ResNet: a block strides on its first 1×1 convolution, and the stem's pool
rounds up. torchvision's does neither, although its weights have the same shapes.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class Bottleneck(nn.Module):
    """A ResNet bottleneck block that strides on its first convolution, as Caffe's does."""

    def __init__(self, inputs: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 1, stride, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample: nn.Module = nn.Identity()
        if inputs != 4 * width:
            shortcut = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


def _stage(inputs: int, width: int, blocks: int, stride: int, dilation: int = 1) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width, 1, dilation) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride, dilation), *rest)


class ResNet(nn.Module):
    """A ResNet-50 or ResNet-101 that returns five feature maps: the stem's output, and that of each stage."""

    def __init__(self, depth: int, *, pool_padding: int, dilated: bool, stem_bias: bool = False) -> None:
        super().__init__()
        self.pool_padding = pool_padding
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=stem_bias)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = _stage(64, 64, 3, 1)
        self.layer2 = _stage(256, 128, 4, 2)
        self.layer3 = _stage(512, 256, {50: 6, 101: 23}[depth], 2)
        self.layer4 = _stage(1024, 512, 3, 1, 2) if dilated else _stage(1024, 512, 3, 2)

    def forward(self, x: Tensor) -> list[Tensor]:
        taps = [self.bn1(self.conv1(x)).relu()]
        x = F.max_pool2d(taps[0], 3, 2, self.pool_padding, ceil_mode=True)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
            taps.append(x)
        return taps
