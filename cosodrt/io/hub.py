"""Published weights on the Hugging Face hub, pinned to a revision."""

from dataclasses import dataclass
from pathlib import Path

from cosodrt.errors import InputError, WeightsError, first_line
from cosodrt.system import extras

_FILE = "model.safetensors"


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    sha256: str
    """The hash of the whole file. It is empty for a repository that is not pinned."""
    used_tensors: str = ""
    """A regular expression that matches the start of the name of each tensor that our networks take from the file."""
    used_tensors_sha256: str = ""
    """The digest of those tensors, by which a converted or trimmed file is known to hold the same weights."""

    def local(self, folder: Path) -> Path:
        """The weights in a user's own copy of the repository."""
        path = folder if folder.is_file() else folder / _FILE
        if not path.is_file():
            raise WeightsError(f"{path} does not exist. Give a folder that holds {self.repository}'s {_FILE}.")
        return path

    def download(self) -> Path:
        """The weights in the hub's cache, unchecked. The network is used only the first time."""
        hub = extras.require("huggingface_hub", "export", f"Fetching {self.repository}")
        try:
            return Path(hub.hf_hub_download(self.repository, _FILE, revision=self.revision))
        except Exception as error:  # the hub's client raises its own types and its HTTP library's
            raise WeightsError(
                f"Cannot fetch {self.repository} from the Hugging Face hub ({first_line(error)}). "
                f"Check the connection, or give --backbone DIR, a folder that holds its {_FILE}."
            ) from error


def check_custom_backbone(backbone: object, custom_backbone: bool) -> None:
    if custom_backbone and backbone is None:
        raise InputError("--custom-backbone allows other weights in --backbone, and none came. Add --backbone DIR.")
