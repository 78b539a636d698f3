"""EGNet (Zhao et al., ICCV 2019) on VGG16 or ResNet-50. Module names are the authors' checkpoint keys."""

from typing import Literal, NamedTuple

from torch import Tensor, nn

from cosodrt.models.layers import caffe_input, resize_like
from cosodrt.models.resnet import ResNet
from cosodrt.models.vgg import VGG16

_WIDTHS = (128, 256, 512, 512, 512)


def _up(x: Tensor, other: Tensor) -> Tensor:
    return resize_like(x, other, align_corners=True)


def _tower(width: int, kernel: int, bias: bool = True) -> nn.Sequential:
    tower = nn.Sequential()
    for _ in range(3):
        tower.extend([nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=bias), nn.ReLU(inplace=True)])
    return tower


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.ReLU(inplace=True))


def _score(width: int) -> nn.Conv2d:
    return nn.Conv2d(width, 1, 3, padding=1)


class _VggBackbone(nn.Module):
    """VGG16 with overlapping pools and a sixth block."""

    def __init__(self) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.base = VGG16(nn.MaxPool2d(3, 2, 1))
        self.base_ex = nn.ModuleDict({"ex": _tower(512, 3, bias=False)})

    def forward(self, x: Tensor) -> list[Tensor]:
        taps = self.base(x)
        return [*taps, self.base_ex["ex"](self.pool(taps[-1]))]


class _Conversions(nn.Module):
    """Projects ResNet's feature maps to the channel counts of VGG's."""

    def __init__(self) -> None:
        super().__init__()
        self.convert0 = nn.ModuleList(map(_projection, (64, 256, 512, 1024, 2048), _WIDTHS))

    def forward(self, taps: list[Tensor]) -> list[Tensor]:
        return [convert(tap) for convert, tap in zip(self.convert0, taps, strict=True)]


class _TopDown(nn.Module):
    """The top-down pathway. It returns the edge feature, then four object features from fine to coarse."""

    def __init__(self) -> None:
        super().__init__()
        # The first projection is in every checkpoint, but nothing runs it.
        self.trans = nn.ModuleList(map(_projection, (256, 512, 512), (128, 256, 128)))
        self.up = nn.ModuleList(map(_tower, _WIDTHS, (3, 3, 5, 5, 7)))
        self.score = nn.ModuleList(map(_score, _WIDTHS))

    def forward(self, taps: list[Tensor]) -> list[Tensor]:
        c0, c1, c2, c3, c4 = taps
        f4 = self.up[4](c4)
        f3 = self.up[3](c3 + _up(f4, c3))
        f2 = self.up[2](c2 + _up(f3, c2))
        f1 = self.up[1](c1 + _up(self.trans[1](f2), c1))
        edge = self.up[0](c0 + _up(self.trans[2](f4), c0))
        return [edge, f1, f2, f3, f4]


class _EdgeGuidance(nn.Module):
    """Joins each object feature with the edge feature. Its module lists are nested to match the checkpoints' keys."""

    def __init__(self) -> None:
        super().__init__()
        self.trans = nn.ModuleList([nn.ModuleList(_projection(width, 128) for width in _WIDTHS[1:])])
        self.up = nn.ModuleList([nn.ModuleList(_tower(128, kernel) for kernel in (3, 5, 5, 7))])
        self.score = nn.ModuleList([nn.ModuleList(_score(128) for _ in range(4))])
        self.final_score = nn.Sequential(nn.Conv2d(128, 128, 5, padding=2), nn.ReLU(inplace=True), _score(128))

    def forward(self, edge: Tensor, objects: list[Tensor]) -> list[Tensor]:
        branches = zip(self.trans[0].children(), self.up[0].children(), objects, strict=True)
        return [tower(edge + _up(project(feature), edge)) for project, tower, feature in branches]

    def fuse(self, guided: list[Tensor]) -> Tensor:
        return self.final_score(sum(guided[1:], guided[0]))


class SupervisedLogits(NamedTuple):
    """The N×H×W logits that training supervises: the edge map, and nine saliency maps, of which the last is final."""

    edge: Tensor
    saliency: list[Tensor]


class EGNet(nn.Module):
    """Turns N×H×W×3 RGB uint8 frames into N×H×W saliency logits."""

    def __init__(self, backbone: Literal["vgg16", "resnet50"]) -> None:
        super().__init__()
        vgg = backbone == "vgg16"
        self.normalise = caffe_input()
        self.base = _VggBackbone() if vgg else ResNet(50, pool_padding=1, dilated=True)
        self.convert = nn.Identity() if vgg else _Conversions()
        self.merge1 = _TopDown()
        self.merge2 = _EdgeGuidance()

    def _features(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        features = self.merge1(self.convert(self.base(x)))
        return features, self.merge2(features[0], features[1:])

    def forward(self, image: Tensor) -> Tensor:
        x = self.normalise(image)
        return _up(self.merge2.fuse(self._features(x)[1]), x).squeeze(1)

    def supervised(self, image: Tensor) -> SupervisedLogits:
        """Return the logits of every side output, for training."""
        x = self.normalise(image)
        features, guided = self._features(x)
        heads = [*self.merge1.score, *self.merge2.score[0].children()]
        scores = [head(feature) for head, feature in zip(heads, features + guided, strict=True)]
        edge, *saliency = (_up(score, x).squeeze(1) for score in (*scores, self.merge2.fuse(guided)))
        return SupervisedLogits(edge, saliency)
