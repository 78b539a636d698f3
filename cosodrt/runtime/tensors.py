"""What the stages give for a batch. A field that is named after a tensor's role holds the tensor with that role."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from cosodrt.bundle.contract import Role
from cosodrt.runtime.protocols import Array, Tensors


@dataclass(frozen=True, kw_only=True)
class Encoded:
    """The result of the encode stage, which is kept until the batch is decoded."""

    image: Array
    finite: Array
    """For each image, whether all of the encoders' outputs were finite."""
    context: Tensors
    """The outputs that only decoders read, by name."""
    prior: Array | None = None
    probe: Array | None = None
    presence: Array | None = None
    descriptors: Array | None = None
    """The descriptors at unit length. Only a group model has them."""
    saliency: Array | None = None
    """The N×h×w saliency of the descriptors, from 0 to 1, by which the PCA weights them."""

    def tensor(self, name: str, role: Role) -> Array:
        """Return the frames, or the encoder's output with this name and role."""
        return self.context[name] if role is Role.CONTEXT else getattr(self, role.value)

    def rows(self, indices: Array) -> "Encoded":
        """Return the tensors of some of the batch's images."""
        return self.converted(lambda array: array[indices])

    def converted(self, convert: Callable[[Array], Array]) -> "Encoded":
        """Return a copy in which `convert` has been applied to every array."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "context"}
        return replace(
            self,
            context={name: convert(array) for name, array in self.context.items()},
            **{name: convert(array) for name, array in arrays.items() if array is not None},
        )


@dataclass(kw_only=True)
class Decoded:
    """The result of the decode stage. It includes the intermediate tensors, so that they can be verified."""

    encoded: Encoded
    finite: Array
    """For each image, whether the outputs of all networks were finite."""
    map: Array = None
    """The N×H×W uint8 maps at the networks' size."""
    evidence: Array = None
    """Each map's `presence.evidence_of`."""
    attention: Array | None = None
    direction: Array | None = None
    logit: Array | None = None
    gate: Array | None = None
    """In a model with a gate, the N×H×W factors from 0 to 1 by which the prior was multiplied."""
    closeness: Array | None = None
    """In a model with a head, each image's similarity to the axis as a share of the group's typical similarity.

    In a model that takes its whole group at once, it is the presence that the network gave, if any.
    """

    def tensor(self, name: str, role: Role) -> Array:
        """Return the networks' input or output with this name and role."""
        if role in (Role.ATTENTION, Role.DIRECTION, Role.LOGIT):
            return getattr(self, role.value)
        return self.encoded.tensor(name, role)
