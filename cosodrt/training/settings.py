"""The settings of a training run. They can be made and checked without PyTorch."""

import math
from dataclasses import dataclass
from pathlib import Path

from cosodrt.errors import InputError, WeightsError
from cosodrt.images import Size
from cosodrt.io.depth import check_bit_depth
from cosodrt.io.hub import check_custom_backbone
from cosodrt.models import coeg_dino, registry
from cosodrt.models.coeg_dino.folding import MAX_TOKEN_STRIDE, MIN_TOKEN_STRIDE
from cosodrt.models.spec import TrainingDefaults


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `cosodrt train` that determine the weights. None stands for the model's default."""

    model: str
    """The name of the model to train."""
    weights: Path | None = None
    """A file of weights to fine-tune. Without one, the layers after the backbone start at random."""
    backbone: Path | None = None
    """A local copy of the backbone's hub repository."""
    custom_backbone: bool = False
    """Whether that copy may hold other weights than the published ones."""
    boxes: Path | None = None
    """A file of bounding boxes in COCO's JSON format, from which `coeg-dino` learns its classes."""
    architecture: str | None = None
    """The backbone of `egnet` or `sacnet`, such as "resnet50"."""
    size: Size | None = None
    """The height and width to which the images are resized."""
    token_stride: int | None = None
    """For `coeg-dino`, the pixels along an image's side for each token. By default, the weights keep their own."""
    bit_depth: int | None = None
    """The number of bits that 16-bit images use, as for `cosodrt.load`."""
    epochs: int | None = None
    batch: int | None = None
    """The number of images that go through the network at once."""
    accumulate: int | None = None
    """The number of batches in one step of the optimiser."""
    rate: float | None = None
    """The highest learning rate."""
    views: int | None = None
    """The number of views of each image whose features are cached. With 0, every epoch has new views."""
    validation: float = 0.05
    """The share of the images that are held out and scored after each epoch."""
    seed: int = 0

    def __post_init__(self) -> None:
        trainable = [name for name, spec in registry.MODELS.items() if spec.training]
        if self.model not in trainable:
            hint = " For coegnet, train its prior: egnet or sacnet." if self.model == "coegnet" else ""
            raise InputError(f"Cannot train '{self.model}'. Choose from {', '.join(trainable)}.{hint}")
        for name, least in (("epochs", 1), ("batch", 1), ("accumulate", 1), ("views", 0), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not least <= value < 2**32:
                raise InputError(f"--{name} is {value}; expected a whole number from {least} to 2³² − 1.")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise InputError(f"--rate is {self.rate}; expected a positive number, such as 1e-4.")
        if not 0 <= self.validation < 1:
            raise InputError(f"--validation is {self.validation}; expected a share from 0 to under 1.")
        if self.weights and not self.weights.is_file():
            raise WeightsError(f"The weights {self.weights} are not a file. Check the path.")
        check_bit_depth(self.bit_depth)
        self._check_combination()

    def _check_combination(self) -> None:
        check_custom_backbone(self.backbone, self.custom_backbone)
        choices = self.defaults.architectures
        if self.architecture and self.architecture not in choices:
            remedy = f"Choose {' or '.join(choices)}" if choices else "Leave --arch out"
            raise InputError(f"{self.model} has no architecture '{self.architecture}'. {remedy}.")
        if choices and self.weights and (self.architecture or self.backbone):
            raise InputError(f"{self.weights} brings its own backbone. Leave --arch and --backbone out.")
        if self.boxes and not self.defaults.takes_boxes:
            raise InputError(f"{self.model} learns from masks alone; only coeg-dino takes boxes. Leave --boxes out.")
        if self.token_stride is not None:
            if self.model != coeg_dino.SPEC.name:
                raise InputError(f"{self.model} has no tokens; only coeg-dino does. Leave --token-stride out.")
            if not MIN_TOKEN_STRIDE <= self.token_stride <= MAX_TOKEN_STRIDE:
                raise InputError(
                    f"--token-stride is {self.token_stride}; expected {MIN_TOKEN_STRIDE} to {MAX_TOKEN_STRIDE} pixels."
                )
        if choices and self.views:
            raise InputError(f"{self.model} trains its backbone, so no features can be cached. Leave --views out.")
        if self.sample_size is None and (self.batch or 1) > 1:
            raise InputError(
                f"--batch is {self.batch}, but {self.model} takes each image at its own size, so one at a time. "
                "Give --size too, or use --accumulate."
            )

    @property
    def defaults(self) -> TrainingDefaults:
        """The model's values for the options that are None."""
        defaults = registry.find(self.model).training
        assert defaults is not None
        return defaults

    @property
    def sample_size(self) -> Size | None:
        """The size to which images are resized, or None if each keeps its own."""
        return self.size or self.defaults.size
