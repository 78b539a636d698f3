"""SAC-Net (Hu et al., TCSVT 2021) on ResNet-101 or ResNet-50. Lists of levels go from fine to coarse."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

from cosodrt.models.layers import caffe_input, resize_like
from cosodrt.models.resnet import ResNet
from cosodrt.models.sacnet.recurrence import translate

_TAPS = (256, 512, 1024, 2048)
_WIDTH = 256
_SCANNED = 85  # Each branch and direction of the recurrence has this many channels.
_INITIAL_ATTENUATION = (1.0, 0.67, 0.33)
_BRANCHES = len(_INITIAL_ATTENUATION)
_CONTEXT = _BRANCHES * 4 * _SCANNED


def _up(x: Tensor, other: Tensor) -> Tensor:
    return resize_like(x, other, align_corners=True)


def _initialise(layer: nn.Conv2d | nn.Linear, std: float = 0.01) -> nn.Module:
    if not layer.weight.is_meta:  # Drawing random numbers on the meta device imports PyTorch's compiler, which is slow.
        for name, parameter in layer.named_parameters():
            nn.init.normal_(parameter, std=std if name == "weight" else 0)
    return layer


def _norm() -> nn.GroupNorm:
    return nn.GroupNorm(32, _WIDTH)


def _block(inputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, _WIDTH, kernel, padding=kernel // 2)
    return nn.Sequential(_initialise(convolution, (2 / inputs) ** 0.5 / kernel), _norm(), nn.ReLU(inplace=True))


def _attention() -> nn.Sequential:
    scores = _initialise(nn.Conv2d(_WIDTH, _BRANCHES, 1))
    return nn.Sequential(_block(_WIDTH, 3), _block(_WIDTH, 3), scores, nn.Softmax(1))


class _Pyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_block(width, 1) for width in _TAPS)
        self.smooth = nn.ModuleList(_block(_WIDTH, 3) for _ in _TAPS[1:])

    def forward(self, taps: list[Tensor]) -> list[Tensor]:
        levels = [lateral(tap) for lateral, tap in zip(self.lateral, taps, strict=True)]
        for index in reversed(range(len(self.smooth))):
            levels[index] = self.smooth[index](levels[index] + _up(levels[index + 1], levels[index]))
        return levels


class _Round(nn.Module):
    """One round of SAC-Net's spatial attenuation, on all pyramid levels at once.

    The contexts are laid out as N×H×W×C, which keeps the scan's lanes contiguous and makes each 1×1 convolution a
    linear layer.
    """

    attenuation: Tensor
    """The attenuation factors, with the shape levels × directions (left, right, up, down) × branches × channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.reduce = nn.ModuleList(_initialise(nn.Linear(inputs, _SCANNED)) for _ in _TAPS)
        self.attention = nn.ModuleList(_attention() for _ in _TAPS)
        self.slope = nn.Parameter(torch.full((len(_TAPS), _BRANCHES, _SCANNED), 0.1))
        branches = [[factor] * _SCANNED for factor in _INITIAL_ATTENUATION]
        self.register_buffer("attenuation", torch.tensor([[branches] * 4] * len(_TAPS)))

    def forward(self, contexts: list[Tensor], pyramid: list[Tensor]) -> list[Tensor]:
        reduced = [reduce(context) for reduce, context in zip(self.reduce, contexts, strict=True)]
        translated = translate(reduced, self.attenuation, self.slope)
        return [
            (branches * attend(level).movedim(1, 3).unsqueeze(4)).flatten(3)
            for branches, attend, level in zip(translated, self.attention, pyramid, strict=True)
        ]


class _Head(nn.Module):
    """Predicts one pyramid level's logits at that level's size.

    Upsampling them afterwards gives the same result as upsampling the features, since the last convolution is 1×1.
    """

    def __init__(self) -> None:
        super().__init__()
        self.context = _initialise(nn.Linear(_CONTEXT, _WIDTH))
        self.norm = _norm()
        self.feature = _block(_WIDTH, 3)
        self.predict = _initialise(nn.Conv2d(_WIDTH, 1, 1))

    def forward(self, context: Tensor, level: Tensor) -> Tensor:
        context = self.norm(self.context(context).movedim(3, 1).contiguous()).relu()
        return self.predict(self.feature(level + context))


class SACNet(nn.Module):
    """Turns N×H×W×3 RGB uint8 frames into N×H×W saliency logits."""

    def __init__(self, depth: Literal[50, 101]) -> None:
        super().__init__()
        self.normalise = caffe_input()
        self.base = ResNet(depth, pool_padding=0, dilated=False, stem_bias=depth == 50)
        self.pyramid = _Pyramid()
        self.rounds = nn.ModuleList([_Round(_WIDTH), _Round(_CONTEXT)])
        self.heads = nn.ModuleList(_Head() for _ in _TAPS)

    def forward(self, image: Tensor) -> Tensor:
        return self.supervised(image)[-1]

    def supervised(self, image: Tensor) -> list[Tensor]:
        """Return the logits for training: the coarsest level's, then the running sums with each finer level's.

        The last sum is the network's output.
        """
        x = self.normalise(image)
        pyramid = self.pyramid(self.base(x)[1:])
        contexts = [level.movedim(1, 3) for level in pyramid]
        for attenuate in self.rounds:
            contexts = attenuate(contexts, pyramid)
        levels = zip(self.heads, contexts, pyramid, strict=True)
        logits = [_up(head(context, level), x).squeeze(1) for head, context, level in levels]
        return list(accumulate(reversed(logits)))


def is_sacnet(state: Mapping[str, Tensor]) -> bool:
    """Tell whether these tensors are meant for SAC-Net, without checking that all of them are there."""
    return any(name.startswith(("rounds.", "pyramid.")) for name in state)
