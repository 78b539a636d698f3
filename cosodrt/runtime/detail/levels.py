"""The levels of detail, and the frames to which they apply."""

from typing import Literal, cast, get_args

from cosodrt.bundle.manifest import Method
from cosodrt.errors import InputError
from cosodrt.images import Size

Detail = Literal["off", "auto", "high"]
_LEAST_ENLARGEMENT = 1.5


def choose_detail(given: str, method: Method) -> Detail:
    """Check a user's level, and return the one that applies. A model without a head always makes one pass."""
    if given not in get_args(Detail):
        raise InputError(f"The detail is '{given}'; expected off, auto or high.")
    if given == "high" and not method.has_head:
        raise InputError(f"{method.model} makes one pass, and only coeg-dino takes a second look. Leave --detail out.")
    return cast(Detail, given) if method.has_head else "off"


def holds_more_detail(frame: Size, networks: Size) -> bool:
    """Tell whether a frame is so much larger than the networks' input that a second look can see more."""
    return max(frame) >= _LEAST_ENLARGEMENT * max(networks)
