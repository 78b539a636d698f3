"""The registry of models. Reading it needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from cosodrt.bundle.manifest import Grouping, Refinement
from cosodrt.errors import InputError
from cosodrt.io.hub import HubFile

VGG16 = HubFile(
    "timm/vgg16.tv_in1k",
    "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    used_tensors=r"features\.",
    used_tensors_sha256="095be582c40e93bb1362ffe2e0133be3af9d6449c9c35d656f0e94d5053f8f2c",
)
DINOV2_S = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    used_tensors=r"embeddings\.(cls_token|position_embeddings|patch_embeddings\.)|encoder\.layer\.|layernorm\.",
    used_tensors_sha256="8a925cafe0c5c1594fc03405f39c1f1ead0330292ff7d32c9fdb04bbf77a55c7",
)
_HEADS = Path(__file__).parent / "heads"


@dataclass(frozen=True)
class Model:
    name: str
    assemble: str
    """The function of `cosodrt.models.assembly` that builds its networks."""
    weights: str
    """What `--weights` takes, in words."""
    refinement: Refinement
    grouping: Grouping | None = None
    backbone: HubFile | None = None
    head: Path | None = None
    """Default weights. A model that has them is small enough to carry its weights in the bundle."""
    head_sha256: str = ""
    marker: bytes | None = None
    """A tensor name by which a safetensors file is known as this model's head."""


def refine(refinement: Refinement, grouping: Grouping | None, ranking: bool | None, crf: bool | None) -> Refinement:
    """Apply a user's switches; None leaves a step as it is."""
    if ranking and not (grouping and grouping.decoder == "gate"):
        raise InputError("This model has no ranking step; coegnet and coegnet-slim do. Leave --ranking out.")
    chosen = {name: value for name, value in (("use_ranking", ranking), ("use_crf", crf)) if value is not None}
    return replace(refinement, **chosen)


_GATE = Grouping("gate", centre=True, rounds=1, consensus=1)
_RANKING_AND_CRF = Refinement(use_ranking=True, use_crf=True)

MODELS = {
    model.name: model
    for model in (
        Model(
            "coeg-dino",
            "coeg_dino",
            "a head from `cosodrt train coeg-dino`",
            refinement=Refinement(),
            grouping=Grouping("head", centre=False, rounds=3, consensus=2),
            backbone=DINOV2_S,
            head=_HEADS / "group_head.safetensors",
            head_sha256="c1eccf8e490e953b2468dc4e7e29432fd1fcb4a4ebe236cbbd0e136081f71e62",
            marker=b'"probe.weight"',
        ),
        Model(
            "coegnet-slim",
            "coegnet_slim",
            "a head from `cosodrt train coegnet-slim`",
            _RANKING_AND_CRF,
            _GATE,
            VGG16,
            head=_HEADS / "slim_head.safetensors",
            head_sha256="1263fdd04c26f7d1b3d8f300ac5b904a92501a45ea65869012115714e539bf96",
            marker=b'"lateral.0.0.weight"',
        ),
        Model(
            "coegnet",
            "coegnet",
            "an EGNet checkpoint, a SAC-Net file or an ONNX saliency model",
            _RANKING_AND_CRF,
            _GATE,
            VGG16,
        ),
        Model("egnet", "egnet", "an EGNet checkpoint, such as the authors' epoch_resnet.pth", Refinement()),
        Model("sacnet", "sacnet", "a SAC-Net .caffemodel or safetensors file", Refinement(use_crf=True)),
    )
}
DEFAULT = "coeg-dino"


def find(name: str) -> Model:
    if name not in MODELS:
        raise InputError(f"There is no model named '{name}'. Choose from {', '.join(MODELS)}.")
    return MODELS[name]


def model_for(weights: Path | None) -> Model:
    """The model meant when none is named: a head's own, or CoEG-Net around any other weights."""
    if weights is None:
        return MODELS[DEFAULT]
    with weights.open("rb") as file:
        header = file.read(1 << 16)
    return next((model for model in MODELS.values() if model.marker and model.marker in header), MODELS["coegnet"])
