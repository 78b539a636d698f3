"""Reading masks and saliency maps however they were saved, and pairing them with images by file name."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path

import numpy as np
from PIL import Image

from cosodrt import images
from cosodrt.errors import InputError, first_few
from cosodrt.io import depth
from cosodrt.io.depth import DeepImage

FOREGROUND_ABOVE = 128
"""A mask's pixel belongs to the object if its value is above this."""

_CHANNEL_NOISE = 24  # Lossy compression moves the channels of a grey pixel at most this far apart.
_MOST_CLASSES = 100  # One image shows no more classes than this, and a gradient has more levels.
_BRIGHTEST_CLASS = 0.75  # A level above this share of the maximum belongs to a soft or graded mask, or an instance.
_MID_GREYS = (127, 128)  # A trimap has one of these around its object.
_MOST_LISTED_LINES = 100  # A message lists at most this many lines.
_SAVE_AS_BINARY = "Save it with the object white and the rest black."


def read_mask(source: images.ImageSource) -> np.ndarray:
    """Read a ground-truth mask.

    Black plus one other value or colour is a binary mask, whatever that value is. A map of class numbers is refused,
    because nothing in it says which classes are the object.

    Args:
        source: A path, or a file's bytes.

    Returns:
        The upright H×W uint8 mask. It is 0 for the background and 255 for the object, with soft edges in between.

    Raises:
        InputError: The file is unreadable, or holds class numbers or several colours.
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
            f"{source} holds {first_few(lower, 8)} and {highest}, like class numbers with {highest} for pixels to "
            f"ignore; expected just one value for the object. {_SAVE_AS_BINARY}"
        )
    return grey


def read_map(source: images.ImageSource, bit_depth: int | None = None, *, as_prior: bool = False) -> np.ndarray:
    """Read a saliency map. A map that holds just 0 and 1 is taken to be binary, and gives 0 and 255.

    Args:
        source: A path, or a file's bytes.
        bit_depth: How many bits hold the map, if its file has more than 8. Without it, such a file whose values are all
            255 or less is read unscaled. That is right for scoring at any depth, because scoring stretches each map to
            the full range.
        as_prior: Refuse such a file instead. A prior is not stretched, so its true depth must be known.

    Returns:
        The upright H×W uint8 map.

    Raises:
        InputError: The file is unreadable, has several colours, or seems to use fewer bits than it declares.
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
    """Tell whether all the values other than 0 are equal."""
    return np.count_nonzero(values) == np.count_nonzero(values == values.max()) or not values.any()


def _contacts(first: np.ndarray, second: np.ndarray) -> int:
    """Count the places where a pixel of the first region lies next to one of the second, in a row or in a column."""
    return sum(
        int(np.count_nonzero(one[1:] & other[:-1]) + np.count_nonzero(one[:, 1:] & other[:, :-1]))
        for one, other in ((first, second), (second, first))
    )


