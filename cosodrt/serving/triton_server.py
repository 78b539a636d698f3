"""Running the Triton that the nvidia-pytriton package carries. Only its binaries are used, not its proxy."""

import ctypes
import http.client
import importlib.util
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from cosodrt.errors import CosodrtError, DeviceError, InputError, MissingExtraError
from cosodrt.runtime.devices import cpu, selection
from cosodrt.serving.triton_model import cores_each
from cosodrt.serving.triton_repository import CLOSED_APIS, MODEL, Deployment
from cosodrt.system import extras

logger = logging.getLogger(__name__)
_DRAIN_SECONDS = 25  # Requests that are in the server when it is told to stop get this long to finish.
_FLUSH_SECONDS = 3  # Their responses then get this long to be sent. Triton waits this long for idle connections too.
_TICK = 0.1  # The server's state is polled at intervals of this many seconds.
_STUB = "triton_python_backend_stub"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Endpoints:
    """The address and the three ports on which the server listens."""

    host: str
    http: int
    grpc: int
    metrics: int

    def ports(self) -> dict[str, int]:
        return {"http": self.http, "grpc": self.grpc, "metrics": self.metrics}

    def __post_init__(self) -> None:
        if len(set(ports := list(self.ports().values()))) < len(ports) or max(ports) > 65535:
            raise InputError(
                f"The HTTP, gRPC and metrics ports are {ports}; expected three different ones up to 65535."
            )
        if not self.host:
            raise InputError("The host is empty; expected an address, such as 127.0.0.1, or 0.0.0.0 for all.")

    def check(self) -> None:
        """Raise an InputError if a port cannot be opened. Triton would report that only after loading the model."""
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
    """Return the folder of the server's binaries. The package is not imported, as that would take a second."""
    if (found := importlib.util.find_spec("pytriton")) is None or found.origin is None:
        raise MissingExtraError(
            "Serving needs the 'serve' extra, on Linux. It holds NumPy at 1.26, so give it an environment of its "
            'own. In the cosodrt checkout, run: pip install ".[serve]"'
        )
    return Path(found.origin).parent / "tritonserver"


def _link_backend(root: Path, folder: Path) -> None:
    """Link Triton's Python back end into `folder`, with the stub that embeds this version of Python."""
    version = sysconfig.get_python_version()
    if not (stub := root / "python_backend_stubs" / version / _STUB).is_file():
        versions = ", ".join(sorted(path.parent.name for path in root.glob(f"*/*/{_STUB}")))
        raise DeviceError(f"This Triton cannot run Python {version}. Make the environment with one of {versions}.")
    (folder / "python").mkdir()
    for file in (stub, *(root / "backends/python").glob("*.*")):
        (folder / "python" / file.name).symlink_to(file)


def _environment(root: Path, instances: int) -> dict[str, str]:
    """Return the server's environment. Its embedded Python takes its packages from the first python3 on the PATH."""
    # OMP_NUM_THREADS limits the threads of NumPy's matrix products.
    environment = {"OMP_NUM_THREADS": str(cores_each(instances)), **os.environ}
    for name, first in (
        ("PATH", [Path(sys.executable).parent]),
        ("LD_LIBRARY_PATH", [root.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]),
    ):
        environment[name] = os.pathsep.join(str(part) for part in (*first, os.environ.get(name)) if part)
    return environment


