"""The schema of a bundle's `manifest.json`: the contract between the PyTorch half and the runtime."""

import hashlib
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from cosodrt.bundle.contract import Role, Signature, Stage, check_signatures, roles_of
from cosodrt.errors import InputError

FORMAT = 2
MIN_SIDE, MAX_SIDE = 32, 2048

Precision = Literal["fp32", "fp16", "int8", "fp8"]
_Side = Annotated[int, Meta(ge=MIN_SIDE, le=MAX_SIDE)]
_Positive = Annotated[float, Meta(gt=0)]
_Iterations = Annotated[int, Meta(ge=1, le=100)]
_Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Name = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}\Z")]  # No such name is a path.


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of all records. A misspelt field is an error, and never leaves a default in place."""


class File(Record, frozen=True):
    name: _Name
    sha256: _Sha256


class TensorSpec(Record, frozen=True):
    shape: tuple[int, ...]
    """The batch axis comes first, and is -1 unless the network takes one image at a time."""
    dtype: Literal["uint8", "float16", "float32"]
    role: Role


class Network(Record, frozen=True):
    file: File
    stage: Stage
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    tolerance: _Positive
    """The largest relative error of an output against the stored reference."""
    sensitive: tuple[str, ...] = ()
    """The layers that calibration left unquantised to stay within its tolerance."""

    @property
    def signature(self) -> Signature:
        inputs, outputs = ({name: spec.role for name, spec in side.items()} for side in (self.inputs, self.outputs))
        return Signature(self.stage, inputs, outputs)

    @property
    def image(self) -> TensorSpec:
        """The input that takes the frames."""
        return self.inputs[self.signature.image]

    @property
    def fixed_batch(self) -> int | None:
        """The only batch length that the graph takes, or None if it takes any."""
        return self.image.shape[0] if self.image.shape[0] > 0 else None


class WeightsFile(Record, frozen=True):
    """A file of weights that the networks came from."""

    name: str
    sha256: _Sha256
    hub_revision: str | None = None
    copy: File | None = None
    """The bundle's own copy of the file, if it has one."""


class Preprocessing(Record, frozen=True):
    """What the runtime does to a frame. Normalisation is inside the graphs."""

    resize: Literal["area"] = "area"
    layout: Literal["NHWC"] = "NHWC"
    channels: Literal["rgb"] = "rgb"


class Grouping(Record, frozen=True):
    """How the group's axis is found, and what uses it."""

    decoder: Literal["gate", "head"]
    """`gate` multiplies the prior by the refined attention; `head` gives the attention to a network."""
    centre: bool
    """Whether descriptors are centred on the group's mean."""
    rounds: Annotated[int, Meta(ge=0, le=100)]
    """How often the descriptors are weighted again, by how well they agree with the rest of the group."""
    consensus: Annotated[int, Meta(ge=0)]
    """How many of those rounds, the first ones, measure agreement with the other images' mean, not with the axis."""
    parts: Annotated[int, Meta(ge=0, le=32)] = 0
    """The fit clusters the descriptors into this many parts, and starts from the one that all images show.

    With 0, it starts from the saliency alone, which favours what is large.
    """

    def __post_init__(self) -> None:
        if self.consensus > self.rounds:
            raise ValueError("consensus counts some of the rounds, so it cannot be larger")


class Ranking(Record, frozen=True):
    """Manifold ranking (Yang et al., CVPR 2013), which spreads the attention over superpixels."""

    superpixels: Annotated[int, Meta(ge=64, le=200)] = 200
    compactness: _Positive = 20.0
    iterations: _Iterations = 5
    colour_scale: _Positive = 60.0
    """The CIELAB distance at which an edge of the graph weakens to 1/e."""
    smoothness: _Positive = 12.0
    cut: float = 0.45
    """The share of an image's best score at which the gate is half open."""


class Crf(Record, frozen=True):
    """DenseCRF, by default with the kernels of DSS (Hou et al., CVPR 2017)."""

    iterations: _Iterations = 1
    gaussian_sigma: Annotated[float, Meta(ge=1)] = 3.0
    gaussian_weight: float = 3.0
    # The lower bounds keep lattice coordinates inside the kernel's 12-bit keys.
    bilateral_sigma: Annotated[float, Meta(ge=20)] = 60.0
    colour_sigma: Annotated[float, Meta(ge=2)] = 5.0
    bilateral_weight: float = 5.0


