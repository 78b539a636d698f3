"""The contract between a model's networks and the runtime: when each network runs, and what each tensor means.

The runtime goes by these declarations alone, so a model may name its tensors as it likes. In the shapes, N is the
batch, H×W is the size of the networks' input, and h×w is the coarser grid of the descriptors.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum


class Stage(Enum):
    ENCODE = "encode"
    """The network sees each image alone."""
    DECODE = "decode"
    """The network runs after the PCA, and so can use the group's axis."""
    GROUP = "group"
    """The network is a whole model, and its batch is the group. That batch is never padded, split or reordered."""


class Role(Enum):
    IMAGE = "image"
    """N×H×W×3 RGB uint8 frames. Every network takes them."""
    DESCRIPTORS = "descriptors"
    """N×h×w×C features for the PCA. The runtime scales them to unit length before a decoder gets them."""
    PRIOR = "prior"
    """N×H×W logits of each image's own saliency or, from a network of the group stage, of the final map."""
    PROBE = "probe"
    """N×h×w logits of coarse saliency. They weight the PCA in place of a prior."""
    CONTEXT = "context"
    """Anything else that an encoder gives. The runtime only keeps it for the decoders. A model may have several."""
    ATTENTION = "attention"
    """N×h×w cosines between the descriptors and the group's axis."""
    DIRECTION = "direction"
    """N×C copies of the group's axis, or zeros for an image that has no group."""
    LOGIT = "logit"
    """N×H×W logits of the final map."""
    PRESENCE = "presence"
    """N values from 0 to 1, by which a network of the group stage tells how surely each image holds the object."""


IMAGE, MAP, PRESENCE = "image", "map", "presence"
"""The names of a standalone file's input and outputs. See docs/standalone.md."""

FROM_THE_PCA = (Role.ATTENTION, Role.DIRECTION)
"""The roles of the tensors that the runtime computes for the decoders."""

_OUTPUTS = {
    Stage.ENCODE: (Role.DESCRIPTORS, Role.PRIOR, Role.PROBE, Role.CONTEXT),
    Stage.DECODE: (Role.LOGIT,),
    Stage.GROUP: (Role.PRIOR, Role.PRESENCE),
}


@dataclass(frozen=True)
class Signature:
    """One network's stage, and the role of each of its tensors by name, in the order that it takes and gives them."""

    stage: Stage
    inputs: Mapping[str, Role]
    outputs: Mapping[str, Role]

    @property
    def image(self) -> str:
        """The name of the input that takes the frames."""
        return next(name for name, role in self.inputs.items() if role is Role.IMAGE)


def named_after(*roles: Role) -> dict[str, Role]:
    """Return the inputs or outputs of a signature whose tensors are simply named after their roles."""
    return {role.value: role for role in roles}


SALIENCY_NETWORK = Signature(Stage.ENCODE, named_after(Role.IMAGE), named_after(Role.PRIOR))
"""The signature of a network that marks the salient objects of single images."""


def roles_of(signatures: Iterable[Signature]) -> dict[str, Role]:
    """Return the role of every tensor of a model's networks, by its name."""
    return {name: role for one in signatures for name, role in (*one.inputs.items(), *one.outputs.items())}


def _check_names(signatures: Mapping[str, Signature]) -> None:
    roles = roles_of(signatures.values())
    for network, signature in signatures.items():
        for name, role in (*signature.inputs.items(), *signature.outputs.items()):
            if role is not roles[name]:
                raise ValueError(f"'{name}' is the {role.value} in {network}, but the {roles[name].value} elsewhere")
    for role in Role:
        if role is not Role.CONTEXT and len(names := [name for name in roles if roles[name] is role]) > 1:
            raise ValueError(f"both '{names[0]}' and '{names[1]}' are the {role.value}")


def check_signatures(signatures: Mapping[str, Signature], needed: Iterable[tuple[Role, ...]]) -> None:
    """Raise a ValueError unless the runtime can feed each network, and gets all that it needs from them.

    Args:
        signatures: The signature of each network, by the network's name.
        needed: The outputs that the runtime needs. Any one role of each tuple will do.
    """
    _check_names(signatures)
    encoded = {name for one in signatures.values() if one.stage is Stage.ENCODE for name in one.outputs}
    for network, signature in signatures.items():
        if Role.IMAGE not in signature.inputs.values():
            raise ValueError(f"{network} does not take the image")
        for name, role in signature.inputs.items():
            is_given = signature.stage is Stage.DECODE and (role in FROM_THE_PCA or name in encoded)
            if role is not Role.IMAGE and not is_given:
                raise ValueError(f"nothing gives '{name}' to {network}")
        for name, role in signature.outputs.items():
            if role not in _OUTPUTS[signature.stage]:
                raise ValueError(f"{network} cannot give '{name}', the {role.value}, in its stage")
    given = {role for signature in signatures.values() for role in signature.outputs.values()}
    for choices in needed:
        if given.isdisjoint(choices):
            raise ValueError(f"no network gives '{choices[0].value}'")
