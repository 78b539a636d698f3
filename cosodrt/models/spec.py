"""The description of a model, from which every command learns about it. Reading one needs no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cosodrt.bundle.contract import SALIENCY_NETWORK
from cosodrt.bundle.manifest import Grouping, Refinement
from cosodrt.io.hub import HubFile
from cosodrt.runtime.assembly import Assembly, Part

if TYPE_CHECKING:
    from torch import nn

    from cosodrt.images import Size
    from cosodrt.io.tensor_files import Arrays
    from cosodrt.models.checkpoints import State
    from cosodrt.models.recipe import Recipe

HEADS = Path(__file__).parent / "heads"
"""The folder of the trained heads that come with cosodrt."""


@dataclass(frozen=True)
class TrainingDefaults:
    """How `cosodrt train` trains a model, unless its options say otherwise."""

    task: str
    """The model's subclass of `cosodrt.training.task.Task`, as "module:Class". Only training imports it."""
    size: "Size | None"
    """The size to which images are resized. With None, each keeps its own."""
    epochs: int
    batch: int
    accumulate: int
    """The number of batches in one step of the optimiser."""
    rate: float
    """The learning rate."""
    architectures: tuple[str, ...] = ()
    """The backbones that can be trained, with the default first. A model without any has a frozen backbone."""
    takes_boxes: bool = False
    """Whether the model can also learn classes from bounding boxes."""


@dataclass(frozen=True)
class Template:
    """A model's exported graphs without their weights, from which its bundle can be made without PyTorch."""

    folder: Path
    weights: "Callable[[Arrays, Arrays, Size], Arrays]"
    """The function that gives the graphs' weights, from the backbone's tensors, the head's tensors and the size."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that the commands need to know about one model."""

    name: str
    assemble: "Callable[[Recipe], Assembly]"
    """The function that builds the networks in PyTorch, with a recipe's weights and size."""
    weights: str
    """What `--weights` takes for this model, in words for an error message."""
    size: "Size" = (256, 256)
    """The size of the networks' input, unless the user or the weights choose another."""
    grouping: Grouping | None = None
    """How the group's axis is found and used. A model of single images has none."""
    grouping_of: Callable[[Path], Grouping] | None = None
    """Chooses the grouping for a file of weights that a user gives, if that depends on the file."""
    refinement: Refinement = field(default_factory=Refinement)
    backbone: HubFile | None = None
    """The published backbone, unless the model's own weights include it."""
    head: Path | None = None
    """The default weights. A model that has them is small enough to carry its weights in its bundles."""
    head_sha256: str = ""
    earlier_heads: tuple[str, ...] = ()
    """The hashes of earlier default weights whose states stay valid, because the descriptors mean the same."""
    template: Template | None = None
    """The graphs for the published backbone, the default weights and the default size."""
    integers_on_cpu: bool = False
    """Whether its work is in large matrix products, which a CPU then computes in 8-bit integers by default."""
    own_tensor: str | None = None
    """A tensor that only this model's safetensors files have, by which `--weights` alone selects the model."""
    training: TrainingDefaults | None = None


def saliency_model(from_state: "Callable[[State, Path], nn.Module]") -> "Callable[[Recipe], Assembly]":
    """Return `assemble` for a model that is one saliency network, which `from_state` makes from a file's tensors."""

    def assemble(recipe: "Recipe") -> Assembly:
        from cosodrt.models.weights import read_state

        network = from_state(read_state(recipe.weights, recipe.model.weights), recipe.weights)
        return Assembly(recipe.size or recipe.model.size, {"saliency": Part(network, SALIENCY_NETWORK)})

    return assemble
