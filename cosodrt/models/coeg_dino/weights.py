"""Making a head from a file's tensors. Those of earlier releases are converted as they are read."""

import torch

from cosodrt.errors import WeightsError
from cosodrt.models.checkpoints import State, load_strictly
from cosodrt.models.coeg_dino.folding import MAX_TOKEN_STRIDE, MIN_TOKEN_STRIDE, PATCH
from cosodrt.models.coeg_dino.head import GroupHead

_RENAMED_LAYERS = {"namer": "classifier", "kinship": "class_hint", "inside": "detail", "unfold": "spread_detail"}
_ADDED_WITH_THE_CLASSIFIER = ("classifier.", "class_hint.", "detail.", "spread_detail.", "sharpen.")


def _renamed(state: State) -> State:
    parts = ((*name.partition("."), tensor) for name, tensor in state.items())
    return {_RENAMED_LAYERS.get(layer, layer) + dot + rest: tensor for layer, dot, rest, tensor in parts}


def has_classifier(state: State) -> bool:
    """Tell the weights of release 0.1, which have no classifier, from later ones."""
    return any(name.startswith(_ADDED_WITH_THE_CLASSIFIER) for name in _renamed(state))


def head_from_state(state: State, origin: object) -> GroupHead:
    """Return the head with these weights, or raise a WeightsError that names `origin`.

    Weights without a classifier get the layers that they lack from a new head, where those do not affect the map.
    Weights that state no token stride have the backbone's own, the side of a patch.
    """
    state = {"token_stride": torch.tensor(float(PATCH))} | _renamed(state)
    if not has_classifier(state):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # The same weights must always give the same graphs.
            new = GroupHead().state_dict()
        state |= {name: tensor for name, tensor in new.items() if name.startswith(_ADDED_WITH_THE_CLASSIFIER)}
    head = load_strictly(GroupHead, state, origin, "a coeg-dino head")
    if not MIN_TOKEN_STRIDE <= (stride := float(head.token_stride)) <= MAX_TOKEN_STRIDE:
        raise WeightsError(
            f"{origin} has a token stride of {stride:g}; expected {MIN_TOKEN_STRIDE} to {MAX_TOKEN_STRIDE}. "
            "Copy the file again."
        )
    return head
