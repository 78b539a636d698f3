"""Opening and writing bundles."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from cosodrt.bundle.manifest import FORMAT, File, Manifest, Network
from cosodrt.bundle.migration import from_format_1
from cosodrt.errors import BundleError, InputError
from cosodrt.io.files import atomic_folder, sha256
from cosodrt.io.ownership import check_whole_folder

MANIFEST = "manifest.json"
ENGINES = "engines"
_REMEDY = "Copy the whole bundle again, or export it again."


class _Header(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def path(self, file: File) -> Path:
        return self.folder / file.name

    def reference(self) -> dict[str, np.ndarray]:
        """Return every network's inputs and outputs for the stored sample, by tensor name."""
        with np.load(self.path(self.manifest.reference), allow_pickle=False) as arrays:
            return dict(arrays)

    def network(self, name: str) -> Network:
        return self.manifest.networks[name]


def read_manifest(folder: Path) -> Manifest:
    """Return a bundle's manifest in the current format, whichever format it was written in."""
    path = folder / MANIFEST
    if not path.is_file():
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Give a folder that `cosodrt export` wrote.")
    try:
        text = path.read_text("utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise BundleError(
                f"{folder} has bundle format {found}; this cosodrt reads up to {FORMAT}. Upgrade cosodrt."
            )
        fields = msgspec.json.decode(text)
        return msgspec.convert(from_format_1(fields) if found == 1 else fields, Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"{path} is damaged ({error}). {_REMEDY}") from error


def open_bundle(folder: Path) -> Bundle:
    """Read the manifest, and check every file against its hash."""
    bundle = Bundle(folder, read_manifest(folder))
    for file in bundle.manifest.files():
        path = bundle.path(file)
        if not path.is_file():
            raise BundleError(f"{path} is missing from the bundle. {_REMEDY}")
        if (found := sha256(path)) != file.sha256:
            raise BundleError(f"{path} is damaged: its SHA-256 is {found[:12]}…, not {file.sha256[:12]}…. {_REMEDY}")
    return bundle


class Draft:
    """A bundle that is being written into a temporary folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, name: str, data: bytes) -> File:
        (self.folder / name).write_bytes(data)
        return File(name, sha256(self.folder / name))

    def add_reference(self, tensors: Mapping[str, np.ndarray]) -> File:
        buffer = io.BytesIO()
        np.savez(buffer, **tensors)  # type: ignore[arg-type]
        return self.add("reference.npz", buffer.getvalue())

    def finish(self, manifest: Manifest) -> Bundle:
        self.add(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        return Bundle(self.folder, manifest)


def _check_replaceable(folder: Path) -> None:
    def listed() -> list[Path]:
        try:
            files = read_manifest(folder).files()
        except BundleError as error:
            raise InputError(
                f"{folder} has a {MANIFEST} that this cosodrt cannot read. Remove the folder, or choose another."
            ) from error
        return [*(folder / file.name for file in files), folder / ENGINES, *folder.glob(f"{ENGINES}/*.engine")]

    check_whole_folder(folder, "a bundle", MANIFEST, listed)


@contextmanager
def draft_bundle(folder: Path) -> Iterator[Draft]:
    """Yield a draft that becomes `folder` if the block ends well."""
    _check_replaceable(folder)
    with atomic_folder(folder) as temporary:
        yield Draft(temporary)
        _check_replaceable(folder)
