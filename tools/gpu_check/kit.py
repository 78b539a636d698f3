"""The kit: all that the check needs on a machine with no network, cut into parts that are easy to copy."""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

PART_BYTES = 40 << 20
LABELLED_SETS = ("icoseg-dev", "pascal-dev", "pairs-dev")
# The machine is expected to have PyTorch, CuPy, ONNX, ONNX Runtime, OpenCV, scikit-image and pytest already.
# TensorRT-RTX 1.4 is the release that also runs on datacenter cards, and its libraries come as a wheel.
_PACKAGES = (
    "msgspec",
    "pydensecrf2",
    "pysodmetrics==1.6.2",
    "tensorrt-rtx-cu13-libs==1.4.0.76",
    "tensorrt-rtx-cu13-bindings==1.4.0.76",
)
_PYCUDA_NEEDS = ("pytools", "platformdirs", "mako", "siphash24")


def _pip(python: str, *arguments: object) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def _add_backbones(hub: Path) -> None:
    """Lay the backbones out as the hub's cache does. VGG16 goes without its classifier, which is 89 % of it."""
    from safetensors.numpy import load_file, save_file

    from cosodrt.models.coeg_dino import DINOV2_S
    from cosodrt.models.coegnet import VGG16

    for backbone in (DINOV2_S, VGG16):
        source = backbone.download()
        copy = hub / f"models--{backbone.repository.replace('/', '--')}" / "snapshots" / backbone.revision / source.name
        copy.parent.mkdir(parents=True)
        if backbone is VGG16:
            save_file({name: value for name, value in load_file(source).items() if name.startswith("features.")}, copy)
        else:
            shutil.copyfile(source, copy)


def _gather_core(folder: Path, python: str, data: Path | None) -> None:
    _pip(python, "wheel", "--no-deps", "--wheel-dir", folder / "wheels", *_PACKAGES)
    # PyCUDA has no wheel, and compiles only against a CUDA toolkit, so it travels as source.
    _pip(python, "download", "--no-deps", "--dest", folder / "pycuda", "pycuda", *_PYCUDA_NEEDS)
    _add_backbones(folder / "hub")
    for name in ("golden", *(f"data/{name}" for name in LABELLED_SETS)) if data else ():
        if (data / name).is_dir():
            shutil.copytree(data / name, folder / "reference" / name, copy_function=shutil.copyfile)


def _gather_onnxruntime(folder: Path, python: str, data: Path | None) -> None:
    _pip(python, "wheel", "--no-deps", "--wheel-dir", folder / "wheels", "onnxruntime-gpu>=1.32")


ARCHIVES: dict[str, Callable[[Path, str, Path | None], None]] = {
    "core": _gather_core,
    "onnxruntime": _gather_onnxruntime,
}
"""The kit's archives. Only the steps for ONNX Runtime on CUDA need the second, so it can be left behind."""


def _writable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.mode |= 0o200
    return entry


def write_parts(folder: Path, kit: Path, name: str) -> None:
    """Archive `folder` into `kit` as numbered parts, with an index of their hashes."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add(folder, ".", filter=_writable)
    archive.seek(0)
    index = {}
    while part := archive.read(PART_BYTES):
        part_name = f"{name}.{len(index):02d}.part"
        (kit / part_name).write_bytes(part)
        index[part_name] = hashlib.sha256(part).hexdigest()
    (kit / f"{name}.json").write_text(json.dumps(index, indent=2))


def pack(kit: Path, python: str, data: Path | None, names: Sequence[str]) -> None:
    """Write the archives in `names`. Wheels are fetched and built by `python`, which must match the machine's."""
    if kit.exists() and any(kit.iterdir()):
        sys.exit(f"{kit} is not empty; expected a new or empty folder for the kit.")
    if data and not data.is_dir():
        sys.exit(f"--data is {data}, which is not a folder; expected one that holds golden/ or data/.")
    kit.mkdir(parents=True, exist_ok=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            ARCHIVES[name](Path(folder), python, data)
            write_parts(Path(folder), kit, name)
    print(f"Wrote {len(list(kit.glob('*.part')))} parts to {kit}. Copy all of its files to the machine.")


def join_parts(index: Path) -> io.BytesIO:
    """The archive whose parts `index` lists. A part that is missing or damaged is named."""
    archive = io.BytesIO()
    for name, expected in json.loads(index.read_text()).items():
        path = index.with_name(name)
        if not path.is_file() or hashlib.sha256(part := path.read_bytes()).hexdigest() != expected:
            sys.exit(f"The kit's part {path} is missing or damaged. Copy it again.")
        archive.write(part)
    archive.seek(0)
    return archive


def unpack(kit: Path, destination: Path) -> None:
    """Unpack each archive into a folder of its name, and install its wheels in `site` there. This happens once."""
    if not (kit / "core.json").is_file():
        sys.exit(f"{kit} has no core.json; expected a folder that `tools/gpu-check pack` wrote.")
    for index in (kit / f"{name}.json" for name in ARCHIVES):
        folder = destination / index.stem
        stamp = folder / index.name
        if not index.is_file() or (stamp.is_file() and stamp.read_bytes() == index.read_bytes()):
            continue
        archive = join_parts(index)
        shutil.rmtree(folder, ignore_errors=True)
        with tarfile.open(fileobj=archive) as tar:
            tar.extractall(folder, filter="data")
        if wheels := sorted(folder.glob("wheels/*.whl")):
            _pip(sys.executable, "install", "--no-index", "--no-deps", "--no-compile", "-t", folder / "site", *wheels)
        shutil.copyfile(index, stamp)
