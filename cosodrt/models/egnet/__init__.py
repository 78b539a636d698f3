"""`egnet`: EGNet (Zhao et al., ICCV 2019), which marks the salient objects of single images."""

from typing import TYPE_CHECKING

from cosodrt.models.spec import ModelSpec, TrainingDefaults, saliency_model

if TYPE_CHECKING:
    from cosodrt.models.checkpoints import State
    from cosodrt.models.egnet.network import EGNet


def from_state(state: "State", origin: object) -> "EGNet":
    """Build EGNet from a checkpoint's tensors, whose names tell VGG16 from ResNet-50.

    Args:
        state: The network's state_dict.
        origin: What to call the file in an error message.

    Returns:
        The network in eval mode.
    """
    from cosodrt.models.checkpoints import load_strictly
    from cosodrt.models.egnet.network import EGNet

    if "base.conv1.weight" in state:
        return load_strictly(lambda: EGNet("resnet50"), state, origin, "EGNet on ResNet-50")
    return load_strictly(lambda: EGNet("vgg16"), state, origin, "EGNet")


SPEC = ModelSpec(
    name="egnet",
    assemble=saliency_model(from_state),
    weights="an EGNet checkpoint, such as the authors' epoch_resnet.pth",
    training=TrainingDefaults(
        "cosodrt.training.networks:EGNetTask",
        size=None,
        epochs=30,
        batch=1,
        accumulate=10,
        rate=5e-5,
        architectures=("resnet50", "vgg16"),
    ),
)
