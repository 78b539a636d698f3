"""`cosodrt serve`."""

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
    trust_engines: options.TrustEngines = False,
    verbose: Annotated[bool, Option("--verbose", help="Show Triton's whole log.")] = False,
) -> None:
    """Serve a bundle on Triton Inference Server, over HTTP and gRPC."""
    from cosodrt.bundle import open_bundle
    from cosodrt.loading import load
    from cosodrt.serving import triton_server
    from cosodrt.serving.triton_repository import MODEL, Deployment, write_repository

    opened = open_bundle(bundle)
    settings: dict = {"backend": backend, "device": device, "ranking": ranking, "crf": crf, "max_batch": max_batch}
    settings["trust_engines"] = trust_engines
    if repository is not None:
        usual = 1 if device == "cpu" else _GPU_INSTANCES
        write_repository(Deployment(opened, settings, instances or usual, queue), repository)
        console.say(f"Wrote a model repository and its Dockerfile to {repository}.")
        return

    triton_server.installation()
    endpoints = triton_server.Endpoints(host, port, grpc_port or port + 1, metrics_port or port + 2)
    endpoints.check()
    pipeline = load(bundle, **settings)  # builds the engines, and fails in our words rather than in Triton's log
    console.say(f"Running {pipeline}.")
    on_gpu = pipeline.stages.device.gpu is not None
    if device == "auto":
        settings["device"] = "cuda" if on_gpu else "cpu"
    console.say(
        f"Starting Triton on {host} with the model '{MODEL}': HTTP port {endpoints.http}, gRPC {endpoints.grpc}, "
        f"metrics {endpoints.metrics}. It is ready when http://{host}:{port}/v2/health/ready answers."
    )
    usual = _GPU_INSTANCES if on_gpu else 1
    triton_server.become_server(Deployment(opened, settings, instances or usual, queue), endpoints, verbose)
