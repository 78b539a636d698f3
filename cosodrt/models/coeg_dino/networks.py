"""The two networks of `coeg-dino`: the encoder, which runs before the PCA, and the head, which runs after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cosodrt.bundle.contract import Role, Signature, Stage, named_after
from cosodrt.models.coeg_dino.backbone import WIDTH, DinoV2, read_backbone
from cosodrt.models.coeg_dino.head import CLASSES, CONTEXT, GroupHead
from cosodrt.models.coeg_dino.weights import has_classifier, head_from_state
from cosodrt.models.layers import imagenet_input
from cosodrt.models.recipe import Recipe
from cosodrt.models.weights import read_state
from cosodrt.runtime.assembly import Assembly, Part

_ENCODER_OUTPUTS = named_after(Role.DESCRIPTORS, Role.PROBE, Role.CONTEXT)
_HEAD_INPUTS = Role.IMAGE, Role.CONTEXT, Role.ATTENTION
_CLASS_INPUTS = Role.DESCRIPTORS, Role.DIRECTION


class _Encoder(nn.Module):
    def __init__(self, backbone: DinoV2, head: GroupHead, with_classes: bool) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head, self.with_classes = imagenet_input(), backbone, head, with_classes

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        head, taps = self.head, self.backbone(self.normalise(image))
        if self.with_classes:
            return tuple(head.encode(taps))
        return head.centred(taps[-1]), head.probe(taps[-1]).squeeze(1), head.reduce(torch.cat(taps, 1))


class _Decoder(nn.Module):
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
        if descriptors is None:  # Without classes, the layers that read the missing channels have weights of zero.
            context = F.pad(context, (0, 0, 0, 0, 0, CONTEXT))
            descriptors = attention.new_zeros(*attention.shape, WIDTH + CLASSES)
            direction = descriptors[:, 0, 0]
        return self.head(self.normalise(image), context, attention, descriptors, direction)


def assemble(recipe: Recipe) -> Assembly:
    """Build both networks.

    Weights that have no classifier give tensors without its channels, which are the tensors that group states,
    bundles and saved references of those weights hold.
    """
    size, state = recipe.size or recipe.model.size, read_state(recipe.weights, recipe.model.weights)
    head, with_classes = head_from_state(state, recipe.weights), has_classifier(state)
    encoder = _Encoder(read_backbone(recipe.backbone_file(), head.grid(size)), head, with_classes)
    head_inputs = named_after(*_HEAD_INPUTS, *(_CLASS_INPUTS if with_classes else ()))
    parts = {
        "encoder": Part(encoder, Signature(Stage.ENCODE, named_after(Role.IMAGE), _ENCODER_OUTPUTS)),
        "head": Part(_Decoder(head), Signature(Stage.DECODE, head_inputs, named_after(Role.LOGIT))),
    }
    return Assembly(size, parts)
