"""Folding DINOv2's published weights, in NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save_file

from cosodrt.errors import WeightsError
from cosodrt.models.array_files import read_arrays
from cosodrt.models.coeg_dino import DINOV2_S, SPEC
from cosodrt.models.coeg_dino.backbone import read_backbone
from cosodrt.models.coeg_dino.folding import fold_published
from cosodrt.models.coeg_dino.weights import head_from_state
from cosodrt.models.weights import read_state


@pytest.fixture(scope="module")
def published():
    return read_arrays(DINOV2_S.download())


@pytest.mark.parametrize("grid", [(15, 15), (2, 50), (37, 37)])
def test_positions_are_resized_as_pytorch_resizes_them(published, grid):
    square = torch.tensor(published["embeddings.position_embeddings"])[:, 1:].mT.unflatten(2, (37, 37))
    expected = F.interpolate(square.double(), grid, mode="bicubic", align_corners=False).flatten(2).mT
    np.testing.assert_allclose(fold_published(published, grid)["positions"][:, 1:], expected.numpy(), 1e-6, 1e-9)


def test_the_weights_choose_the_grid_and_older_ones_have_a_token_for_each_patch():
    state = read_state(SPEC.head, "a head")
    assert head_from_state(state, "new").grid((256, 256)) == (15, 15)
    del state["token_stride"]
    assert head_from_state(state, "old").grid((256, 20)) == (18, 2)


@pytest.mark.parametrize("stride", [0, 33])
def test_an_impossible_token_stride_is_refused(stride):
    with pytest.raises(WeightsError, match=r"mine has a token stride of .*; expected 8 to 32"):
        head_from_state(read_state(SPEC.head, "a head") | {"token_stride": torch.tensor(float(stride))}, "mine")


def test_positions_of_another_grid_are_refused(published, tmp_path):
    name = "embeddings.position_embeddings"
    save_file(published | {name: published[name][:, :257]}, file := tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match="is not DINOv2-S: its tensors have other shapes"):
        read_backbone(file, (4, 4))
    file.unlink()
