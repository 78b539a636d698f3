"""Finding, reading and splitting the pairs of an image and its mask."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from cosodrt import images, masks
from cosodrt.errors import InputError
from cosodrt.images import Size
from cosodrt.runtime.devices.cpu import downscale_frame
from cosodrt.system.resources import cores

Progress = Callable[[str, float], AbstractContextManager[Callable[[float], None]]]
"""Opens a progress display for a description and a total. The context gives a function that adds finished work."""

Result = TypeVar("Result")
_READ_AHEAD = 64


class Pair(NamedTuple):
    """The files of an image and of its mask."""

    image: Path
    mask: Path

    def read(self, size: Size | None = None, bit_depth: int | None = None, longest: int = 512) -> np.ndarray:
        """Read both files, and check that their sizes agree.

        Args:
            size: The size of the result. By default the image keeps its shape, and is downscaled only if it is large.
            bit_depth: The number of bits that a 16-bit image uses, as for `cosodrt.load`.
            longest: The longest side of the result, if no size is given.

        Returns:
            The sample, an H×W×4 uint8 array of RGB and the mask.
        """
        photo = images.read_photo(self.image, size or (longest, longest), bit_depth)
        mask = masks.read_mask(self.mask)
        height, width = photo.size
        if mask.shape != photo.size:
            raise InputError(
                f"{self.mask} is {mask.shape[1]}×{mask.shape[0]}, but {self.image} is {width}×{height}; "
                "expected the same size. Resize the mask, or remove both."
            )
        scale = min(1, longest / max(height, width))
        size = size or (max(1, round(scale * height)), max(1, round(scale * width)))
        return np.dstack([downscale_frame(photo.pixels, size), downscale_frame(mask, size)])


def find_pairs(image_folder: Path, mask_folder: Path) -> list[Pair]:
    """Return each image in `image_folder` and its subfolders, with the mask at the same place in `mask_folder`."""
    if not image_folder.is_dir():
        raise InputError(f"{image_folder} is not a folder; expected one with images. Check the path.")
    if mask_folder.exists() and image_folder.samefile(mask_folder):
        raise InputError(f"{mask_folder} is given for both images and masks. Keep them in two folders.")
    pairs: list[Pair] = []
    for folder in (image_folder, *images.list_folders(image_folder)):
        if folder.resolve() != mask_folder.resolve() and (files := images.list_images(folder)):
            pairs += map(Pair, files, masks.pair_by_stem(files, mask_folder / folder.relative_to(image_folder)))
    if not pairs:
        raise InputError(f"{image_folder} has no images; expected JPEG, PNG or the like. Check the path.")
    return pairs


def hold_out(pairs: Sequence[Pair], share: float) -> tuple[list[Pair], list[Pair]]:
    """Split the pairs, and return those for training and those for validation, which are `share` of all.

    The split depends only on the images' names, so that runs with different seeds can be compared.
    """
    count = min(max(round(share * len(pairs)), share > 0), len(pairs) - 1)
    shuffled = sorted(pairs, key=lambda pair: hashlib.sha256(ascii(pair.image.stem).encode()).digest())
    return sorted(shuffled[count:]), sorted(shuffled[:count])


def fingerprint(pairs: Sequence[Pair]) -> str:
    """Return a hash of the files' contents and order. It does not change if they are moved or their dates change."""
    digest = hashlib.sha256()
    for pair in pairs:
        for file in pair:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def read_each(pairs: Sequence[Pair], read: Callable[[Pair], Result], progress: Progress) -> Iterator[Result]:
    """Call `read` on every pair, using all cores, and yield the results in order while reporting to `progress`."""
    with ThreadPoolExecutor(cores()) as pool, progress("Reading images", len(pairs)) as advance:
        for start in range(0, len(pairs), _READ_AHEAD):
            for result in pool.map(read, pairs[start : start + _READ_AHEAD]):
                yield result
                advance(1)
