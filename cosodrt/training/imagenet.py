"""torchvision's ImageNet weights, adapted to the Caffe-style backbones of EGNet and SAC-Net."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from cosodrt.io.hub import HubFile
from cosodrt.models import backbones, coegnet
from cosodrt.models.checkpoints import State, load_strictly
from cosodrt.models.layers import caffe_input, imagenet_input
from cosodrt.models.resnet import ResNet
from cosodrt.models.vgg import VGG16, read_vgg16
from cosodrt.models.weights import read_state
from cosodrt.training.settings import Settings

logger = logging.getLogger(__name__)
PUBLISHED = {
    "vgg16": coegnet.VGG16,
    "resnet50": HubFile(
        "timm/resnet50.tv_in1k",
        "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
        used_tensors=r"(conv1|bn1|layer\d)\.(?!.*num_batches_tracked)",
        used_tensors_sha256="ffd7afc0c94670b8e7963703319e53b19b0768d480ec4faaaeeaa2fa3591131b",
    ),
    "resnet101": HubFile("timm/resnet101.tv_in1k", "main", sha256=""),
}


def locate(published: HubFile, settings: Settings) -> Path:
    """Return the checked file of the `published` backbone, from the hub or from the folder that `settings` names."""
    logger.info("The backbone's weights come from %s.", settings.backbone or published.repository)
    local = published.local(settings.backbone) if settings.backbone else None
    return backbones.checked_file(published, local, settings.custom_backbone)


def _for_caffe_input(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Adapt a first convolution from torchvision's normalised RGB input to Caffe's, which is BGR minus a mean.

    Returns:
        The new weight, and the amount to add to the bias so that the output stays the same.
    """
    rgb, bgr = imagenet_input(), caffe_input()
    weight = (weight * rgb.scale).flip(1)
    return weight, (weight * (bgr.mean - rgb.mean.flip(0))).sum((1, 2, 3))


def initialise_vgg16(backbone: VGG16, file: Path) -> None:
    """Load torchvision's VGG16 weights from `file` into a backbone that takes Caffe's input."""
    state = read_vgg16(file).state_dict()
    state["0.weight"], shift = _for_caffe_input(state["0.weight"])
    state["0.bias"] += shift
    backbone.load_state_dict(state)


def initialise_resnet(backbone: ResNet, file: Path, depth: int) -> None:
    """Load torchvision's ResNet weights from `file` into a backbone of that `depth` that takes Caffe's input."""
    published = read_state(file, f"ResNet-{depth}'s model.safetensors")
    published = {name: value for name, value in published.items() if not name.startswith("fc.")}
    state: State = load_strictly(
        lambda: ResNet(depth, pool_padding=1, dilated=False), published, file, f"ResNet-{depth}"
    ).state_dict()
    # The input's scale is folded into the batch norm. Folded into the convolution, it would make the weights tiny
    # compared with Adam's steps.
    gain = 1 / imagenet_input().scale.mean()
    state["conv1.weight"], shift = _for_caffe_input(gain * state["conv1.weight"])
    state["bn1.running_mean"] = gain * state["bn1.running_mean"] - shift
    state["bn1.running_var"] = gain**2 * (state["bn1.running_var"] + backbone.bn1.eps) - backbone.bn1.eps
    if backbone.conv1.bias is not None:
        state["conv1.bias"] = torch.zeros_like(shift)
    backbone.load_state_dict(state)
