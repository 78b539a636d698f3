"""Reading masks and saliency maps however they were saved, and finding the one that goes with a file."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError, some
from cosodrt.io import depth
from cosodrt.io.depth import DeepImage

FOREGROUND_ABOVE = 128
"""A mask's pixel belongs to the object if its value is above this."""

_CHANNEL_NOISE = 24  # lossy formats leave the channels of a grey pixel this far apart at most
_MOST_CLASSES = 100  # One image shows no more classes than this, and a gradient has more levels.
_MID_GREYS = (127, 128)  # A trimap has one of these around its object.
_LISTED = 100
_SAVE_AS_BINARY = "Save it with the object white and the rest black."


def read_mask(source: images.Source) -> np.ndarray:
    """An upright H×W uint8 mask: 0 for background, 255 for the object, soft edges in between.

    Black plus one other value or colour is a binary mask, whatever that value is. A map of class numbers is refused,
    because nothing in it says which classes are the object.
    """
    values, white = _read_grey(source)
    if _is_binary(values):
        return (values > 0) * np.uint8(255)
    grey = _to_8_bits(values, white)
    if grey.max() <= FOREGROUND_ABOVE:
        raise InputError(
            f"{source} has several values, all of {values.max():g} or less, like a map of class numbers; expected "
            f"a mask of 0 and 255, or of 0 and 1. {_SAVE_AS_BINARY}"
        )
    if _holds_classes(values if white > 255 else grey):
        *lower, highest = (f"{value:g}" for value in np.unique(values))
        raise InputError(
            f"{source} holds {some(lower, 8)} and {highest}, like class numbers with {highest} for pixels to ignore; "
            f"expected just one value for the object. {_SAVE_AS_BINARY}"
        )
    return grey


def read_map(source: images.Source, bit_depth: int | None = None, *, as_prior: bool = False) -> np.ndarray:
    """An upright H×W uint8 saliency map. One that holds just 0 and 1 is binary, and gives 0 and 255.

    `bit_depth` states how many bits hold the map, if its file has more than 8. Without it, values of 255 or less in
    such a file are kept as they are, which is right at any depth for scoring, as that stretches each map. A prior's
    levels count as they are, so `as_prior` refuses such a file.
    """
    values, white = _read_grey(source)
    peak = values.max()
    if peak == 1 and values.min() == 0 and (white == 255 or _is_binary(values)):
        return (values > 0) * np.uint8(255)
    if white > 255 and bit_depth is not None:
        return depth.scale(values, depth.stated_white(DeepImage(values, white), source, bit_depth))
    # Most of any map is dark, so only its peak can show that it leaves the upper bits unused.
    if white > 255 and (0 if as_prior else 255) < peak < (white + 1) // 16:
        raise depth.unknown_depth(source, white, f"its highest value is {peak}")
    return _to_8_bits(values, white)


def _is_binary(values: np.ndarray) -> bool:
    return np.count_nonzero(values) == np.count_nonzero(values == values.max()) or not values.any()


def _contacts(first: np.ndarray, second: np.ndarray) -> int:
    """Count the places where a pixel of the first region lies next to one of the second, in a row or in a column."""
    return sum(
        int(np.count_nonzero(one[1:] & other[:-1]) + np.count_nonzero(one[:, 1:] & other[:, :-1]))
        for one, other in ((first, second), (second, first))
    )


def _holds_classes(values: np.ndarray) -> bool:
    """Whether the values between 0 and the peak are class numbers, rather than a soft edge or a JPEG's noise.

    The levels of a soft edge are thin lines that lead from the background up to the object. A class covers an area,
    or else is so thin that the rim to ignore nearly cuts it off from the background.
    """
    peak = values.max()
    background, brightest = values == 0, values == peak
    between = ~(background | brightest)
    areas = np.bincount(values[between])
    levels = np.flatnonzero(areas).tolist()
    if not 0 < len(levels) <= _MOST_CLASSES:
        return False
    if levels == [1]:
        return True
    if background.any():
        if len(levels) == 1 and levels[0] in _MID_GREYS and not _contacts(brightest, background):
            return False
        if levels[-1] <= peak // 2 and 2 * _contacts(between, background) < _contacts(between, brightest):
            return True

    centre, neighbours = values[1:-1, 1:-1], (values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:])
    is_interior = np.logical_and.reduce([between[1:-1, 1:-1], *(centre == neighbour for neighbour in neighbours)])
    interiors = np.bincount(centre[is_interior], minlength=len(areas))
    levels_with_an_area = int(np.count_nonzero(4 * interiors[levels] >= areas[levels]))
    return 2 * levels_with_an_area >= len(levels)


def _to_8_bits(values: np.ndarray, white: int) -> np.ndarray:
    """Scale by `white`. Programs often save 8-bit values in a wider type, and those are kept as they are."""
    if values.dtype == np.uint8:
        return values
    return depth.scale(values, 255 if white > 255 and values.max() <= 255 else white)


def _read_grey(source: images.Source) -> tuple[np.ndarray, int]:
    """Return a file's grey values with all their bits, and the value of white."""
    with images.decoded(source) as image:
        if isinstance(image, DeepImage):
            return _grey_of_deep_image(image, source)
        return _grey_of_image(image, source), 255


def _grey_of_deep_image(image: DeepImage, name: object) -> tuple[np.ndarray, int]:
    if image.white == 1 and image.samples.max() > 1:  # Masks are saved as floats from 0 to 255 too.
        image = image._replace(white=255)
    depth.check_range(image, name)
    if image.white == 255:
        return depth.scale(image.samples[..., 0], 255), 255
    if image.samples.shape[2] == 1:
        return image.samples[..., 0], image.white

    colours = _to_8_bits(image.samples, image.white)
    if image.alpha is not None and (alpha := _to_8_bits(image.alpha, image.white)).min() < 255:
        return _grey_of_layer(Image.fromarray(np.dstack([colours, alpha])), name), 255
    _grey_of_colours(Image.fromarray(colours), name)  # This refuses a picture of several colours.
    return image.samples.max(2), image.white


def _grey_of_image(image: Image.Image, name: object) -> np.ndarray:
    if image.mode in ("1", "L"):
        return np.array(image if image.mode == "L" else image.convert("L"))
    if image.mode == "P" and not image.has_transparency_data and not any(image.getpalette() or ()):
        return np.array(image)  # saved with no colours, so the indices are the values
    if image.has_transparency_data:
        return _grey_of_layer(image.convert("RGBA"), name)
    return _grey_of_colours(image if image.mode == "RGB" else image.convert("RGB"), name)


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
