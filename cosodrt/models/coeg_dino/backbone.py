"""DINOv2-S (Oquab et al., 2023) for one image size, with its constants folded into the weights for inference."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosodrt.errors import WeightsError
from cosodrt.images import Size
from cosodrt.models.checkpoints import load_strictly
from cosodrt.models.weights import read_state

WIDTH = 384
_PATCH, _HEADS, _TRAINED_GRID = 14, 6, 37
_TAPS = (3, 6, 9, 12)  # The network returns the outputs of these blocks, counted from 1.


def token_grid(size: Size) -> Size:
    """Return the number of rows and columns of patch tokens in an image of this size."""
    return size[0] // _PATCH, size[1] // _PATCH


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        # Split after the reshape, so that TensorRT-RTX fuses the attention and adds one copy kernel, not three.
        query, key, value = self.qkv(self.norm1(x)).unflatten(2, (3 * _HEADS, WIDTH // _HEADS)).split(_HEADS, 2)
        attention = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(-1)
        x = x + self.mix((attention @ value.transpose(1, 2)).transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class DinoV2(nn.Module):
    """Takes normalised images, and gives the normalised tokens of blocks 3, 6, 9 and 12, each N×384×h×w."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.grid = token_grid(size)
        self.patches = nn.Conv2d(3, WIDTH, _PATCH, _PATCH)
        self.positions = nn.Parameter(torch.zeros(1, 1 + self.grid[0] * self.grid[1], WIDTH))
        self.blocks = nn.ModuleList(_Block() for _ in range(_TAPS[-1]))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = F.interpolate(x, [_PATCH * cells for cells in self.grid], mode="bilinear", align_corners=False)
        x = F.pad(self.patches(x).flatten(2).mT, (0, 0, 1, 0)) + self.positions
        taps = []
        for depth, block in enumerate(self.blocks, 1):
            x = block(x)
            if depth in _TAPS:
                taps.append(self.norm(x[:, 1:]).mT.unflatten(2, self.grid))
        return taps


def fold_published(published: Mapping[str, Tensor], size: Size) -> dict[str, Tensor]:
    """Return the hub's weights as a state of `DinoV2`.

    Layer scales, the attention's scale and the class token are folded into their neighbours. Scaling
    the queries before their product with the keys also keeps that product far from FP16's limit.
    """
    state: dict[str, Tensor] = {}

    def take(ours: str, theirs: str, gain: Tensor | float = 1.0) -> None:
        weight = published[f"{theirs}.weight"]
        state[f"{ours}.weight"] = weight * (gain[:, None] if isinstance(gain, Tensor) else gain)
        state[f"{ours}.bias"] = published[f"{theirs}.bias"] * gain

    take("patches", "embeddings.patch_embeddings.projection")
    take("norm", "layernorm")
    for index in range(_TAPS[-1]):
        ours, theirs = f"blocks.{index}", f"encoder.layer.{index}"
        take(f"{ours}.norm1", f"{theirs}.norm1")
        for part in ("weight", "bias"):
            query, key, value = (
                published[f"{theirs}.attention.attention.{name}.{part}"] for name in ("query", "key", "value")
            )
            state[f"{ours}.qkv.{part}"] = torch.cat([query * (WIDTH // _HEADS) ** -0.5, key, value])
        take(f"{ours}.mix", f"{theirs}.attention.output.dense", published[f"{theirs}.layer_scale1.lambda1"])
        take(f"{ours}.norm2", f"{theirs}.norm2")
        take(f"{ours}.fc1", f"{theirs}.mlp.fc1")
        take(f"{ours}.fc2", f"{theirs}.mlp.fc2", published[f"{theirs}.layer_scale2.lambda1"])

    positions = published["embeddings.position_embeddings"]
    square = positions[:, 1:].mT.unflatten(2, (_TRAINED_GRID, _TRAINED_GRID))
    patches = F.interpolate(square, token_grid(size), mode="bicubic", align_corners=False).flatten(2).mT
    state["positions"] = torch.cat([positions[:, :1] + published["embeddings.cls_token"], patches], 1)
    return state


def read_backbone(path: Path, size: Size) -> DinoV2:
    """Return DINOv2-S for images of one size, from a file in the hub's format."""
    try:
        state = fold_published(read_state(path, "DINOv2-S's model.safetensors"), size)
    except KeyError as error:
        raise WeightsError(f"{path} is not DINOv2-S: it has no {error}. Give the right file.") from error
    return load_strictly(lambda: DinoV2(size), state, path, "DINOv2-S")
