"""VGG16's thirteen convolutions, numbered as in torchvision and in EGNet's checkpoints."""

from pathlib import Path

from torch import Tensor, nn

from cosodrt.models.checkpoints import load_strictly
from cosodrt.models.weights import read_state

_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


class VGG16(nn.Sequential):
    """VGG16's convolutions, which return the feature maps relu2_2, relu3_3, relu4_3 and relu5_3."""

    def __init__(self, pool: nn.MaxPool2d | None = None) -> None:
        super().__init__()
        self.taps: list[int] = []
        inputs = 3
        for width, convolutions in _BLOCKS:
            if len(self):
                self.append(pool or nn.MaxPool2d(2))
            for _ in range(convolutions):
                self.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)])
                inputs = width
            self.taps.append(len(self) - 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        taps = []
        for index, layer in enumerate(self):
            x = layer(x)
            if index in self.taps[1:]:
                taps.append(x)
        return taps


def read_vgg16(path: Path) -> VGG16:
    """Return the convolutions of timm's or torchvision's ImageNet VGG16."""
    state = read_state(path, "VGG16's model.safetensors")
    features = {name.removeprefix("features."): value for name, value in state.items() if "features." in name}
    return load_strictly(VGG16, features, path, "VGG16")
