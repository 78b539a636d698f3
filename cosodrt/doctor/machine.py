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
from pathlib import Path

import msgspec

from cosodrt.doctor import probes
from cosodrt.errors import first_line
from cosodrt.io import cache
from cosodrt.runtime.backends.registry import BACKENDS, candidates
from cosodrt.system import extras
from cosodrt.system.diagnosis import CacheUsage, Machine, Probed

TIMEOUT = 60.0
_CHILD = "import sys; sys.path[:] = sys.argv[4:]; from cosodrt.doctor.probes import main; main()"


def probe(function: str, on_gpu: bool, timeout: float) -> Probed:
    """Run a probe in a process of its own, and return what it found, or how it crashed or hung.

    The child's output goes to files, because a process that is stuck in a driver would never close a pipe.

    Args:
        function: The probe as "module:function", or a back end as "module:Class".
        on_gpu: Whether the probe should try the library on a GPU.
        timeout: How many seconds the probe may take.
    """
    with tempfile.TemporaryDirectory() as folder:
        answer, log = Path(folder, "answer"), Path(folder, "said")
        command = [sys.executable, "-c", _CHILD, function, str(on_gpu), str(answer), *sys.path]
        with log.open("wb") as output:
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
        last_line = log.read_text(errors="replace").strip().splitlines()[-1:]
        return Probed(": ".join([f"it {how}", *last_line])[:300])


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def jetson_release(text: str) -> tuple[int, ...] | None:
    """Return the release of Jetson Linux from the text of /etc/nv_tegra_release."""
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", text)
    return (int(match[1]), *map(int, match[2].split("."))) if match else None


def _packages() -> dict[str, str]:
    """Return the version of each installed distribution, by its normalised name."""
    found: dict[str, str] = {}
    # These come in the order of sys.path, so the first of a name is the one that is imported.
    for distribution in importlib.metadata.distributions():
        about = distribution.metadata
        if about and "Name" in about:
            found.setdefault(about["Name"].lower().replace("_", "-"), about["Version"])
    return found


def _cache() -> CacheUsage:
    """Measure the cache without leaving anything in it, and without making its folder."""
    folder, used = cache.root(), 0
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        for place in (nearest, *filter(Path.is_dir, folder.glob("*"))):
            tempfile.TemporaryFile(dir=place).close()
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):  # Another process may remove a file meanwhile.
                used += path.lstat().st_size
        return CacheUsage(folder, used, shutil.disk_usage(nearest).free)
    except OSError as error:
        return CacheUsage(folder, error=error.strerror or first_line(error))


def examine(timeout: float = TIMEOUT) -> Machine:
    """Gather the facts about this machine. `timeout` is how many seconds each library may take."""
    driver = probe(f"{probes.__name__}:driver", False, timeout)
    functions = {name: f"{probes.__name__}:{name}" for name in probes.LIBRARIES if extras.installed(name)}
    for name, backend in BACKENDS.items():
        if backend.is_installed():
            functions[name] = f"{type(backend).__module__}:{type(backend).__qualname__}"
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda function: probe(function, bool(driver.gpus), timeout), functions.values())
        probed = dict(zip(functions, results, strict=True))
    module = re.search(r"Kernel Module.*?\s(\d+\.\d+[.\d]*)\s", _text("/proc/driver/nvidia/version"))
    return Machine(
        f"{platform.python_version()} on {platform.machine()}, {sys.executable}",
        {"driver": driver, **probed},
        _packages(),
        _cache(),
        module[1] if module else None,
        jetson_release(_text("/etc/nv_tegra_release")),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        any(backend.has_gpu_libraries() for backend in candidates("auto")),
    )
