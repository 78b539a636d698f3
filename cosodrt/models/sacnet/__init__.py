"""`sacnet`: SAC-Net (Hu et al., TCSVT 2021), which marks the salient objects of single images."""

from typing import TYPE_CHECKING, Literal

from cosodrt.bundle.manifest import Refinement
from cosodrt.models.spec import ModelSpec, TrainingDefaults, saliency_model

if TYPE_CHECKING:
    from cosodrt.models.checkpoints import State
    from cosodrt.models.sacnet.network import SACNet


def from_state(state: "State", origin: object) -> "SACNet":
    """Build SAC-Net from a checkpoint's tensors, whose names tell ResNet-50 from ResNet-101.

    Args:
        state: The network's state_dict, such as `cosodrt.models.caffe.read_caffemodel` returns.
        origin: What to call the file in an error message.

    Returns:
        The network in eval mode.
    """
    from cosodrt.models.checkpoints import load_strictly
    from cosodrt.models.sacnet.network import SACNet

    depth: Literal[50, 101] = 101 if any(name.startswith("base.layer3.6.") for name in state) else 50
    return load_strictly(lambda: SACNet(depth), state, origin, f"SAC-Net on ResNet-{depth}")


SPEC = ModelSpec(
    name="sacnet",
    assemble=saliency_model(from_state),
    weights="a SAC-Net .caffemodel or safetensors file",
    size=(400, 400),
    refinement=Refinement(use_crf=True),
    training=TrainingDefaults(
        "cosodrt.training.networks:SACNetTask",
        size=(400, 400),
        epochs=48,
        batch=1,
        accumulate=10,
        rate=1e-5,
        architectures=("resnet50", "resnet101"),
    ),
)
