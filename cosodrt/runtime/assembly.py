"""A model's networks as PyTorch modules. Export traces them, and the PyTorch back end runs them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cosodrt.bundle.contract import Signature

if TYPE_CHECKING:
    from torch import nn

    from cosodrt.images import Size


@dataclass(frozen=True)
class Part:
    """One network. Its `forward` takes and returns tensors in the order of the signature."""

    module: "nn.Module"
    signature: Signature


@dataclass(frozen=True)
class Assembly:
    size: "Size"
    """The height and width of the frames that the networks take."""
    parts: dict[str, Part]
    """The networks by name. In a bundle, each becomes the graph `<name>.onnx`."""
