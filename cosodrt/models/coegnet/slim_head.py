"""The slim saliency head, which reads the VGG16 pass that CoEG-Net makes anyway."""

from torch import Tensor, nn

from cosodrt.models.layers import conv_block, resize_like


class SlimHead(nn.Module):
    """Turns VGG16's four feature maps into N×H×W saliency logits, at the size of the normalised image `x`."""

    def __init__(self) -> None:
        super().__init__()
        widths = (32, 32, 64, 128)
        self.lateral = nn.ModuleList(map(conv_block, (128, 256, 512, 512), widths, (1, 1, 1, 1)))
        self.context = nn.Sequential(conv_block(128, 128, 3, 2), conv_block(128, 128, 5), conv_block(128, 128, 5))
        self.merge = nn.ModuleList(
            nn.Sequential(conv_block(width, width), conv_block(width, finer))
            for width, finer in zip(widths, (16, *widths[:-1]), strict=True)
        )
        self.score = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x: Tensor, taps: list[Tensor]) -> Tensor:
        levels = [lateral(tap) for lateral, tap in zip(self.lateral, taps, strict=True)]
        y = self.context(levels[-1])
        for index in reversed(range(len(levels))):
            y = self.merge[index](levels[index] + resize_like(y, levels[index], align_corners=False))
        return resize_like(self.score(y), x, align_corners=False).squeeze(1)
