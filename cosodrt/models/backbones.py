"""Finding the file of a backbone's weights, and checking it against the published weights."""

from pathlib import Path

from cosodrt.errors import WeightsError
from cosodrt.io.files import sha256
from cosodrt.io.hub import HubFile
from cosodrt.models.array_files import read_arrays
from cosodrt.models.integrity import tensors_sha256


def _has_pinned_tensors(published: HubFile, path: Path) -> bool:
    return tensors_sha256(read_arrays(path, published.used_tensors)) == published.used_tensors_sha256


def checked_file(published: HubFile, local: Path | None = None, custom: bool = False) -> Path:
    """Return the user's file of the backbone, or else the hub's.

    It must be the pinned file, or a converted or trimmed one in which the tensors that we use are the same. With
    `custom`, the user's file may hold other weights.
    """
    path = local or published.download()
    if (local and custom) or not published.sha256 or (found := sha256(path)) == published.sha256:
        return path
    if local:
        remedy = "Copy it again. If it differs on purpose, as a fine-tuned backbone does, add --custom-backbone."
    else:
        remedy = f"Delete {path.resolve()}, and it will be downloaded again."
    try:
        if _has_pinned_tensors(published, path):
            return path
    except WeightsError:
        pass  # A file that cannot even be read differs too, and the remedy below suits the hub's cache better.
    raise WeightsError(
        f"{path} is damaged, or is not {published.repository}: its SHA-256 is {found[:12]}…, not "
        f"{published.sha256[:12]}…, and it does not hold the same weights in another form. {remedy}"
    )
