"""`cosodrt serve`."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cosodrt.cli import console, options

app = typer.Typer()
_GPU_INSTANCES = 2


@app.command()
def serve(
    bundle: options.BundleFolder,
    port: Annotated[int, Option(min=1, max=65535, help="For HTTP.")] = 8000,
    grpc_port: Annotated[int | None, Option(min=1, max=65535, help="Default: the HTTP port plus 1.")] = None,
    metrics_port: Annotated[int | None, Option(min=1, max=65535, help="Default: the HTTP port plus 2.")] = None,
    host: Annotated[str, Option(help="The address to listen on. Triton asks callers for no password.")] = "127.0.0.1",
    instances: Annotated[
        int | None, Option(min=1, help=f"Copies of the model. Default: {_GPU_INSTANCES} on each GPU, 1 on the CPU.")
    ] = None,
    queue: Annotated[int, Option(min=1, max=2**31, help="Requests that may wait; more are refused.")] = 64,
    repository: Annotated[
        Path | None, Option(metavar="DIR", help="Write a model repository and a Dockerfile, and start nothing.")
    ] = None,
    backend: options.Backend = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda (every GPU) or cuda:N.")] = "auto",
    ranking: options.Ranking = None,
    crf: options.Crf = None,
    max_batch: options.MaxBatch = None,
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads of each instance. Default: on the CPU, an equal share.")
    ] = None,
    bit_depth: options.BitDepth = None,
    trust_engines: options.TrustEngines = False,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Serve a bundle on Triton Inference Server, over HTTP and gRPC."""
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
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())  # a handler must take no lock
    triton_server.serve(deployment, endpoints, stop, verbose)
