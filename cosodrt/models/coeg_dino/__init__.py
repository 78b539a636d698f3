"""`coeg-dino`, the default model: DINOv2-S descriptors, and a small head that draws what follows the group's axis."""

from pathlib import Path
from typing import TYPE_CHECKING

from cosodrt.bundle.manifest import Grouping
from cosodrt.io.hub import HubFile
from cosodrt.io.tensor_files import safetensors_header
from cosodrt.models.coeg_dino.folding import graph_weights
from cosodrt.models.spec import HEADS, ModelSpec, Template, TrainingDefaults

if TYPE_CHECKING:
    from cosodrt.models.recipe import Recipe
    from cosodrt.runtime.assembly import Assembly

DINOV2_S = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    used_tensors=r"embeddings\.(cls_token|position_embeddings|patch_embeddings\.)|encoder\.layer\.|layernorm\.",
    used_tensors_sha256="8a925cafe0c5c1594fc03405f39c1f1ead0330292ff7d32c9fdb04bbf77a55c7",
)
_GROUPING = Grouping("head", centre=False, rounds=0, consensus=0, parts=16)


def _grouping_of(weights: Path) -> Grouping:
    """Weights of release 0.4 and before state no token stride. They keep the fit that their saved references have."""
    if "token_stride" in safetensors_header(weights):
        return _GROUPING
    return Grouping("head", centre=False, rounds=3, consensus=2)


def _assemble(recipe: "Recipe") -> "Assembly":
    from cosodrt.models.coeg_dino.networks import assemble

    return assemble(recipe)


SPEC = ModelSpec(
    name="coeg-dino",
    assemble=_assemble,
    weights="a head from `cosodrt train coeg-dino`",
    grouping=_GROUPING,
    grouping_of=_grouping_of,
    backbone=DINOV2_S,
    head=HEADS / "group_head.safetensors",
    head_sha256="9ae8f9dbf4b487829d702d284122c8c239354666aa7d0cb38a5e893c732fa6cc",
    earlier_heads=("c1eccf8e490e953b2468dc4e7e29432fd1fcb4a4ebe236cbbd0e136081f71e62",),
    template=Template(Path(__file__).parent / "template", graph_weights),
    integers_on_cpu=True,
    own_tensor="probe.weight",
    training=TrainingDefaults(
        "cosodrt.training.group_task:GroupTask",
        (256, 256),
        epochs=18,
        batch=64,
        accumulate=1,
        rate=2e-3,
        takes_boxes=True,
    ),
)
