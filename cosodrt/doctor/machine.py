"""Gathering facts about this machine, without loading any native library into this process."""

import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cosodrt.doctor.probes import PROBES
from cosodrt.engines import library
from cosodrt.errors import first_line
from cosodrt.io import cache
from cosodrt.system import extras

TIMEOUT = 60.0
_CHILD = "import sys; sys.path[:] = sys.argv[4:]; from cosodrt.doctor.probes import main; main()"
_WATCHED = re.compile(r"numpy|onnxruntime(-gpu)?|opencv.*|cupy.*|tensorrt.*")


class Probed(msgspec.Struct, frozen=True):
    """What a probe found. Each fills the fields that apply to it."""

    error: str | None = None
    version: str = ""
    gpus: tuple[str, ...] = ()
    cuda: tuple[int, int] | None = None
    providers: tuple[str, ...] = ()
    video: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cache:
    folder: Path
    used: int = 0
    free: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Machine:
    python: str
    probed: dict[str, Probed]
    """By the names of `PROBES`; a library that is not installed has no entry."""
    packages: dict[str, str]
    """Versions of the distributions that can clash."""
    cache: Cache
    driver: str | None = None
    """The release of NVIDIA's kernel module, if it is loaded."""
    jetson: tuple[int, ...] | None = None
    """The release of Jetson Linux."""
    visible: str | None = None
    """CUDA_VISIBLE_DEVICES."""


def probe(name: str, on_gpu: bool, timeout: float) -> Probed:
    """Files, not pipes, carry the child's output: a process that is stuck in a driver never closes a pipe."""
    with tempfile.TemporaryDirectory() as folder:
        answer, said = Path(folder, "answer"), Path(folder, "said")
        command = [sys.executable, "-c", _CHILD, name, str(on_gpu), str(answer), *sys.path]
        with said.open("wb") as output:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
            return Probed(f"it gave no answer in {timeout:g} seconds")
        if answer.exists() and not status:
            return msgspec.json.decode(answer.read_bytes(), type=Probed)
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended its process (status {status})"
        last_words = said.read_text(errors="replace").strip().splitlines()[-1:]
        return Probed(": ".join([f"it {how}", *last_words])[:300])


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def jetson_release(text: str) -> tuple[int, ...] | None:
    """From the text of /etc/nv_tegra_release."""
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", text)
    return (int(match[1]), *map(int, match[2].split("."))) if match else None


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():  # in the order of sys.path, as imports go
        about = distribution.metadata
        if about and "Name" in about and _WATCHED.fullmatch(name := about["Name"].lower().replace("_", "-")):
            found.setdefault(name, distribution.version)
    return found


def _cache() -> Cache:
    """Makes nothing that stays: the folder may not exist yet."""
    folder, used = cache.root(), 0
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        for place in (nearest, *filter(Path.is_dir, folder.glob("*"))):
            tempfile.TemporaryFile(dir=place).close()
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):  # another process is at work
                used += path.lstat().st_size
        return Cache(folder, used, shutil.disk_usage(nearest).free)
    except OSError as error:
        return Cache(folder, error=error.strerror or first_line(error))


def examine(timeout: float = TIMEOUT) -> Machine:
    """`timeout` is in seconds, for each library."""
    driver = probe("driver", False, timeout)
    names = [name for name in PROBES if name not in ("driver", "tensorrt") and extras.installed(name)]
    names += ["tensorrt"] * library.is_installed()
    with ThreadPoolExecutor(2) as pool:
        probed = dict(zip(names, pool.map(lambda name: probe(name, bool(driver.gpus), timeout), names), strict=True))
    module = re.search(r"Kernel Module.*?\s(\d+\.\d+[.\d]*)\s", _text("/proc/driver/nvidia/version"))
    return Machine(
        f"{platform.python_version()} on {platform.machine()}, {sys.executable}",
        {"driver": driver, **probed},
        _packages(),
        _cache(),
        module[1] if module else None,
        jetson_release(_text("/etc/nv_tegra_release")),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
