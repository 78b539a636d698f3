"""The folder in which a check keeps the unpacked kit, bundles, engines and logs between runs."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpu_check import CHECKOUT

_MAKE_BUNDLES_AND_ENGINES = ("bundle", "models", "export", "passes", "calibration", "engines")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    device: str
    data: Path | None = None
    """A folder with `golden/` and `data/`, in place of the kit's."""

    @property
    def kit(self) -> Path:
        return self.folder / "kit"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def reference(self) -> Path:
        """The golden maps and the labelled groups. The folder may not exist."""
        return self.data or self.kit / "core" / "reference"

    @cached_property
    def built(self) -> Path:
        """The folder for bundles and engines. A change to the code that makes them gives a new folder."""
        digest = hashlib.sha256()
        for package in _MAKE_BUNDLES_AND_ENGINES:
            for path in sorted((CHECKOUT / "cosodrt" / package).rglob("*.py")):
                digest.update(path.read_bytes())
        return self.folder / f"built-{digest.hexdigest()[:12]}"

    def environment(self, site: str | None = None) -> dict[str, str]:
        """The variables for a step. The packages of the kit's archive `site` come before all others."""
        paths = [CHECKOUT, *(self.kit / name / "site" for name in (site, "core") if name), os.getenv("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "COSODRT_CACHE": str(self.built / "cache"),
            "COSODRT_TEST_CACHE": str(self.built / "cache"),
            "COSODRT_TEST_DATA": str(self.reference),
            "COSODRT_REQUIRE_GPU": "0" if self.device == "cpu" else "1",
            "COLUMNS": "200",
        }
        if (hub := self.kit / "core" / "hub").is_dir():
            variables |= {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
        return {**os.environ, **variables}
