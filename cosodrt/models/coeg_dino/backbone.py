"""DINOv2-S (Oquab et al., 2023) for one grid of tokens, with its constants folded into the weights for inference."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosodrt.errors import WeightsError, first_line
from cosodrt.images import Size
from cosodrt.io.tensor_files import as_array
from cosodrt.models.checkpoints import load_strictly
from cosodrt.models.coeg_dino.folding import DEPTH, HEADS, PATCH, WIDTH, fold_published
from cosodrt.models.weights import read_state

_TAPS = (3, 6, 9, 12)  # The network returns the outputs of these blocks, counted from 1.


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # Split after the reshape, so that TensorRT-RTX fuses the attention and adds one copy kernel, not three.
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3 * HEADS, WIDTH // HEADS)).split(HEADS, 2)
        attention = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(-1)
        x = x + self.mix((attention @ value.transpose(1, 2)).transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class DinoV2(nn.Module):
    """Takes normalised images, and gives the normalised tokens of blocks 3, 6, 9 and 12, each N×384×h×w."""

    def __init__(self, grid: Size) -> None:
        super().__init__()
        self.grid = grid
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(torch.zeros(1, 1 + self.grid[0] * self.grid[1], WIDTH))
        self.blocks = nn.ModuleList(_Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = F.interpolate(x, [PATCH * cells for cells in self.grid], mode="bilinear", align_corners=False)
        x = F.pad(self.patches(x).flatten(2).mT, (0, 0, 1, 0)) + self.positions
        taps = []
        for depth, block in enumerate(self.blocks, 1):
            x = block(x)
            if depth in _TAPS:
                taps.append(self.norm(x[:, 1:]).mT.unflatten(2, self.grid))
        return taps


def read_backbone(path: Path, grid: Size) -> DinoV2:
    """Return DINOv2-S, which resizes its images to this grid of patches, from a file in the hub's format."""
    published = read_state(path, "DINOv2-S's model.safetensors")
    try:
        folded = fold_published({name: as_array(tensor) for name, tensor in published.items()}, grid)
    except KeyError as error:
        raise WeightsError(f"{path} is not DINOv2-S: it has no {error}. Give the right file.") from error
    except (ValueError, IndexError) as error:
        raise WeightsError(
            f"{path} is not DINOv2-S: its tensors have other shapes ({first_line(error)}). Give the right file."
        ) from error
    state = {name: torch.tensor(array) for name, array in folded.items()}
    return load_strictly(lambda: DinoV2(grid), state, path, "DINOv2-S")
