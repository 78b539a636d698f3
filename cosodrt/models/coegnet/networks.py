"""The networks of `coegnet` and `coegnet-slim`. All of them run before the PCA."""

from torch import Tensor, nn

from cosodrt.bundle.contract import SALIENCY_NETWORK, Role, Signature, Stage, named_after
from cosodrt.images import Size
from cosodrt.models import egnet, sacnet, weights
from cosodrt.models.checkpoints import load_strictly
from cosodrt.models.coegnet.onnx_prior import OnnxPrior
from cosodrt.models.coegnet.slim_head import SlimHead
from cosodrt.models.layers import imagenet_input
from cosodrt.models.recipe import Recipe
from cosodrt.models.sacnet.network import is_sacnet
from cosodrt.models.vgg import VGG16, read_vgg16
from cosodrt.runtime.assembly import Assembly, Part


class _Encoder(nn.Module):
    """Returns VGG16's relu5_3 as the descriptors and, if it has a head, that head's saliency logits as the prior."""

    def __init__(self, backbone: VGG16, head: SlimHead | None = None) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head = imagenet_input(), backbone, head

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x = self.normalise(image)
        taps = self.backbone(x)
        descriptors = taps[-1].permute(0, 2, 3, 1)
        return (descriptors,) if self.head is None else (descriptors, self.head(x, taps))


def _encoder(recipe: Recipe, head: SlimHead | None = None) -> Part:
    outputs = named_after(Role.DESCRIPTORS) if head is None else named_after(Role.DESCRIPTORS, Role.PRIOR)
    module = _Encoder(read_vgg16(recipe.backbone_file()), head)
    return Part(module, Signature(Stage.ENCODE, named_after(Role.IMAGE), outputs))


def _read_prior(recipe: Recipe) -> tuple[nn.Module, Size]:
    """Return the saliency network that the weights hold, and the size at which it runs."""
    if weights.is_onnx(recipe.weights):
        prior = OnnxPrior(recipe.weights, recipe.size, recipe.model.size)
        return prior, prior.size
    state = weights.read_state(recipe.weights, recipe.model.weights)
    model = sacnet if is_sacnet(state) else egnet
    return model.from_state(state, recipe.weights), recipe.size or model.SPEC.size


def assemble(recipe: Recipe) -> Assembly:
    """Build `coegnet`: VGG16 for the descriptors, and a separate saliency network for the prior."""
    prior, size = _read_prior(recipe)
    return Assembly(size, {"features": _encoder(recipe), "saliency": Part(prior, SALIENCY_NETWORK)})


def assemble_slim(recipe: Recipe) -> Assembly:
    """Build `coegnet-slim`: one VGG16 pass that gives both the descriptors and, through a small head, the prior."""
    state = weights.read_state(recipe.weights, recipe.model.weights)
    head = load_strictly(SlimHead, state, recipe.weights, "a coegnet-slim head")
    return Assembly(recipe.size or recipe.model.size, {"encoder": _encoder(recipe, head)})
