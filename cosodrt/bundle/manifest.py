"""The schema of a bundle's `manifest.json`: the contract between the PyTorch half and the runtime."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT = 1
MIN_SIDE, MAX_SIDE = 32, 2048

Precision = Literal["fp32", "fp16", "int8", "fp8"]
_Side = Annotated[int, Meta(ge=MIN_SIDE, le=MAX_SIDE)]
_Positive = Annotated[float, Meta(gt=0)]
_Iterations = Annotated[int, Meta(ge=1, le=100)]
_Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Name = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,99}\Z")]  # so never a path
_DECODED_FROM = {"gate": "prior", "head": "logit"}


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt field is an error, never a silent default."""


class File(Record, frozen=True):
    name: _Name
    sha256: _Sha256


class TensorSpec(Record, frozen=True):
    shape: tuple[int, ...]
    """The batch axis comes first, and is -1 unless the network takes one image at a time."""
    dtype: Literal["uint8", "float16", "float32"]


class Network(Record, frozen=True):
    file: File
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    tolerance: _Positive
    """The largest relative error of an output against the stored reference."""
    sensitive: tuple[str, ...] = ()
    """The layers that calibration left unquantised to stay within its tolerance."""

    @property
    def fixed_batch(self) -> int | None:
        batch = self.inputs["image"].shape[0]
        return batch if batch > 0 else None


class Source(Record, frozen=True):
    """A file of weights that the networks came from."""

    name: str
    sha256: _Sha256
    hub_revision: str | None = None
    copy: File | None = None
    """Set if the file travels in the bundle."""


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
    """How often the descriptors are weighted again."""
    consensus: Annotated[int, Meta(ge=0)]
    """How many of those rounds, the first ones, go by the other images rather than by the axis."""

    def __post_init__(self) -> None:
        if self.consensus > self.rounds:
            raise ValueError("consensus counts some of the rounds, so it cannot be larger")


class Ranking(Record, frozen=True):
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


class Method(Record, frozen=True, kw_only=True):
    """All that the runtime needs to know besides the networks themselves."""

    model: _Name
    size: tuple[_Side, _Side]
    preprocessing: Preprocessing = Preprocessing()
    grouping: Grouping | None
    refinement: Refinement
    sources: dict[Literal["backbone", "weights"], Source]

    @property
    def fingerprint(self) -> str:
        """Names the model and its weights, whatever the size, precision and back end."""
        parts = [self.model, *sorted(source.sha256 for source in self.sources.values())]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()


class Manifest(Method, frozen=True, kw_only=True):
    format: int = FORMAT
    precision: Precision
    networks: Annotated[dict[_Name, Network], Meta(min_length=1)]
    reference: File
    """Sample inputs, and FP32 PyTorch's outputs for them."""

    def __post_init__(self) -> None:
        needed = {"prior"} if self.grouping is None else {"descriptors", _DECODED_FROM[self.grouping.decoder]}
        images = [network.inputs.get("image") for network in self.networks.values()]
        if missing := needed.difference(*(network.outputs for network in self.networks.values())):
            raise ValueError(f"it does not fit together: no network gives '{min(missing)}'")
        if "weights" not in self.sources or any(not spec or spec.shape[1:] != (*self.size, 3) for spec in images):
            raise ValueError("it does not fit together: it needs a source of weights, and networks of its size")

    def files(self) -> list[File]:
        copies = [source.copy for source in self.sources.values() if source.copy]
        return [*(network.file for network in self.networks.values()), self.reference, *copies]
