"""CoEG-Net (Fan et al., TPAMI 2021): a PCA of VGG16's features chooses among the objects that a prior finds salient.

In `coegnet`, the prior is a network of its own. In `coegnet-slim`, it is a small head on the same VGG16 pass.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from cosodrt.bundle.manifest import Grouping, Refinement
from cosodrt.io.hub import HubFile
from cosodrt.models.spec import HEADS, ModelSpec, TrainingDefaults

if TYPE_CHECKING:
    from cosodrt.models.recipe import Recipe
    from cosodrt.runtime.assembly import Assembly

VGG16 = HubFile(
    "timm/vgg16.tv_in1k",
    "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    used_tensors=r"features\.",
    used_tensors_sha256="095be582c40e93bb1362ffe2e0133be3af9d6449c9c35d656f0e94d5053f8f2c",
)


def _assemble(recipe: "Recipe") -> "Assembly":
    from cosodrt.models.coegnet.networks import assemble

    return assemble(recipe)


def _assemble_slim(recipe: "Recipe") -> "Assembly":
    from cosodrt.models.coegnet.networks import assemble_slim

    return assemble_slim(recipe)


SPEC = ModelSpec(
    name="coegnet",
    assemble=_assemble,
    weights="an EGNet checkpoint, a SAC-Net file or an ONNX saliency model",
    grouping=Grouping("gate", centre=True, rounds=1, consensus=1),
    refinement=Refinement(use_ranking=True, use_crf=True),
    backbone=VGG16,
)
SLIM_SPEC = replace(
    SPEC,
    name="coegnet-slim",
    assemble=_assemble_slim,
    weights="a head from `cosodrt train coegnet-slim`",
    head=HEADS / "slim_head.safetensors",
    head_sha256="1263fdd04c26f7d1b3d8f300ac5b904a92501a45ea65869012115714e539bf96",
    own_tensor="lateral.0.0.weight",
    training=TrainingDefaults(
        "cosodrt.training.heads:SlimTask", (256, 256), epochs=12, batch=64, accumulate=1, rate=2e-3
    ),
)