class Triton:
    """A Triton server in a child process that uses this Python. It ends when this process does, however it ends."""

    def __init__(
        self, repository: Path, endpoints: Endpoints, *, instances: int = 1, gpu: bool = False, verbose: bool = False
    ) -> None:
        root, self._psutil = installation(), extras.require("psutil", "serve", "Serving")
        self._endpoints, self._key = endpoints, secrets.token_hex(16)
        self._backends = tempfile.TemporaryDirectory(prefix="cosodrt-triton-")
        _link_backend(root, Path(self._backends.name))
        options = {
            "model-repository": repository,
            "model-control-mode": "explicit",
            "load-model": MODEL,
            "backend-directory": self._backends.name,
            "backend-config": f"python,shm-region-prefix-name={Path(self._backends.name).name}",
            "exit-timeout-secs": _FLUSH_SECONDS,
            "log-info": str(verbose).lower(),
            "allow-gpu-metrics": str(gpu).lower(),
            "pinned-memory-pool-byte-size": 0,  # Only encoded files pass through Triton, so it needs no pinned memory.
            "allow-sagemaker": "false",
            "allow-vertex-ai": "false",  # Otherwise an environment variable could open this endpoint on all interfaces.
            "http-restricted-api": f"{CLOSED_APIS}:key={self._key}",
            "grpc-restricted-protocol": f"{CLOSED_APIS}:key={self._key}",
            **{f"{name}-address": endpoints.host for name in endpoints.ports()},
            **{f"{name}-port": port for name, port in endpoints.ports().items()},
        }
        flags = ["--disable-auto-complete-config", *(f"--{name}={value}" for name, value in options.items())]
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [root / "bin/tritonserver", *flags],
            env=_environment(root, instances),
            stdin=subprocess.DEVNULL,
            stdout=2,  # All that it prints is log messages, so they go to stderr.
            start_new_session=True,  # Ctrl-C must reach only this process, which then stops the server in good order.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._instances: list = []

    def _call(self, method: str, path: str) -> bool:
        """Send an HTTP request to the server, and tell whether it succeeded."""
        host = "127.0.0.1" if self._endpoints.host == "0.0.0.0" else self._endpoints.host
        connection = http.client.HTTPConnection(host, self._endpoints.http, timeout=_FLUSH_SECONDS)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request(method, path, headers={"key": self._key})
            return connection.getresponse().status == 200
        return False

    def wait_until_ready(self, stop: threading.Event) -> bool:
        """Wait until the model is ready and return True, or return False if `stop` is set first."""
        while not self._call("GET", f"/v2/models/{MODEL}/ready"):
            if stop.wait(_TICK):
                return False
            if self._process.poll() is not None:
                raise CosodrtError(
                    f"Triton did not start (status {self._process.returncode}). Its log, above, says why; "
                    "--verbose shows more of it."
                )
        self._instances = self._psutil.Process(self._process.pid).children()
        return True

    def _living_instances(self) -> int:
        count = 0
        for instance in self._instances:
            with suppress(self._psutil.NoSuchProcess):
                count += instance.is_running() and instance.status() != self._psutil.STATUS_ZOMBIE
        return count

    def is_healthy(self) -> bool:
        """Tell whether the server and all its instances are alive. Triton still reports ready after one has died."""
        return self._process.poll() is None and self._living_instances() == len(self._instances)

    def close(self) -> None:
        """Stop the server, and clean up after it.

        The model is unloaded first, which answers the waiting requests. After a signal alone, Triton would spend that
        time waiting for idle connections.
        """
        if self._instances and self._call("POST", f"/v2/repository/models/{MODEL}/unload"):
            deadline = time.monotonic() + _DRAIN_SECONDS
            while self._living_instances() and time.monotonic() < deadline:
                time.sleep(_TICK)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2 * _FLUSH_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # This ends any instance that is still loading, or is stuck.
        self._process.wait()
        for region in Path("/dev/shm").glob(f"{Path(self._backends.name).name}*"):
            region.unlink(missing_ok=True)
        self._backends.cleanup()


def serve(deployment: Deployment, endpoints: Endpoints, stop: threading.Event, verbose: bool = False) -> None:
    """Serve a model until `stop` is set. If the server or one of its instances dies, the server is started again."""
    gpu = selection.parse_device(deployment.settings["device"])
    if gpu is None:
        cpu.check_libraries(deployment.refinement())
    elif gpu >= selection.gpu_count():
        selection.open_gpu(gpu)  # This is called only to raise its error. This process must hold no GPU memory.
    with tempfile.TemporaryDirectory(prefix="cosodrt-models-") as folder:
        deployment.write_model(Path(folder)).symlink_to(deployment.bundle.folder.resolve())
        while not stop.is_set():
            triton = Triton(
                Path(folder), endpoints, instances=deployment.instances, gpu=gpu is not None, verbose=verbose
            )
            with closing(triton):
                if not triton.wait_until_ready(stop):
                    return
                logger.info(
                    "Serving the model '%s' on %s: HTTP port %d, gRPC %d, metrics %d.",
                    *(MODEL, endpoints.host, *endpoints.ports().values()),
                )
                while not stop.wait(5 * _TICK):
                    if not triton.is_healthy():
                        logger.warning("One of Triton's processes died, perhaps for lack of memory. Restarting.")
                        break
