"""Converting images with more than 8 bits a sample to 8 bits.

"White" is the sample value of full intensity. The file declares it or the user states it, and it never depends on what
the picture shows.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cosodrt.errors import InputError

FEWEST_BITS, MOST_BITS = 8, 16
_NEARLY_ALL = 0.99  # This share of the samples counts as all of them, to allow for hot pixels and a burnt-in caption.


class DeepImage(NamedTuple):
    """An image with more than 8 bits a sample."""

    samples: np.ndarray
    """The integer or float samples, which are H×W×1 for grey or H×W×3 for RGB."""
    white: int
    """The value that the file declares as full intensity."""
    alpha: np.ndarray | None = None
    """The H×W opacity, if the file has any."""
    premultiplied: bool = False
    """Whether the samples have been multiplied by the opacity."""
    profile: bytes | None = None
    """The ICC colour profile."""

    @classmethod
    def from_pillow(cls, image: Image.Image, white: int = 65535) -> "DeepImage":
        """Wrap a Pillow image for which `is_deep` is true. `white` applies to integers; floats run from 0 to 1."""
        white = 1 if image.mode == "F" else white
        return cls(np.asarray(image)[..., None], white, profile=image.info.get("icc_profile"))


def is_deep(image: Image.Image) -> bool:
    """Tell whether Pillow holds more than 8 bits for each sample. It can do so only for grey images."""
    return image.mode.startswith(("I", "F"))


def check_bit_depth(bit_depth: int | None) -> None:
    if bit_depth is not None and bit_depth not in range(FEWEST_BITS, MOST_BITS + 1):
        raise InputError(
            f"The bit depth is {bit_depth!r}; expected {FEWEST_BITS} to {MOST_BITS}. "
            "Give the number of bits that the camera records, such as 12."
        )


def is_nearly_black(samples: np.ndarray, white: int) -> bool:
    """Tell whether nearly all samples lie in the lowest sixteenth of the range, as 12 bits do in a 16-bit file."""
    return bool(np.count_nonzero(samples < (white + 1) // 16) >= _NEARLY_ALL * samples.size)


def unknown_depth(name: object, white: int, found: str) -> InputError:
    """Make the error for a file that may use fewer bits than it declares. `found` says why it seems to."""
    bits = white.bit_length()
    return InputError(
        f"{name} declares {bits} bits, but {found}, as when fewer bits are stored in such a file. State the true "
        f"depth, such as --bit-depth 10 or 12 (bit_depth in Python), or --bit-depth {bits} if it really is that dark."
    )


def check_range(image: DeepImage, name: object) -> None:
    """Raise an InputError if signed or float samples lie outside the range from 0 to white."""
    if image.samples.dtype.kind == "u":
        return
    low, high = image.samples.min(), image.samples.max()
    if not (low >= 0 and high <= image.white):  # Written this way round, it also refuses NaN.
        raise InputError(
            f"{name} has values from {low:g} to {high:g}; expected 0 to {image.white}. Save it with 8 or 16 bits."
        )


def stated_white(image: DeepImage, name: object, bit_depth: int) -> int:
    """Return the value of white at the bit depth that a user stated. Only a few hot pixels may exceed it."""
    check_bit_depth(bit_depth)
    white = min(image.white, 2**bit_depth - 1)
    within = np.count_nonzero(image.samples <= white) / image.samples.size
    if within < _NEARLY_ALL:
        raise InputError(
            f"{name} has {1 - within:.0%} of its values above {white}, the most that {bit_depth} bits hold. "
            "Raise --bit-depth (bit_depth in Python), or leave it out."
        )
    return white


def scale(samples: np.ndarray, white: int) -> np.ndarray:
    """Return uint8 samples in which `white`, and anything above it, is 255."""
    if samples.dtype.kind == "f":
        return np.rint(samples * (255 / white)).astype(np.uint8)
    levels = np.minimum(np.rint(np.arange(1 << MOST_BITS) * (255 / white)), 255).astype(np.uint8)
    return levels[samples]


def to_pillow(image: DeepImage, white: int) -> Image.Image:
    """Scale the image to an 8-bit grey, RGB or RGBA one."""
    samples = scale(image.samples, white)
    if image.alpha is None:
        narrow = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    else:
        mode, size = "RGBa" if image.premultiplied else "RGBA", image.alpha.shape[::-1]
        narrow = Image.frombytes(mode, size, np.dstack([samples, scale(image.alpha, white)]).tobytes()).convert("RGBA")
    narrow.info["icc_profile"] = image.profile
    return narrow


def photograph_to_8_bits(image: DeepImage, name: object, bit_depth: int | None = None) -> Image.Image:
    """Scale a photograph to 8 bits by the stated bit depth, or else by the one that its file declares.

    If no depth is stated and the result would be nearly black, an InputError asks for the true depth.
    """
    check_range(image, name)
    if bit_depth is not None:
        return to_pillow(image, stated_white(image, name, bit_depth))
    visible = image.samples if image.alpha is None else image.samples[image.alpha > 0]
    if is_nearly_black(visible, image.white) and visible.any():  # Pure black is the same at any depth.
        darkest = (image.white + 1) // 16
        raise unknown_depth(name, image.white, f"{_NEARLY_ALL:.0%} of its values are under {darkest}")
    return to_pillow(image, image.white)
