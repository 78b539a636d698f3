"""Writing a Triton model repository. `cosodrt serve` runs the same model and configuration that it hands out."""

import importlib.metadata
import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cosodrt
from cosodrt.bundle.folder import MANIFEST, Bundle
from cosodrt.bundle.manifest import Refinement
from cosodrt.engines.builder import check_batch
from cosodrt.errors import InputError
from cosodrt.io.files import atomic_folder
from cosodrt.runtime.backends import registry as backends
from cosodrt.runtime.detail.levels import choose_detail
from cosodrt.runtime.devices import selection
from cosodrt.serving.triton_model import BUNDLE, INPUT, MAX_BYTES, OUTPUT, SETTINGS

MODEL = "cosodrt"
IMAGE = "nvcr.io/nvidia/tritonserver:26.07-py3"
CLOSED_APIS = "shared-memory,model-repository,logging,trace"
"""Triton's interfaces that change the server or map its memory. A random key locks them."""

# NumPy is held at 1.26, as it is for the Triton that the tests run. That rules out CuPy 14, which needs NumPy 2.
_PACKAGES = ("numpy<2", "onnx>=1.17", "onnx-ir>=1.0", "onnxruntime>=1.20", "opencv-python-headless>=4.10")
_GPU_PACKAGES = ("tensorrt-cu13>=10.3,<12", "cupy-cuda13x>=13.6,<14")
_CRF_PACKAGES = ("pydensecrf2>=1.1", "scikit-image>=0.22")

_CONFIG = """\
name: "{model}"
backend: "python"
# One request is one group, so Triton must never join two.
max_batch_size: 0
input [{{ name: "{input}", data_type: TYPE_STRING, dims: [-1] }}]
output [{{ name: "{output}", data_type: TYPE_STRING, dims: [-1] }}]
instance_group [{{ count: {instances}, {placement} }}]
# Only for its bounded queue.
dynamic_batching {{ default_queue_policy {{ max_queue_size: {queue} }} }}
"""

_MODEL = """\
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # a copy of cosodrt in this folder comes before an installed one

from cosodrt.serving.triton_model import TritonPythonModel
"""

_DOCKERFILE = """\
# docker build -t cosodrt .
# docker run --gpus all --shm-size 2g -v cosodrt-cache:/cache -p 127.0.0.1:8000-8002:8000-8002 cosodrt
FROM {image}
{compiler}RUN PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir {packages}
COPY {model} /models/{model}
# The first start builds the engines for the GPU that it finds, and keeps them here.
ENV COSODRT_CACHE=/cache
VOLUME /cache
EXPOSE 8000 8001 8002
CMD key=$(head -c 16 /dev/urandom | sha256sum | cut -c 1-32) && exec tritonserver \\
    --model-repository=/models --disable-auto-complete-config --http-max-input-size={most_bytes} \\
    --http-restricted-api={closed}:key=$key \\
    --grpc-restricted-protocol={closed}:key=$key
"""


@dataclass(frozen=True)
class Deployment:
    """A bundle, with the settings under which Triton serves it."""

    bundle: Bundle
    settings: dict[str, Any]
    """The arguments of `cosodrt.load`. With the device "cuda" or "auto", every GPU gets its own instances."""
    instances: int
    """The number of model instances on each device."""
    queue: int
    """The most requests that may wait for an instance."""

    def __post_init__(self) -> None:
        """Refuse here what would otherwise fail inside the server."""
        backends.candidates(self.settings["backend"])
        if self.settings["device"] == "cpu":
            backends.select(self.settings["backend"], "cpu")
        if (max_batch := self.settings.get("max_batch")) is not None:
            check_batch(max_batch, self.bundle.manifest.size)
        choose_detail(self.settings.get("detail", "auto"), self.bundle.manifest)
        self.refinement()

    def refinement(self) -> Refinement:
        manifest, settings = self.bundle.manifest, self.settings
        return manifest.refined(settings.get("ranking"), settings.get("crf"))

    def write_model(self, repository: Path) -> Path:
        """Write the model's folder in a repository, and return the path where the caller must put the bundle."""
        device = self.settings["device"]
        placement = {"auto": "kind: KIND_AUTO", "cpu": "kind: KIND_CPU", "cuda": "kind: KIND_GPU"}.get(device)
        config = _CONFIG.format(
            model=MODEL,
            input=INPUT,
            output=OUTPUT,
            instances=self.instances,
            placement=placement or f"kind: KIND_GPU, gpus: [{selection.parse_device(device)}]",
            queue=self.queue,
        )
        version = repository / MODEL / "1"
        version.mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(config)
        (version / "model.py").write_text(_MODEL)
        (version / SETTINGS).write_text(json.dumps(self.settings, indent=2) + "\n")
        return version / BUNDLE


def _dockerfile(deployment: Deployment) -> str:
    always = [line for line in importlib.metadata.requires("cosodrt") or () if ";" not in line]
    packages, refinement, compiler = [*always, *_PACKAGES], deployment.refinement(), ""
    if deployment.settings["device"] != "cpu":
        packages += _GPU_PACKAGES
    elif refinement.use_ranking or refinement.use_crf:
        packages += _CRF_PACKAGES
        compiler = "RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev\n"
    return _DOCKERFILE.format(
        image=IMAGE,
        compiler=compiler,
        packages=shlex.join(packages),
        model=MODEL,
        most_bytes=MAX_BYTES + (1 << 20),  # The extra mebibyte is for the request's own framing.
        closed=CLOSED_APIS,
    )


def write_repository(deployment: Deployment, folder: Path) -> None:
    """Write a self-contained model repository, with the bundle, cosodrt's code and a Dockerfile, but no engines."""
    if folder.resolve() == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise InputError(f"{folder} is in use, and the repository would replace it. Name a new or empty folder.")
    if not all(backend.runs_graphs for backend in backends.candidates(deployment.settings["backend"])):
        raise InputError("Triton's image has no PyTorch. Leave --backend out.")
    bundle = deployment.bundle
    with atomic_folder(folder) as draft:
        copy = deployment.write_model(draft)
        copy.mkdir()
        for name in (MANIFEST, *(file.name for file in bundle.manifest.files())):
            shutil.copyfile(bundle.folder / name, copy / name)
        unused = shutil.ignore_patterns("__pycache__", "heads", "sample", ".*")
        shutil.copytree(Path(cosodrt.__file__).parent, copy.with_name("cosodrt"), ignore=unused)
        (draft / "Dockerfile").write_text(_dockerfile(deployment))
