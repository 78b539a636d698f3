"""The `cosodrt bench` command."""

import dataclasses
import itertools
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
    "model",
    "back end",
    "detail",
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
        *(timing.model, timing.backend, timing.detail, timing.span),
        *map(str, (timing.group, "{}x{}".format(*timing.frame), timing.runs)),
        *(f"{value:.2f}" for value in (timing.median_ms, timing.p99_ms, timing.images_per_second)),
        *("" if value is None else f"{value:.0f}" for value in (timing.host_peak_mb, timing.gpu_mb, timing.graphs)),
        ", ".join(f"{name} {value:.2f}" for name, value in (timing.stages_ms or {}).items()),
    ]


def _peer_loading(peer: Path, ours: options.Loading, backends: list[str], group: int) -> options.Loading:
    """Return how to load the peer for groups of up to `group` images. Refuse now what would fail after our timings."""
    from cosodrt.loading import open_model
    from cosodrt.runtime.backends.registry import select
    from cosodrt.runtime.stages import group_too_large

    if not peer.is_file():
        raise InputError(f"--peer is '{peer}'; expected an ONNX file.")
    if not all(select(name, ours.device)[0].runs_graphs for name in backends):
        raise InputError("A peer has no form in PyTorch. Leave torch out of --backend.")
    if ours.max_batch and group > ours.max_batch:
        raise group_too_large(group, ours.max_batch)
    open_model(peer, None, ours.precision, ours.map_output, ours.build)
    shared = ("map_output", "device", "precision", "threads", "bit_depth", "build", "trust_engines")
    longest = ours.max_batch or group
    return options.Loading(str(peer.absolute()), max_batch=longest, **{name: getattr(ours, name) for name in shared})


@options.with_loading
def bench(
    loading: options.Loading,
    model: Annotated[str | None, Argument(metavar="[MODEL|BUNDLE|FILE]", help=options.MODELS_OR_FILES)] = None,
    model_option: Annotated[
        str | None,
        Option(
            "--model", metavar="NAME|BUNDLE|FILE", help="The same, given as an option.", rich_help_panel=Panel.MODEL
        ),
    ] = None,
    peer: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also time this group model, given as one ONNX file.", rich_help_panel=_CASES),
    ] = None,
    backend: Annotated[
        str,
        Option(
            metavar="NAME,...",
            help="The back ends to time: auto, tensorrt, onnxruntime or torch.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = "auto",
    detail: Annotated[
        str,
        Option(metavar="LEVEL,...", help="The levels of detail to time: off, auto or high.", rich_help_panel=_CASES),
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
            metavar="DURATION",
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
    """Time a model, and compare it with eager PyTorch or with a peer."""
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

    if model and model_option:
        raise InputError("Expected one model. Give it either as the argument or with --model, and another with --peer.")
    if peer and with_state:
        raise InputError("A peer takes a whole group, and no state. Leave --with-state or --peer out.")
    model = model or model_option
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
        levels = map(pipeline.with_detail, detail.split(",")) if pipeline.stages.method.has_head else [pipeline]
        cases = [workloads] if in_turn else [[work] for work in workloads]
        for at_level, together, span in itertools.product(levels, cases, spans):
            timings.extend(timing.measure(at_level, together, span, seconds, idle))

    def recipe_of(pipeline: "Pipeline") -> Recipe:
        if model is None or model in registry.MODELS:
            return Recipe.choose(model, loading.weights, loading.backbone, pipeline.size, loading.custom_backbone)
        return Recipe.of_bundle(open_bundle(Path(model)), loading.weights, loading.backbone)

    def load(chosen: options.Loading, name: str) -> "Pipeline":
        pipeline = dataclasses.replace(chosen, backend=name).load()
        pipeline.check_group_size(max(counts))
        return pipeline

    theirs = _peer_loading(peer, loading, backend.split(","), max(counts)) if peer else None
    ours = dataclasses.replace(
        loading, model=model, map_output=None if peer else loading.map_output, detail=detail.split(",")[-1]
    )
    recipe, peers = None, []
    for name in backend.split(","):
        device = open_device(select(name, loading.device)[1])
        if asked == ["device"] and device.gpu is None:
            raise InputError("The device span needs a GPU. Use --spans host,files.")
        idle, pipeline = timing.gpu_megabytes(device), load(ours, name)
        if baseline and recipe is None and not pipeline.stages.takes_whole_group:  # A file has no form in PyTorch.
            check_baseline(recipe := recipe_of(pipeline), pipeline.stages.method.refinement)
        possible = [span for span in asked if span != "device" or device.gpu is not None]
        measure(pipeline, possible, idle)
        if theirs:
            idle, other = timing.gpu_megabytes(device), load(theirs, name)
            measure(other, possible, idle)
            peers.append(str(other))
    # The baseline runs last, so that PyTorch's memory is not counted in any other row.
    if recipe:
        with baseline_of(pipeline, recipe) as eager:
            measure(eager, [span for span in asked if span != "device"] or ["host"], 0)

    machine = timing.machine()
    if as_json:
        console.print_json({**pipeline.summary(), **machine, "timings": list(map(dataclasses.asdict, timings))})
    else:
        print(pipeline, *peers, *(f"{name}: {value}" for name, value in machine.items()), sep="\n")
        console.print_table(_HEADER, map(_row, timings))
