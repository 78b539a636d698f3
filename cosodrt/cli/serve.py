"""The `cosodrt serve` command."""

import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel

_NETWORK = "Addresses"
_SERVER = "Server"
_GPU_INSTANCES = 2


def serve(
    bundle: options.BundleFolder,
    port: Annotated[
        int, Option(min=1, max=65535, metavar="NUMBER", help="The port for HTTP.", rich_help_panel=_NETWORK)
    ] = 8000,
    grpc_port: Annotated[
        int | None,
        Option(
            min=1,
            max=65535,
            metavar="NUMBER",
            help="The port for gRPC. Default: the HTTP port plus 1.",
            rich_help_panel=_NETWORK,
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        Option(
            min=1,
            max=65535,
            metavar="NUMBER",
            help="The port for metrics. Default: the HTTP port plus 2.",
            rich_help_panel=_NETWORK,
        ),
    ] = None,
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Triton asks callers for no password.",
            rich_help_panel=_NETWORK,
        ),
    ] = "127.0.0.1",
    instances: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"The copies of the model. Default: {_GPU_INSTANCES} on each GPU, or 1 on the CPU.",
            rich_help_panel=_SERVER,
        ),
    ] = None,
    queue: Annotated[
        int,
        Option(
            min=1,
            max=2**31,
            metavar="N",
            help="The most requests that may wait. More are refused.",
            rich_help_panel=_SERVER,
        ),
    ] = 64,
    repository: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Write a model repository and a Dockerfile, and start nothing.", rich_help_panel=_SERVER
        ),
    ] = None,
    backend: options.Backend = "auto",
    device: Annotated[
        str,
        Option(
            metavar="WHERE",
            help="Where to run: auto, cpu, cuda (every GPU) or cuda:N.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = "auto",
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    detail: options.Detail = "auto",
    max_batch: options.MaxBatch = None,
    threads: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="The CPU threads of each instance. Default: on the CPU, an equal share.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = None,
    bit_depth: options.BitDepth = None,
    trust_engines: options.TrustEngines = False,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.", rich_help_panel=_SERVER)] = False,
) -> None:
    """Serve a bundle with Triton, over HTTP and gRPC."""
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.runtime.backends.registry import select
    from cosodrt.serving import triton_server
    from cosodrt.serving.triton_repository import Deployment, write_repository

    if device == "auto" and repository is None:
        device = "cpu" if select(backend, device)[1] is None else "cuda"
    settings = {
        "backend": backend,
        "device": device,
        "ranking": ranking,
        "crf": crf,
        "detail": detail,
        "max_batch": max_batch,
        "threads": threads,
        "bit_depth": bit_depth,
        "trust_engines": trust_engines,
    }
    instances = instances or (1 if device == "cpu" else _GPU_INSTANCES)
    deployment = Deployment(open_bundle(bundle), settings, instances, queue)
    if repository is not None:
        write_repository(deployment, repository)
        console.say(f"Wrote a model repository and its Dockerfile to {repository}.")
        return

    endpoints = triton_server.Endpoints(host, port, grpc_port or port + 1, metrics_port or port + 2)
    triton_server.installation()
    endpoints.check()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # Setting the event takes a lock, which a signal handler must not do, so another thread sets it.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    triton_server.serve(deployment, endpoints, stop, verbose)