class Refinement(Record, frozen=True):
    use_ranking: bool = False
    use_crf: bool = False
    ranking: Ranking = Ranking()
    crf: Crf = Crf()

    def switched(self, grouping: Grouping | None, ranking: bool | None, crf: bool | None) -> "Refinement":
        """Return these settings with a user's switches applied. None leaves a step as it is."""
        if ranking and not (grouping and grouping.decoder == "gate"):
            raise InputError("This model has no ranking step; coegnet and coegnet-slim do. Leave --ranking out.")
        chosen = {name: value for name, value in (("use_ranking", ranking), ("use_crf", crf)) if value is not None}
        return replace(self, **chosen)


class Method(Record, frozen=True, kw_only=True):
    """All that the runtime needs to know besides the networks themselves."""

    model: _Name
    size: tuple[_Side, _Side]
    preprocessing: Preprocessing = Preprocessing()
    grouping: Grouping | None
    refinement: Refinement
    sources: dict[Literal["backbone", "weights"], WeightsFile]
    earlier_weights: tuple[_Sha256, ...] = ()
    """The hashes of earlier weights that give the same kind of descriptors, so that their states are valid here too."""

    def _fingerprint_with(self, weights: str) -> str:
        others = [source.sha256 for option, source in self.sources.items() if option != "weights"]
        return hashlib.sha256(" ".join([self.model, *sorted([weights, *others])]).encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        """A hash of the model and its weights, whatever the size, precision and back end."""
        return self._fingerprint_with(self.sources["weights"].sha256)

    def takes_states_of(self, fingerprint: str) -> bool:
        """Tell whether a state with this fingerprint is valid for these weights."""
        return fingerprint == self.fingerprint or fingerprint in map(self._fingerprint_with, self.earlier_weights)

    @property
    def has_head(self) -> bool:
        """Whether a network draws the map from the attention, and so can tell that the object is absent."""
        return self.grouping is not None and self.grouping.decoder == "head"

    @property
    def has_gate(self) -> bool:
        """Whether the map is the prior, multiplied by a gate that follows the attention."""
        return self.grouping is not None and self.grouping.decoder == "gate"

    @property
    def needed_outputs(self) -> list[tuple[Role, ...]]:
        """The outputs that the runtime needs from the networks. Any one role of each tuple will do."""
        if self.has_head:
            return [(Role.DESCRIPTORS,), (Role.PROBE, Role.PRIOR), (Role.LOGIT,)]
        return [(Role.DESCRIPTORS,), (Role.PRIOR,)] if self.has_gate else [(Role.PRIOR,)]

    def refined(self, ranking: bool | None, crf: bool | None) -> Refinement:
        """Return the refinement with a user's switches applied. None leaves a step as it is."""
        return self.refinement.switched(self.grouping, ranking, crf)


class Manifest(Method, frozen=True, kw_only=True):
    format: int = FORMAT
    precision: Precision
    cpu_only: bool = False
    """Whether the graphs use the integer operators of ONNX Runtime's CPU provider, and so run nowhere else."""
    networks: Annotated[dict[_Name, Network], Meta(min_length=1)]
    reference: File
    """Sample inputs, and FP32 PyTorch's outputs for them."""

    def __post_init__(self) -> None:
        try:
            check_signatures({name: network.signature for name, network in self.networks.items()}, self.needed_outputs)
        except ValueError as error:
            raise ValueError(f"it does not fit together: {error}") from error
        shapes = {network.image.shape[1:] for network in self.networks.values()}
        if "weights" not in self.sources or shapes != {(*self.size, 3)}:
            raise ValueError("it does not fit together: it needs a source of weights, and networks of its size")

    @property
    def has_half_tensors(self) -> bool:
        """Whether the graphs may hold FP16 tensors. A calibrated bundle keeps those of its original."""
        return self.precision != "fp32" and not self.cpu_only

    @property
    def takes_whole_group(self) -> bool:
        """Whether one network is the whole model, as in the bundle of a user's ONNX file."""
        return any(network.stage is Stage.GROUP for network in self.networks.values())

    @property
    def roles(self) -> dict[str, Role]:
        """The role of every tensor of the networks, by its name."""
        return roles_of(network.signature for network in self.networks.values())

    def files(self) -> list[File]:
        """Return every file that the manifest lists."""
        copies = [source.copy for source in self.sources.values() if source.copy]
        return [*(network.file for network in self.networks.values()), self.reference, *copies]


def parse_size(size: int | str | tuple[int, int], least: int = MIN_SIDE, most: int = MAX_SIDE) -> tuple[int, int]:
    """Return the height and width that a user gave as a side, as "HxW" or as (H, W)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", text):
        height, width = int(match[1]), int(match[2] or match[1])
        if min(height, width) >= least and max(height, width) <= most:
            return height, width
    raise InputError(
        f"The size is '{text}'; expected a side or HEIGHTxWIDTH, each from {least} to {most}, such as 256 or 300x400."
    )
