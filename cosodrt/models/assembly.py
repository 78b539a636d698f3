"""Each model's networks, with the tensors that they take and give. These are what is exported."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cosodrt.images import Size
from cosodrt.models import weights
from cosodrt.models.checkpoints import State, load_strictly
from cosodrt.models.coeg_dino.backbone import DinoV2
from cosodrt.models.coeg_dino.head import GroupHead, head_class
from cosodrt.models.coegnet.onnx_prior import OnnxPrior
from cosodrt.models.coegnet.slim_head import SlimHead
from cosodrt.models.layers import imagenet_input
from cosodrt.models.recipe import Recipe
from cosodrt.models.sacnet import network as sac
from cosodrt.models.vgg import VGG16

_SIZE, _SAC_SIZE = (256, 256), (400, 400)


@dataclass(frozen=True)
class Part:
    module: nn.Module
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ("image",)


@dataclass(frozen=True)
class Assembly:
    size: Size
    parts: dict[str, Part]


class _VggEncoder(nn.Module):
    """relu5_3 as descriptors and, given a head, its prior."""

    def __init__(self, backbone: VGG16, head: SlimHead | None = None) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head = imagenet_input(), backbone, head

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x = self.normalise(image)
        taps = self.backbone(x)
        descriptors = taps[-1].permute(0, 2, 3, 1)
        return (descriptors,) if self.head is None else (descriptors, self.head(x, taps))


class _DinoEncoder(nn.Module):
    def __init__(self, backbone: DinoV2, head: GroupHead) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head = imagenet_input(), backbone, head

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.head.summarise(self.backbone(self.normalise(image))))


class _DinoDecoder(nn.Module):
    def __init__(self, head: GroupHead) -> None:
        super().__init__()
        self.normalise, self.head = imagenet_input(), head

    def forward(
        self,
        image: Tensor,
        context: Tensor,
        attention: Tensor,
        descriptors: Tensor | None = None,
        direction: Tensor | None = None,
    ) -> Tensor:
        return self.head(*(self.normalise(image), context, attention, descriptors, direction)[: len(self.head.inputs)])


def _state(recipe: Recipe) -> State:
    return weights.read_state(recipe.weights, recipe.model.weights)


def _saliency(network: nn.Module, recipe: Recipe) -> Assembly:
    size = recipe.size or (_SAC_SIZE if isinstance(network, sac.SACNet) else _SIZE)
    return Assembly(size, {"saliency": Part(network, ("prior",))})


def egnet(recipe: Recipe) -> Assembly:
    return _saliency(weights.egnet_from_state(_state(recipe), recipe.weights), recipe)


def sacnet(recipe: Recipe) -> Assembly:
    return _saliency(sac.from_state(_state(recipe), recipe.weights), recipe)


def coegnet(recipe: Recipe) -> Assembly:
    if weights.is_onnx(recipe.weights):
        own = OnnxPrior(recipe.weights, recipe.size, _SIZE)
        prior = Assembly(own.size, {"saliency": Part(own, ("prior",))})
    else:
        prior = _saliency(weights.saliency_from_state(_state(recipe), recipe.weights), recipe)
    features = Part(_VggEncoder(weights.read_vgg16(recipe.backbone_file())), ("descriptors",))
    return Assembly(prior.size, {"features": features, **prior.parts})


def coegnet_slim(recipe: Recipe) -> Assembly:
    head = load_strictly(SlimHead, _state(recipe), recipe.weights, "a coegnet-slim head")
    encoder = _VggEncoder(weights.read_vgg16(recipe.backbone_file()), head)
    return Assembly(recipe.size or _SIZE, {"encoder": Part(encoder, ("descriptors", "prior"))})


def coeg_dino(recipe: Recipe) -> Assembly:
    size = recipe.size or _SIZE
    state = _state(recipe)
    head = load_strictly(head_class(state), state, recipe.weights, "a coeg-dino head")
    encoder = _DinoEncoder(weights.read_dino(recipe.backbone_file(), size), head)
    return Assembly(
        size,
        {
            "encoder": Part(encoder, ("descriptors", "probe", "context")),
            "head": Part(_DinoDecoder(head), ("logit",), head.inputs),
        },
    )


def assemble(recipe: Recipe) -> Assembly:
    """The recipe's networks in FP32, ready for inference."""
    with torch.no_grad():
        assembly: Assembly = globals()[recipe.model.assemble](recipe)
    for part in assembly.parts.values():
        part.module.eval().requires_grad_(False)
    return assembly
