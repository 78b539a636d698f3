"""Times TensorRT-RTX's build of SAC-Net's FP16 graph, with the recurrence as a Scan and unrolled. It needs no GPU.

The weights are random, which does not matter to a build. An engine's kernels are compiled when it is loaded on a GPU,
and that is not timed here. The size above which `cosodrt export --scan unrolled` warns comes from these timings.
"""

import multiprocessing
import tempfile
from pathlib import Path

import onnx
import torch

from benchmarks.measuring import in_new_process, seconds_of
from cosodrt.bundle.contract import Role, Stage
from cosodrt.bundle.manifest import File, Network, TensorSpec
from cosodrt.cli.console import print_table
from cosodrt.engines import library
from cosodrt.engines.builder import BuildSettings, Target, build_plan
from cosodrt.export.half import to_half
from cosodrt.export.tracing import trace
from cosodrt.io.files import sha256
from cosodrt.models.sacnet.network import SACNet

_FORMS = ("scan", "unrolled")


def build(graph: bytes) -> int:
    """Build a serialised ONNX graph for SM 8.6 and batches of 1 to 20, and return the engine's size in bytes."""
    size = [dim.dim_value for dim in onnx.load_from_string(graph).graph.input[0].type.tensor_type.shape.dim[1:]]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "saliency.onnx")).write_bytes(graph)
        network = Network(
            File(path.name, sha256(path)), Stage.ENCODE, {"image": TensorSpec((-1, *size), "uint8", Role.IMAGE)}, {}, 1
        )
        return build_plan(path, network, Target.absent(library.load(rtx_only=True), "sm86"), BuildSettings(20)).nbytes


def _time_build(network: SACNet, size: int, form: str, timeout: float) -> str:
    """Export the network in one form, build it, and return the build's seconds as a cell of the table."""
    example = {"image": torch.zeros(2, size, size, 3, dtype=torch.uint8)}
    graph = to_half(trace(network, example, ["logits"], form)).SerializeToString()
    try:
        return f"{in_new_process(seconds_of, build, graph, timeout=timeout):.1f}"
    except multiprocessing.TimeoutError:
        return f"over {timeout:g}"


def run(sizes: list[int], depth: int, timeout: float) -> None:
    """Print the seconds that each form takes to build at each size, giving up on a build after `timeout` seconds."""
    network = SACNet(depth).eval()
    rows = [[str(size), *(_time_build(network, size, form, timeout) for form in _FORMS)] for size in sizes]
    print_table(["size", *(f"{form}, s" for form in _FORMS)], rows)
