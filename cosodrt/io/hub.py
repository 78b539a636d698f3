"""Published weights on the Hugging Face hub, pinned to a revision."""

from dataclasses import dataclass
from pathlib import Path

from cosodrt.errors import InputError, WeightsError, first_line
from cosodrt.system import extras

_FILE = "model.safetensors"


@dataclass(frozen=True)
class HubFile:
    """The safetensors file of a repository on the hub, with the hashes that identify its weights."""

    repository: str
    revision: str
    sha256: str
    """The hash of the whole file. It is empty for a repository that is not pinned."""
    used_tensors: str = ""
    """A regular expression that matches the start of the name of each tensor that our networks take from the file."""
    used_tensors_sha256: str = ""
    """The digest of those tensors, which shows whether a converted or trimmed file holds the same weights."""

    def local(self, folder: Path) -> Path:
        """Return the weights file in a user's own copy of the repository. `folder` may also be the file itself."""
        path = folder if folder.is_file() else folder / _FILE
        if not path.is_file():
            raise WeightsError(f"{path} does not exist. Give a folder that holds {self.repository}'s {_FILE}.")
        return path

    def download(self) -> Path:
        """Return the file in the hub's cache, without checking its hash. Only the first call needs the network."""
        hub = extras.require("huggingface_hub", "hub", f"Fetching {self.repository}")
        try:
            return Path(hub.hf_hub_download(self.repository, _FILE, revision=self.revision))
        except Exception as error:  # The hub's client raises both its own exceptions and those of its HTTP library.
            raise WeightsError(
                f"Cannot fetch {self.repository} from the Hugging Face hub ({first_line(error)}). "
                f"Check the connection, or give --backbone DIR, a folder that holds its {_FILE}."
            ) from error


def check_custom_backbone(backbone: object, custom_backbone: bool) -> None:
    if custom_backbone and backbone is None:
        raise InputError("--custom-backbone allows other weights in --backbone, and none came. Add --backbone DIR.")
