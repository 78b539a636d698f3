"""Reading masks and saliency maps however they were saved, and finding the one that goes with a file."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError

FOREGROUND_ABOVE = 128
"""A mask's pixel belongs to the object if its value is above this."""

_CHANNEL_NOISE = 24  # lossy formats leave the channels of a grey pixel this far apart at most
_LISTED = 100


def read_mask(source: images.Source) -> np.ndarray:
    """An upright H×W uint8 mask: 0 for background, 255 for the object, soft edges in between.

    Black plus one other value or colour is a binary mask, whatever that value is.
    """
    grey = _read_grey(source)
    peak = int(grey.max())
    if peak == 255 and (grey == 1).any() and not ((grey > 1) & (grey < 255)).any():
        raise InputError(
            f"{source} holds 0, 1 and 255, like a mask with pixels to ignore; expected just one value for the object. "
            "Save it with the object white and the rest black."
        )
    if peak in (0, 255):
        return grey
    if _is_binary(grey):
        return (grey > 0) * np.uint8(255)
    if peak <= FOREGROUND_ABOVE:
        raise InputError(
            f"{source} has several values, all of {peak} or less, like a map of class numbers; expected "
            "a mask of 0 and 255, or of 0 and 1. Save it with the object white and the rest black."
        )
    return grey


def read_map(source: images.Source) -> np.ndarray:
    """An upright H×W uint8 saliency map. One that holds just 0 and 1 is binary, and gives 0 and 255."""
    grey = _read_grey(source)
    return grey * np.uint8(255) if grey.max() == 1 and grey.min() == 0 else grey


def _is_binary(values: np.ndarray) -> bool:
    return np.count_nonzero(values) == np.count_nonzero(values == values.max()) or not values.any()


def _read_grey(source: images.Source) -> np.ndarray:
    image, _ = images.decode(source)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        is_fraction = image.mode == "F" and values.max() <= 1
        if not is_fraction and values.min() >= 0 and values.max() <= 255:  # 8-bit values in a wider type
            return np.rint(values).astype(np.uint8)
        return np.array(images.to_8_bits(image, source))
    if image.mode in ("1", "L"):
        return np.array(image if image.mode == "L" else image.convert("L"))
    if image.mode == "P" and not image.has_transparency_data and not any(image.getpalette() or ()):
        return np.array(image)  # saved with no colours, so the indices are the values
    if image.has_transparency_data:
        return _grey_of_layer(image.convert("RGBA"), source)
    return _grey_of_colours(image if image.mode == "RGB" else image.convert("RGB"), source)


def _grey_of_colours(image: Image.Image, name: object) -> np.ndarray:
    """The brightest channel of a picture in grey, or in one colour on black."""
    red, green, blue = channels = [np.asarray(image.getchannel(band)) for band in "RGB"]
    grey = np.maximum(np.maximum(red, green), blue)
    for channel in channels:
        if (grey - channel).max() <= _CHANNEL_NOISE or not channel.any():
            continue
        if np.ptp(channel[grey > 0]) or not _is_binary(grey):
            raise InputError(
                f"{name} has several colours; expected a mask or map in grey, or in one colour on black. "
                "Check that it is not a photograph or a heat map, and save it in grey."
            )
    return grey


def _grey_of_layer(image: Image.Image, name: object) -> np.ndarray:
    """Transparent parts are background. Where all that shows is one colour, opacity draws the shape."""
    alpha = np.array(image.getchannel("A"))
    grey = _grey_of_colours(image, name)
    if alpha.min() == 255:
        return grey
    if not alpha.any():  # an unused fourth channel, or an empty layer
        return grey if np.ptp(grey) else alpha
    return np.minimum(grey, alpha) if np.ptp(grey[alpha > 0]) else alpha


def fold(name: str) -> str:
    """A name without the differences of letter case and Unicode form that file systems introduce."""
    return unicodedata.normalize("NFC", name).casefold()


def listing(lines: Sequence[object]) -> str:
    """An indented list to end a message with, cut short where it would flood a terminal."""
    rest = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return "".join(f"\n  {line}" for line in (*lines[:_LISTED], *rest))


def namesakes(
    paths: Iterable[Path], candidates: Iterable[Path], name: Callable[[Path], str] = attrgetter("stem")
) -> dict[Path, list[Path]]:
    """For each path, the candidates of the same name; failing those, of that name in another case."""
    by_name = defaultdict(list)
    for candidate in candidates:
        by_name[fold(name(candidate))].append(candidate)
    found = {}
    for path in paths:
        alike = by_name[fold(name(path))]
        found[path] = [candidate for candidate in alike if name(candidate) == name(path)] or alike
    return found


def sole_partners(found: dict[Path, list[Path]], kind: str, folder: Path) -> dict[Path, Path]:
    """Require that each path has one partner, all its own. `kind` names the partners in the error."""
    claims = Counter(partner for partners in found.values() for partner in partners)
    faults = []
    for path, partners in found.items():
        if not partners:
            faults.append(f"{path}: no {kind}")
        elif len(partners) > 1:
            faults.append(f"{path}: could be {' or '.join(map(str, partners))}")
        elif claims[partners[0]] > 1:
            faults.append(f"{path}: shares {partners[0].name} with another of its name")
    if faults:
        raise InputError(
            f"Expected exactly one {kind} of the same name in {folder} for each of these "
            f"({len(faults)} of {len(found)}). Add what is missing, and rename or remove doubles:" + listing(faults)
        )
    return {path: partners[0] for path, partners in found.items()}


def pair_by_stem(files: Sequence[Path], folder: Path, kind: str = "mask") -> list[Path]:
    """For each file, the image in `folder` with its stem, in any letter case and with any extension."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; expected one with a {kind} for each image.")
    partners = sole_partners(namesakes(files, images.list_images(folder)), kind, folder)
    return [partners[file] for file in files]
