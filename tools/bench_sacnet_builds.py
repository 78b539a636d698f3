"""Time TensorRT-RTX's build of SAC-Net's FP16 graph, as Scan beside unrolled. It needs no GPU.

    python tools/bench_sacnet_builds.py 256 400 800

The weights are random, which does not matter to a build. Loading an engine compiles its kernels, on the
GPU's machine; that is not timed here. `cosodrt.export.tracing.check_unrolling` rests on these trials.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import onnx
import torch

from cosodrt.bundle.contract import Role, Stage
from cosodrt.bundle.manifest import File, Network, TensorSpec
from cosodrt.cli.console import print_table
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, build_plan
from cosodrt.export.half import to_half
from cosodrt.export.tracing import trace
from cosodrt.io.files import sha256
from cosodrt.models.sacnet.network import SACNet

FORMS = ("scan", "unrolled")


def build(graph: bytes) -> int:
    """The size of an engine for SM 8.6 and batches of 1 to 20."""
    size = [dim.dim_value for dim in onnx.load_from_string(graph).graph.input[0].type.tensor_type.shape.dim[1:]]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "saliency.onnx")).write_bytes(graph)
        network = Network(
            File(path.name, sha256(path)), Stage.ENCODE, {"image": TensorSpec((-1, *size), "uint8", Role.IMAGE)}, {}, 1
        )
        return build_plan(path, network, Target.absent(library.load(rtx_only=True), "sm86"), BuildSettings(20)).nbytes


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
