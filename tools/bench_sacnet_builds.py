"""Time TensorRT-RTX's build of SAC-Net's FP16 graph, as Scan beside unrolled. It needs no GPU.

    python tools/bench_sacnet_builds.py 256 400 800

The weights are random, which does not matter to a build. Loading an engine compiles its kernels, on the
GPU's machine; that is not timed here. `cosodrt.export.recurrence.check_unrolling` rests on these trials.
"""

import argparse
import multiprocessing
import time

import torch

from cosodrt.cli.console import print_table
from cosodrt.export.half import to_half
from cosodrt.export.tracing import trace
from cosodrt.models.sacnet import SACNet

FORMS = ("scan", "unrolled")


def build(graph: bytes) -> int:
    """The size of an engine for SM 8.6 and batches of 1 to 20."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(graph):
        raise RuntimeError(str(parser.get_error(0)))
    config, profile, image = (
        builder.create_builder_config(),
        builder.create_optimization_profile(),
        network.get_input(0),
    )
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    profile.set_shape(image.name, *((batch, *tuple(image.shape)[1:]) for batch in (1, 20, 20)))
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise RuntimeError("TensorRT built no engine; its log says why.")
    return engine.nbytes


def timed_build(graph: bytes) -> float:
    start = time.perf_counter()
    build(graph)
    return time.perf_counter() - start


def trial(network: SACNet, size: int, form: str, timeout: float) -> str:
    example = {"image": torch.zeros(2, size, size, 3, dtype=torch.uint8)}
    graph = to_half(trace(network, example, ["logits"], form)).SerializeToString()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return f"{pool.apply_async(timed_build, [graph]).get(timeout):.1f}"
        except multiprocessing.TimeoutError:
            return f"over {timeout:g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--depth", type=int, choices=(50, 101), default=50)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each build")
    options = parser.parse_args()
    network = SACNet(options.depth).eval()
    rows = [[str(size), *(trial(network, size, form, options.timeout) for form in FORMS)] for size in options.sizes]
    print_table(["size", *(f"{form}, s" for form in FORMS)], rows)


if __name__ == "__main__":
    main()
