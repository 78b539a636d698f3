"""Starting the Triton that the nvidia-pytriton package carries. Only its binaries are used, not its proxy."""

import hashlib
import importlib.util
import os
import secrets
import socket
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from cosodrt import cache
from cosodrt.errors import DeviceError, InputError, MissingExtraError
from cosodrt.files import atomic_folder
from cosodrt.serving.triton_repository import CLOSED_APIS, Deployment

STOP_SECONDS = 30
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class Endpoints:
    host: str
    http: int
    grpc: int
    metrics: int

    def ports(self) -> dict[str, int]:
        return {"http": self.http, "grpc": self.grpc, "metrics": self.metrics}

    def check(self) -> None:
        """Triton would say only after loading the model that it cannot listen."""
        if len(set(ports := list(self.ports().values()))) < len(ports) or max(ports) > 65535:
            raise InputError(
                f"The HTTP, gRPC and metrics ports are {ports}; expected three different ones up to 65535."
            )
        if not self.host:
            raise InputError("The host is empty; expected an address, such as 127.0.0.1, or 0.0.0.0 for all.")
        for name, port in self.ports().items():
            try:
                socket.create_server((self.host, port)).close()
            except OSError as error:
                option = "--port" if name == "http" else f"--{name}-port"
                raise InputError(
                    f"Cannot listen on {self.host}:{port} ({str(error.strerror).partition(' (')[0]}). "
                    f"Choose another {option}, or an IPv4 address of this machine as --host."
                ) from error


def installation() -> Path:
    """The folder of the server's binaries. Importing the package would cost a second."""
    if (found := importlib.util.find_spec("pytriton")) is None or found.origin is None:
        raise MissingExtraError(
            "Serving needs the 'serve' extra, on Linux. It holds NumPy at 1.26, so give it an environment of its "
            'own. In the cosodrt checkout, run: pip install ".[serve]"'
        )
    return Path(found.origin).parent / "tritonserver"


def _cached(key: object, fill: Callable[[Path], object]) -> Path:
    """A folder that is made once, and that servers with the same `key` share."""
    folder = cache.folder("triton").absolute() / hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    with cache.lock(f"triton-{folder.name}"):
        if not folder.exists():
            with atomic_folder(folder) as draft:
                fill(draft)
    return folder


def _backends(root: Path) -> Path:
    """The Python back end, with the stub that embeds this version of Python."""
    version = sysconfig.get_python_version()
    if not (stub := root / "python_backend_stubs" / version / _STUB).is_file():
        versions = ", ".join(sorted(path.parent.name for path in root.glob(f"*/*/{_STUB}")))
        raise DeviceError(f"This Triton cannot run Python {version}. Make the environment with one of {versions}.")

    def fill(folder: Path) -> None:
        (folder / "python").mkdir()
        for file in (stub, *(root / "backends/python").glob("*.*")):
            (folder / "python" / file.name).symlink_to(file)

    return _cached(stub, fill)


def command(
    repository: Path, endpoints: Endpoints, *, gpu: bool = False, verbose: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment that serve a model repository with this process's Python."""
    root, key = installation(), secrets.token_hex(16)
    options = {
        "model-repository": repository,
        "backend-directory": _backends(root),
        "exit-timeout-secs": STOP_SECONDS,
        "log-info": str(verbose).lower(),
        "allow-gpu-metrics": str(gpu).lower(),
        "pinned-memory-pool-byte-size": 0,  # only encoded files pass through Triton
        "allow-sagemaker": "false",
        "allow-vertex-ai": "false",  # which an environment variable would otherwise open, on all interfaces
        "http-restricted-api": f"{CLOSED_APIS}:key={key}",
        "grpc-restricted-protocol": f"{CLOSED_APIS}:key={key}",
        **{f"{name}-address": endpoints.host for name in endpoints.ports()},
        **{f"{name}-port": port for name, port in endpoints.ports().items()},
    }
    arguments = [str(root / "bin/tritonserver"), "--disable-auto-complete-config"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    # The embedded Python takes its packages from the first python3 on the PATH.
    first = {
        "PATH": [Path(sys.executable).parent],
        "LD_LIBRARY_PATH": [root.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")],
    }
    paths = {
        name: os.pathsep.join(str(part) for part in (*parts, os.environ.get(name)) if part)
        for name, parts in first.items()
    }
    return arguments, {**os.environ, **paths}


def become_server(deployment: Deployment, endpoints: Endpoints, verbose: bool = False) -> NoReturn:
    """Replace this process with Triton, so that signals and the exit status are the server's own."""
    bundle = deployment.bundle.folder.resolve()
    repository = _cached((bundle, deployment.files()), lambda draft: deployment.write_model(draft).symlink_to(bundle))
    arguments, environment = command(repository, endpoints, gpu=deployment.settings["device"] != "cpu", verbose=verbose)
    sys.stderr.flush()
    os.dup2(2, 1)  # all that Triton prints is a message
    os.execve(arguments[0], arguments, environment)
