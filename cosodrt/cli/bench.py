"""The `cosodrt bench` command."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cosodrt.cli import console, options
from cosodrt.cli.help_pages import Panel
from cosodrt.errors import InputError

if TYPE_CHECKING:
    from cosodrt.benchmark.timing import Timing
    from cosodrt.runtime.pipeline import Pipeline

_CASES = "What to time"
_FEWEST_TO_FIT = 5
_HEADER = (
    "back end",
    "span",
    "group",
    "frame",
    "runs",
    "median ms",
    "p99 ms",
    "images/s",
    "host MB",
    "GPU MB",
    "graphs",
    "stages, ms",
)


def _row(timing: "Timing") -> list[str]:
    return [
        *map(str, (timing.backend, timing.span, timing.group, "{}x{}".format(*timing.frame), timing.runs)),
        *(f"{value:.2f}" for value in (timing.median_ms, timing.p99_ms, timing.images_per_second)),
        *("" if value is None else f"{value:.0f}" for value in (timing.host_peak_mb, timing.gpu_mb, timing.graphs)),
        ", ".join(f"{name} {value:.2f}" for name, value in (timing.stages_ms or {}).items()),
    ]


@options.with_loading
def bench(
    loading: options.Loading,
    model: Annotated[str | None, Argument(metavar="[MODEL|BUNDLE]", help=f"{options.MODELS}, or a bundle.")] = None,
    backend: Annotated[
        str,
        Option(
            metavar="NAME,...",
            help="The back ends to time: auto, tensorrt, onnxruntime or torch.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = "auto",
    groups: Annotated[
        str, Option(metavar="N,...", help="The numbers of images in a group.", rich_help_panel=_CASES)
    ] = "20",
    frames: Annotated[
        str,
        Option(metavar="SIZE,...", help="The sizes of the frames, each as a side or as HxW.", rich_help_panel=_CASES),
    ] = "256",
    spans: Annotated[
        str,
        Option(
            metavar="SPAN,...",
            help="Where frames start and maps end: device (GPU memory), host (arrays) or files.",
            rich_help_panel=_CASES,
        ),
    ] = "device,host,files",
    images: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A folder of photographs to use. Default: the sample group.",
            rich_help_panel=Panel.INPUT,
        ),
    ] = None,
    seconds: Annotated[
        float,
        Option(
            min=0,
            metavar="SECONDS",
            help="How long to repeat each case. Each runs at least 3 times.",
            rich_help_panel=_CASES,
        ),
    ] = 3,
    in_turn: Annotated[
        bool, Option("--in-turn", help="Change the group and frame size on every call.", rich_help_panel=_CASES)
    ] = False,
    with_state: Annotated[
        bool,
        Option("--with-state", help="Fit the group once, then time frames that use its state.", rich_help_panel=_CASES),
    ] = False,
    baseline: Annotated[bool, Option(help="Also time the model in eager PyTorch.", rich_help_panel=_CASES)] = True,
    as_json: options.Json = False,
) -> None:
    """Time a model, and compare it with eager PyTorch."""
    from cosodrt import sample
    from cosodrt.benchmark import timing
    from cosodrt.benchmark.baseline import baseline_of, check_baseline
    from cosodrt.bundle.folder import open_bundle
    from cosodrt.bundle.manifest import parse_size
    from cosodrt.models import registry
    from cosodrt.models.recipe import Recipe
    from cosodrt.runtime.backends.registry import select
    from cosodrt.runtime.devices.selection import open_device
    from cosodrt.runtime.pipeline import QUIET

    if not all(count.strip().isdecimal() and int(count) for count in groups.split(",")):
        raise InputError(f"--groups is '{groups}'; expected positive numbers, such as 2,20.")
    if not set(asked := spans.split(",")) <= set(timing.SPANS):
        raise InputError(f"--spans is '{spans}'; expected some of {','.join(timing.SPANS)}.")
    counts, sizes = list(map(int, groups.split(","))), [parse_size(size, 1, 12_000) for size in frames.split(",")]
    photos = timing.read_photos(images or sample.IMAGES, max(*counts, _FEWEST_TO_FIT), loading.bit_depth)

    timings: list[Timing] = []

    def measure(pipeline: "Pipeline", spans: list[str], idle: float) -> None:
        state = pipeline.fit(photos, observer=QUIET) if with_state else None
        workloads = [timing.Workload(photos, count, size, state) for count in counts for size in sizes]
        for together in [workloads] if in_turn else [[work] for work in workloads]:
            for span in spans:
                timings.extend(timing.measure(pipeline, together, span, seconds, idle))

    def recipe_of(pipeline: "Pipeline") -> Recipe:
        if model is None or model in registry.MODELS:
            return Recipe.choose(model, loading.weights, loading.backbone, pipeline.size, loading.custom_backbone)
        return Recipe.of_bundle(open_bundle(Path(model)), loading.weights, loading.backbone)

    recipe = None
    for name in backend.split(","):
        device = open_device(select(name, loading.device)[1])
        if asked == ["device"] and device.gpu is None:
            raise InputError("The device span needs a GPU. Use --spans host,files.")
        idle, pipeline = timing.gpu_megabytes(device), dataclasses.replace(loading, backend=name).load()
        if baseline and recipe is None:
            check_baseline(recipe := recipe_of(pipeline), pipeline.stages.method.refinement)
        measure(pipeline, [span for span in asked if span != "device" or device.gpu is not None], idle)
    # The baseline runs last, so that PyTorch's memory is not counted in any other row.
    if recipe:
        with baseline_of(pipeline, recipe) as eager:
            measure(eager, [span for span in asked if span != "device"] or ["host"], 0)

    machine = timing.machine()
    if as_json:
        console.print_json({**pipeline.summary(), **machine, "timings": list(map(dataclasses.asdict, timings))})
    else:
        print(pipeline, *(f"{name}: {value}" for name, value in machine.items()), sep="\n")
        console.print_table(_HEADER, map(_row, timings))
