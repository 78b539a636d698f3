"""Folding DINOv2's published weights, in NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save_file

from cosodrt.errors import WeightsError
from cosodrt.models.array_files import read_arrays
from cosodrt.models.coeg_dino import DINOV2_S
from cosodrt.models.coeg_dino.backbone import read_backbone
from cosodrt.models.coeg_dino.folding import fold_published, token_grid


@pytest.fixture(scope="module")
def published():
    return read_arrays(DINOV2_S.download())


@pytest.mark.parametrize("size", [(256, 256), (32, 700), (518, 518)])
def test_positions_are_resized_as_pytorch_resizes_them(published, size):
    square = torch.tensor(published["embeddings.position_embeddings"])[:, 1:].mT.unflatten(2, (37, 37))
    expected = F.interpolate(square.double(), token_grid(size), mode="bicubic", align_corners=False).flatten(2).mT
    np.testing.assert_allclose(fold_published(published, size)["positions"][:, 1:], expected.numpy(), 1e-6, 1e-9)


def test_positions_of_another_grid_are_refused(published, tmp_path):
    name = "embeddings.position_embeddings"
    save_file(published | {name: published[name][:, :257]}, file := tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match="is not DINOv2-S: its tensors have other shapes"):
        read_backbone(file, (56, 56))
    file.unlink()
