"""Measure the speed and memory of cosodrt. A benchmark that has a target exits with 1 if it is missed."""

import argparse
import importlib
from pathlib import Path

from benchmarks.measuring import BenchmarkError
from cosodrt import sample
from cosodrt.errors import CosodrtError


def _add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="a folder from `cosodrt export`")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _add_groups(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=sample.IMAGES, help="groups (default: the sample)")
    parser.add_argument("--images", type=int, default=5, dest="group_size", help="images to take from each group")


def _add_repeats(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--repeats", type=int, default=default, help="runs of which the median is reported")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands. Each sets `module` to the name of the module that runs it."""
    parser = argparse.ArgumentParser("tools/benchmark", description=__doc__)
    subcommands = parser.add_subparsers(required=True, metavar="BENCHMARK")

    def add(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        subcommand = subcommands.add_parser(name, help=summary, description=summary)
        subcommand.set_defaults(module=module)
        return subcommand

    commands = add("commands", "commands", "Time each command from the shell, on a small input and a large one.")
    commands.add_argument("labelled_set", type=Path, metavar="set", help="a folder with image/<group>/ and gt/<group>/")
    commands.add_argument("--size", default="256", help="the networks' input size")

    beside = add("beside", "beside", "Time the default model on the CPU, in turns with that of another checkout.")
    beside.add_argument("other", type=Path, help="the root of the other checkout")
    beside.add_argument("photos", type=Path, nargs="?", default=sample.IMAGES, help="a group (default: the sample)")
    beside.add_argument("--frames", type=int, default=20, dest="count", help="the number of 256x256 frames")
    beside.add_argument("--threads", type=int, help="CPU threads (default: one for each core)")
    beside.add_argument("--target", type=float, default=0, help="the least speed, as a multiple of the other's")
    _add_repeats(beside, 7)

    detail = add("detail", "detail", "Time and score the levels of detail, and time several objects against one.")
    detail.add_argument("labelled_set", type=Path, metavar="set", help="a folder with image/<group>/ and gt/<group>/")
    detail.add_argument("--levels", nargs="*", default=["auto"], help="the levels to compare with off")
    detail.add_argument("--check", action="store_true", help="require the speed targets for ordinary photographs")
    detail.add_argument("--model", default="coeg-dino", help="a model's name, or a bundle")
    detail.add_argument("--size", help="the networks' input size")
    detail.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")

    counting = add("multiply-adds", "multiply_adds", "Count the multiply-adds of one pass over an image.")
    counting.add_argument("bundle", type=Path, help="a folder from `cosodrt export`, or one in the cache")

    evaluate = add("evaluate", "evaluate", "Compare the speed and scores of `cosodrt evaluate` with PySODMetrics.")
    evaluate.add_argument("maps", type=Path, help="a folder of maps")
    evaluate.add_argument("gt", type=Path, help="a folder of their masks")
    _add_repeats(evaluate, 3)

    scale = add("scale", "scale", "Measure time and memory as a group grows, and memory over many calls.")
    scale.add_argument("model", help="a model's name, or a bundle")
    scale.add_argument("photos", type=Path, help="a folder of images, which are repeated as needed")
    scale.add_argument("--groups", type=int, nargs="*", default=[100, 1000], dest="group_sizes", help="their sizes")
    scale.add_argument("--calls", type=int, default=0, help="how many small groups to predict in one process")

    group = add("group", "group", "Measure the time and memory that sorting many images takes beyond their encoding.")
    group.add_argument("model", help="coeg-dino, or a bundle of it")
    group.add_argument("photos", type=Path, help="a folder of images, which are varied as needed")
    group.add_argument("--images", type=int, default=10_000, dest="count", help="how many to sort")

    cutouts = add("cutouts", "cutouts", "Measure the time and memory of `predict --cutouts` on one large photograph.")
    cutouts.add_argument("--model", default="coeg-dino", help="a model's name, or a bundle")
    cutouts.add_argument("--megapixels", type=float, nargs="+", default=[12, 100], dest="sizes", help="its sizes")
    _add_repeats(cutouts, 3)

    ray = add("ray", "ray_worker", "Compare the throughput of a Ray worker with that of a plain process.")
    _add_bundle(ray)
    _add_groups(ray)
    ray.add_argument("--count", type=int, default=36, help="groups in each run")
    _add_repeats(ray, 2)

    serve = add("serve", "serve", "Compare the throughput of `cosodrt serve` with that of a pipeline in this process.")
    _add_bundle(serve)
    _add_groups(serve)
    serve.add_argument("--requests", type=int, default=16, dest="count", help="requests in each run")
    _add_repeats(serve, 3)

    soak = add("soak", "soak", "Check that `cosodrt serve` answers many requests without an error or a memory leak.")
    _add_bundle(soak)
    soak.add_argument("--requests", type=int, default=10_000, dest="count", help="requests in all")
    for served in (serve, soak):
        served.add_argument("--instances", type=int, help="copies of the model in the server")

    recurrence = add("recurrence", "recurrence", "Measure the share of SAC-Net's time that its recurrence takes.")
    recurrence.add_argument("weights", type=Path, help="SAC-Net's weights")
    recurrence.add_argument("--size", help="the network's input size")
    recurrence.add_argument("--batches", type=int, nargs="+", default=[1, 20], help="the batch sizes")
    recurrence.add_argument("--seconds", type=float, default=3, help="how long to repeat each case")

    builds = add("sacnet-builds", "sacnet_builds", "Time TensorRT-RTX's build of SAC-Net, with Scan and unrolled.")
    builds.add_argument("sizes", type=int, nargs="+", help="the sides of the network's input")
    builds.add_argument("--depth", type=int, choices=(50, 101), default=50, help="the depth of the ResNet")
    builds.add_argument("--timeout", type=float, default=180, help="the most seconds for each build")
    return parser


def main() -> str | None:
    """Run the benchmark that the command line names. Return None, or the reason why it failed."""
    options = vars(build_parser().parse_args())
    # Only the chosen module is imported, because no environment has both PyTorch and Triton.
    benchmark = importlib.import_module(f"benchmarks.{options.pop('module')}")
    try:
        benchmark.run(**options)
    except (BenchmarkError, CosodrtError, OSError) as error:
        return f"Error: {error}"
    return None
