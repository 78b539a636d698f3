"""The facts that `cosodrt doctor` gathers about a machine, and the findings that it draws from them.

Commands that install something are meant to be run in the cosodrt checkout.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

CLASHES = "Clashes"
"""The topic of findings about packages that overwrite each other."""


@dataclass(frozen=True)
class Finding:
    """One line of the report of `cosodrt doctor`."""

    topic: str
    detail: str
    fix: str | None = None
    """The command that fixes the problem. A finding without one is only information."""


class Probed(msgspec.Struct, frozen=True):
    """What was found by trying a library. Each probe fills the fields that apply to its library."""

    error: str | None = None
    version: str = ""
    gpus: tuple[str, ...] = ()
    cuda: tuple[int, int] | None = None
    providers: tuple[str, ...] = ()
    video: tuple[str, ...] = ()


@dataclass(frozen=True)
class CacheUsage:
    """The cache's folder, with the bytes that it uses and that are free, or the reason why it cannot be written."""

    folder: Path
    used: int = 0
    free: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Machine:
    """The facts that `cosodrt doctor` has gathered about a machine."""

    python: str
    probed: dict[str, Probed]
    """What each probe found, by the name of its library or back end. A library that is not installed has no entry."""
    packages: dict[str, str]
    """The version of each installed distribution, by its name in lower case."""
    cache: CacheUsage
    driver: str | None = None
    """The release of NVIDIA's kernel module, if it is loaded."""
    jetson: tuple[int, ...] | None = None
    """The release of Jetson Linux."""
    visible: str | None = None
    """The value of CUDA_VISIBLE_DEVICES."""
    has_gpu_backend: bool = False
    """Whether the libraries of a back end that `--backend auto` would run on a GPU are installed."""

    @property
    def has_gpu(self) -> bool:
        return bool(self.probed["driver"].gpus)

    @property
    def uses_gpu(self) -> bool:
        """Whether models run on a GPU by default."""
        return self.has_gpu and self.has_gpu_backend

    @property
    def has_only_rtx(self) -> bool:
        """Whether TensorRT-RTX is installed, and full TensorRT is not."""
        return "tensorrt-rtx" in self.packages and "tensorrt" not in self.packages

    def named(self, pattern: str) -> list[str]:
        """Return the installed distributions whose names match a regular expression."""
        return sorted(name for name in self.packages if re.fullmatch(pattern, name))

    def reinstall(self, pattern: str, wanted: str) -> str:
        """Return the command that removes the distributions that match `pattern`, and installs `wanted`."""
        removal = f"pip uninstall -y {' '.join(names)} && " if (names := self.named(pattern)) else ""
        return f'{removal}pip install "{wanted}"'

    def return_to_jetpack(self, pattern: str) -> str:
        """Return the command that replaces the distributions that match `pattern` by JetPack's own libraries."""
        removal = f"pip uninstall -y {' '.join(names)}; " if (names := self.named(pattern)) else ""
        return f"{removal}sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages .venv"

    def library_finding(
        self, topic: str, probe: str, remedy: str, *, needed: bool = False, for_gpu: bool = False
    ) -> Finding:
        """Say whether a library is missing, broken or working.

        Args:
            topic: The library's name, for the user.
            probe: Its name in `probed`.
            remedy: The command that installs it afresh.
            needed: Whether it is a problem to be without it.
            for_gpu: Whether the probe proves little unless there is a GPU.
        """
        if (found := self.probed.get(probe)) is None:
            return Finding(topic, "not installed", remedy if needed else None)
        if found.error:
            return Finding(topic, f"does not work: {found.error}", remedy)
        return Finding(topic, found.version + ("; imports, not tried on a GPU" if for_gpu and not self.has_gpu else ""))

    def clashes(self, pattern: str, remedy: str) -> Iterator[Finding]:
        """Yield a finding if several distributions that match `pattern` are installed, as they overwrite each other."""
        if len(names := self.named(pattern)) > 1:
            yield Finding(CLASHES, f"{' and '.join(names)} overwrite each other", remedy)
