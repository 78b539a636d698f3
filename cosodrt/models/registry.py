"""The models that can be given by name."""

from pathlib import Path

from cosodrt.errors import InputError
from cosodrt.io.tensor_files import safetensors_header
from cosodrt.models import coeg_dino, coegnet, egnet, sacnet
from cosodrt.models.spec import ModelSpec

DEFAULT = coeg_dino.SPEC.name
MODELS = {spec.name: spec for spec in (coeg_dino.SPEC, coegnet.SLIM_SPEC, coegnet.SPEC, egnet.SPEC, sacnet.SPEC)}


def register(spec: ModelSpec) -> None:
    """Make a model from outside the package known to this process."""
    MODELS[spec.name] = spec


def find(name: str) -> ModelSpec:
    """Return the model of this name, or raise an InputError that lists the models."""
    if name not in MODELS:
        raise InputError(f"There is no model named '{name}'. Choose from {', '.join(MODELS)}.")
    return MODELS[name]


def model_for(weights: Path | None) -> ModelSpec:
    """Return the model that is meant when none is named: a head's own model, or CoEG-Net around any other weights."""
    if weights is None:
        return MODELS[DEFAULT]
    tensors = safetensors_header(weights)
    return next((spec for spec in MODELS.values() if spec.own_tensor in tensors), coegnet.SPEC)