def _holds_classes(values: np.ndarray) -> bool:
    """Tell whether the values between 0 and the maximum are class numbers, rather than a soft edge or JPEG noise.

    The levels of a soft edge are thin lines that lead from the background up to the object. A class either covers an
    area, or is so thin that its outline, which has the "ignore" value, nearly cuts it off from the background.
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
        is_outlined = 2 * _contacts(between, background) < _contacts(between, brightest)
        if is_outlined and levels[-1] <= peak // 2:
            return True
        if not is_outlined and levels[-1] > _BRIGHTEST_CLASS * peak:
            return False

    centre, neighbours = values[1:-1, 1:-1], (values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:])
    is_interior = np.logical_and.reduce([between[1:-1, 1:-1], *(centre == neighbour for neighbour in neighbours)])
    interiors = np.bincount(centre[is_interior], minlength=len(areas))
    levels_with_an_area = int(np.count_nonzero(4 * interiors[levels] >= areas[levels]))
    return 2 * levels_with_an_area >= len(levels)


def _to_8_bits(values: np.ndarray, white: int) -> np.ndarray:
    """Scale values so that `white` becomes 255. 8-bit values that were saved in a wider type are kept as they are."""
    if values.dtype == np.uint8:
        return values
    return depth.scale(values, 255 if white > 255 and values.max() <= 255 else white)


def _read_grey(source: images.ImageSource) -> tuple[np.ndarray, int]:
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
    if image.mode == "P" and not image.has_transparency_data and not any((image.getpalette() or ())[: 3 * 255]):
        return np.array(image)  # No index below 255 has a colour, so the indices themselves are the values.
    if image.has_transparency_data:
        return _grey_of_layer(image.convert("RGBA"), name)
    return _grey_of_colours(image if image.mode == "RGB" else image.convert("RGB"), name)


def _grey_of_colours(image: Image.Image, name: object) -> np.ndarray:
    """Return the brightest channel of a picture that is grey, or one colour on black. Refuse any other picture."""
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
    """Return the grey values of an RGBA image, in which transparent parts count as background.

    If all the visible pixels have one colour, the alpha channel is the mask.
    """
    alpha = np.array(image.getchannel("A"))
    grey = _grey_of_colours(image, name)
    if alpha.min() == 255:
        return grey
    if not alpha.any():  # Either the alpha channel is unused, or the layer is empty.
        return grey if np.ptp(grey) else alpha
    return np.minimum(grey, alpha) if np.ptp(grey[alpha > 0]) else alpha


def normalise_name(name: str) -> str:
    """Return a name without the differences of letter case and Unicode form that file systems introduce."""
    return unicodedata.normalize("NFC", name).casefold()


def indented_list(lines: Sequence[object]) -> str:
    """Format an indented list to end a message with. It is cut short where it would flood a terminal."""
    rest = [f"and {len(lines) - _MOST_LISTED_LINES} more"] if len(lines) > _MOST_LISTED_LINES else []
    return "".join(f"\n  {line}" for line in (*lines[:_MOST_LISTED_LINES], *rest))


def match_by_name(
    paths: Iterable[Path], candidates: Iterable[Path], name: Callable[[Path], str] = attrgetter("stem")
) -> dict[Path, list[Path]]:
    """Find the candidates that have the same name as each path.

    Args:
        paths: The files or folders to find matches for.
        candidates: The files or folders to choose from.
        name: A function that gives the name to compare. By default, that is the stem.

    Returns:
        For each path, the candidates with exactly its name or, if there are none, those whose names differ only in
        letter case or Unicode form. The list may be empty.
    """
    by_name = defaultdict(list)
    for candidate in candidates:
        by_name[normalise_name(name(candidate))].append(candidate)
    found = {}
    for path in paths:
        alike = by_name[normalise_name(name(path))]
        found[path] = [candidate for candidate in alike if name(candidate) == name(path)] or alike
    return found


def require_unique_matches(found: dict[Path, list[Path]], what: str, folder: Path) -> dict[Path, Path]:
    """Return each path's only match, or raise an InputError that lists those with none, several or a shared one.

    Args:
        found: The result of `match_by_name`.
        what: What the error calls a match, such as "mask".
        folder: The folder that was searched, for the error.
    """
    claims = Counter(match for matches in found.values() for match in matches)
    faults = []
    for path, matches in found.items():
        if not matches:
            faults.append(f"{path}: no {what}")
        elif len(matches) > 1:
            faults.append(f"{path}: could be {' or '.join(map(str, matches))}")
        elif claims[matches[0]] > 1:
            faults.append(f"{path}: shares {matches[0].name} with another of its name")
    if faults:
        raise InputError(
            f"Expected exactly one {what} of the same name in {folder} for each of these "
            f"({len(faults)} of {len(found)}). Add what is missing, and rename or remove doubles:"
            + indented_list(faults)
        )
    return {path: matches[0] for path, matches in found.items()}


def pair_by_stem(files: Sequence[Path], folder: Path, what: str = "mask") -> list[Path]:
    """Find the mask or map of each file: the image with the same stem, in any letter case and with any extension.

    Args:
        files: The files to pair.
        folder: The folder that holds their masks or maps.
        what: What an error calls the images in `folder`.

    Returns:
        One path in `folder` for each file, in the order of `files`.

    Raises:
        InputError: A file has no match or several, or shares its match with another file.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; expected one with a {what} for each image.")
    matches = require_unique_matches(match_by_name(files, images.list_images(folder)), what, folder)
    return [matches[file] for file in files]
