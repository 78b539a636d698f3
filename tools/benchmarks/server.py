"""Starts `cosodrt serve` on free loopback ports, and talks to it. The benchmarks and the tests both use this."""

import importlib
import re
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from cosodrt.serving.triton_server import Endpoints

PROTOCOLS = ("http", "grpc")
_MODULES = {name: importlib.import_module(f"tritonclient.{name}") for name in PROTOCOLS}


def free_endpoints() -> Endpoints:
    """Return three loopback ports that nothing is listening on."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        return Endpoints("127.0.0.1", *(listener.getsockname()[1] for listener in held))


def connect(endpoints: Endpoints, protocol: str) -> Any:
    """Return Triton's official client for "http" or "grpc". It is a context manager."""
    return _MODULES[protocol].InferenceServerClient(f"{endpoints.host}:{endpoints.ports()[protocol]}")


def infer(client: Any, protocol: str, files: Sequence[bytes]) -> list[bytes]:
    """Send a group's encoded images through a client from `connect`, and return their maps as PNG files."""
    tensor = _MODULES[protocol].InferInput("images", [len(files)], "BYTES")
    tensor.set_data_from_numpy(np.array(files, object))
    # The HTTP client has a timeout by default, but the gRPC client has none.
    deadline = {"client_timeout": 60} if protocol == "grpc" else {}
    return list(client.infer("cosodrt", [tensor], **deadline).as_numpy("maps"))


def ask(endpoints: Endpoints, protocol: str, files: Sequence[bytes]) -> list[bytes]:
    """Do as `infer` does, on a connection that is opened for this one request."""
    with connect(endpoints, protocol) as client:
        return infer(client, protocol, files)


class Server:
    """Runs `cosodrt serve` on a bundle, with further command-line options. It is ready once it has been made."""

    def __init__(self, bundle: Path, *options: str) -> None:
        self.endpoints = ends = free_endpoints()
        ports = [f"--port={ends.http}", f"--grpc-port={ends.grpc}", f"--metrics-port={ends.metrics}"]
        command = [sys.executable, "-m", "cosodrt", "serve", str(bundle), *ports, *options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        """Wait for the server's next message that it is serving."""
        assert self.process.stderr is not None
        said = ""
        for line in self.process.stderr:
            if line.startswith("Serving"):
                return
            said += line
        raise RuntimeError(f"The server stopped:\n{said}")

    def processes(self) -> list[psutil.Process]:
        """Return the process of the command, followed by those of Triton and of the model's instances."""
        command = psutil.Process(self.process.pid)
        return [command, *command.children(recursive=True)]

    def metric(self, name: str) -> float:
        """Return the sum of one of Triton's Prometheus metrics over all of its labels."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.endpoints.metrics}/metrics", timeout=10) as page:
            return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", page.read().decode(), re.MULTILINE)))

    def close(self) -> None:
        """Stop the server, and wait for it to end."""
        self.process.terminate()
        self.process.communicate(timeout=60)
