"""A whole group model in one file. Its descriptors are colours, and its head follows the attention."""

import torch
import torch.nn.functional as F
from torch import nn

from cosodrt.bundle.contract import Role, Signature, Stage
from cosodrt.bundle.manifest import Grouping
from cosodrt.models.checkpoints import load_strictly
from cosodrt.models.spec import ModelSpec
from cosodrt.models.weights import read_state
from cosodrt.runtime.assembly import Assembly, Part

ENCODER = Signature(
    Stage.ENCODE,
    inputs={"frames": Role.IMAGE},
    outputs={"colours": Role.DESCRIPTORS, "vividness": Role.PROBE, "brightness": Role.CONTEXT, "gate": Role.CONTEXT},
)
HEAD = Signature(
    Stage.DECODE,
    inputs={"frames": Role.IMAGE, "brightness": Role.CONTEXT, "cosines": Role.ATTENTION},
    outputs={"scores": Role.LOGIT},
)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour = nn.Conv2d(3, 3, 4, stride=4)

    def forward(self, frames):
        planes = frames.float().permute(0, 3, 1, 2) / 255
        colours = self.colour(planes)
        vividness = 20 * colours.abs().amax(1) - 5
        return colours.permute(0, 2, 3, 1), vividness, planes.mean(1), planes[:, 0] + 1


class Head(nn.Module):
    def forward(self, frames, brightness, cosines):
        attention = F.interpolate(cosines[:, None], frames.shape[1:3], mode="bilinear")[:, 0]
        return 20 * (attention - 0.7) + brightness + frames.float()[..., 0] / 2550


def toy_weights():
    """Each descriptor is a patch's mean colour, less its grey."""
    mixing = (torch.eye(3) - 1 / 3)[..., None, None].repeat(1, 1, 4, 4) / 16
    return {"colour.weight": mixing, "colour.bias": torch.full((3,), 0.05)}


def assemble(recipe):
    encoder = load_strictly(Encoder, read_state(recipe.weights, SPEC.weights), recipe.weights, "the toy model")
    return Assembly(recipe.size or SPEC.size, {"encoder": Part(encoder, ENCODER), "head": Part(Head(), HEAD)})


SPEC = ModelSpec(
    name="toy",
    assemble=assemble,
    weights="the toy model's safetensors file",
    size=(64, 64),
    grouping=Grouping("head", centre=False, rounds=2, consensus=1),
    own_tensor="colour.weight",
)
