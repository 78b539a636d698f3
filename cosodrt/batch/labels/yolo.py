"""Writing a YOLO segmentation data set: `data.yaml`, `images/` and `labels/`.

The images are copies, because trainers rewrite files that they take for damaged, and a link would let them rewrite the
user's photograph. A label file has no room for a stamp, so the stamp in its image holds a hash of its text.
"""

import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cosodrt import images
from cosodrt.batch.labels.dataset import DataSet, Labelled, Sample, as_text, find_objects
from cosodrt.batch.labels.encoding import polygon
from cosodrt.batch.labels.index import write_index
from cosodrt.batch.outputs import names_in, output_names
from cosodrt.batch.threads import file_threads
from cosodrt.io import decoding
from cosodrt.io.files import Drafts
from cosodrt.io.ownership import Stamp, is_ours, read_stamps, stamp_png
from cosodrt.system import memory

INDEX, IMAGES, LABELS = "data.yaml", "images", "labels"
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
_JPEG_QUALITY = 95
_JPEG_COMMENT = b"\xff\xfe"
_LONGEST_STEM = 200  # In bytes. File systems allow 255, and a name may still get a number and two extensions.


def stems(photographs: Sequence[tuple[str, Path]]) -> list[str]:
    """Return a name for each photograph of these groups that is visible, valid Unicode, and unique in one folder."""
    files = []
    for group, photograph in photographs:
        stem = as_text(f"{group}_{photograph.stem}" if group else photograph.stem).replace("\\", "_")
        stem = stem.encode()[:_LONGEST_STEM].decode(errors="ignore")
        files.append(Path("_" * stem.startswith(".") + stem + (as_text(photograph.suffix)[:5] or ".jpg")))
    return [name.removesuffix(".png") for name in output_names(files)]


def _hash_label(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


class Existing(NamedTuple):
    """An image or a label file that is in the data set's folder already."""

    path: Path
    inputs: str | None
    """The hash of the inputs that it was made from, or None if cosodrt did not write it."""
    edited: bool = False


def existing_files(folder: Path) -> Iterator[Existing]:
    """Yield the label files and then the images, which is the order to remove them in."""
    found = read_stamps(
        f"{folder}/{IMAGES}/{name}"
        for name in names_in(folder / IMAGES)
        if Path(name).suffix.lower() in images.SUFFIXES
    )
    stamps = {Path(path).stem: stamp for path, stamp in found.items() if stamp}
    for path in (folder / LABELS / name for name in names_in(folder / LABELS) if name.endswith(".txt")):
        if stamp := stamps.get(path.stem):
            yield Existing(path, stamp.inputs, edited=_hash_label(path.read_bytes()) != stamp.photo)
        else:
            yield Existing(path, None)
    yield from (Existing(Path(path), stamp.inputs if stamp else None) for path, stamp in found.items())


def _label_text(labelled: Labelled) -> bytes:
    decimals = len(str(max(labelled.size))) + 1  # This is exact to a twentieth of a pixel.
    lines = (
        " ".join([str(category), *(f"{share:.{decimals}f}" for share in polygon(found).flat)]) + "\n"
        for category, found in labelled.objects
    )
    return "".join(lines).encode()


def _stamp_jpeg(jpeg: bytes, text: str) -> bytes:
    """Return a JPEG file with a stamp's text as a comment before its end marker, where it displaces no header."""
    return b"".join(
        (memoryview(jpeg)[:-2], _JPEG_COMMENT, (len(text) + 2).to_bytes(2, "big"), text.encode(), jpeg[-2:])
    )


def _upright_copy(photograph: Path, bit_depth: int | None) -> tuple[str, bytes]:
    """Return the extension and the bytes of a file in which every reader finds the picture that the model saw."""
    with images.opened(photograph) as image:
        is_lossy = image.format in _LOSSY_FORMATS
        if decoding.is_plain_jpeg(image) and not is_ours(photograph):  # An old stamp would hide the new one.
            return ".jpg", photograph.read_bytes()
    pixels = images.read_photo(photograph, bit_depth=bit_depth).pixels
    if not is_lossy:
        return ".png", images.encode_png(pixels)
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return ".jpg", encoded.getvalue()


def _quoted(text: str) -> str:
    """Return a YAML string, which no reader takes for a number, a date, a boolean or a tag."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text) + '"'


def _settings(dataset: DataSet) -> str:
    """Return the text of `data.yaml`. It has no `path`, so trainers take its own folder, wherever that is moved."""
    lines = [
        f"description: {_quoted(dataset.description)}",
        f"train: {IMAGES}",
        f"val: {IMAGES}  # Trainers require this key. For a score that means something, name other, checked images.",
        f"nc: {len(dataset.categories)}",
        "names:",
        *(f"  {number}: {_quoted(name)}" for number, name in enumerate(dataset.categories)),
    ]
    return "\n".join(lines) + "\n"


def write(
    folder: Path,
    dataset: DataSet,
    samples: Sequence[tuple[Sample, str]],
    bit_depth: int | None,
    advance: Callable[[float], None],
) -> None:
    """Write each sample under the stem that comes with it. `data.yaml` comes last, so it shows that all is there."""

    def write_pair(named: tuple[Sample, str]) -> None:
        sample, stem = named
        labelled = find_objects(sample)
        label = _label_text(labelled)
        with memory.working_on(sample.photograph, labelled.size[0] * labelled.size[1]):
            suffix, content = _upright_copy(sample.photograph, bit_depth)
            stamp = Stamp(dataset.claim.inputs, _hash_label(label)).text(stem + suffix)
            image_drafts.write(stem + suffix, (stamp_png if suffix == ".png" else _stamp_jpeg)(content, stamp))
        label_drafts.write(f"{stem}.txt", label)

    with (
        Drafts(folder / IMAGES) as image_drafts,
        Drafts(folder / LABELS) as label_drafts,
        closing(file_threads().map_lazily(write_pair, samples)) as written,
    ):
        for _ in written:
            advance(1)
    write_index(folder / INDEX, dataset, "# {}".format, [_settings(dataset)])
