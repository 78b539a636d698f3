"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cosodrt.cli import console
from cosodrt.cli.help_pages import Panel
from cosodrt.system import resources

if TYPE_CHECKING:
    from cosodrt.runtime.pipeline import Pipeline

MODELS = "coeg-dino (the default), coegnet-slim, coegnet, egnet or sacnet"
MODELS_OR_FILES = f"{MODELS}, a bundle, or a group model as one ONNX file."


def _choose_threads(threads: int | None) -> int | None:
    """Apply the limit while the command line is parsed, because some libraries read it only when they are loaded."""
    resources.choose_threads(threads)
    return threads


Images = Annotated[
    list[Path],
    Argument(metavar="PATH...", help="Image files, a folder of images, or a folder with a subfolder for each group."),
]
BundleFolder = Annotated[Path, Argument(metavar="BUNDLE", help="A folder that `cosodrt export` wrote.")]
Weights = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A file of weights. Its format is recognised from its content.",
        rich_help_panel=Panel.MODEL,
    ),
]
Backbone = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="A folder with the backbone's model.safetensors, to use instead of the hub.",
        rich_help_panel=Panel.MODEL,
    ),
]
CustomBackbone = Annotated[
    bool,
    Option(
        "--custom-backbone",
        help="Let --backbone hold other weights than the published ones.",
        rich_help_panel=Panel.MODEL,
    ),
]
Size = Annotated[
    str | None,
    Option(
        metavar="SIDE|HxW",
        help="The size of the networks' input. Default: 256, or 400 for SAC-Net.",
        rich_help_panel=Panel.MODEL,
    ),
]
Backend = Annotated[
    str,
    Option(
        metavar="NAME",
        help="What runs the networks: auto, tensorrt, onnxruntime or torch.",
        rich_help_panel=Panel.HARDWARE,
    ),
]
Device = Annotated[
    str, Option(metavar="WHERE", help="Where to run: auto, cpu, cuda or cuda:N.", rich_help_panel=Panel.HARDWARE)
]
Ranking = Annotated[
    bool | None,
    Option(
        "--ranking/--no-ranking",
        help="Refine by manifold ranking. Default: as the model does.",
        rich_help_panel=Panel.REFINEMENT,
    ),
]
Crf = Annotated[
    bool | None,
    Option(
        "--crf/--no-crf",
        help="Refine the edges with a dense CRF. Default: as the model does.",
        rich_help_panel=Panel.REFINEMENT,
    ),
]
Precision = Annotated[
    str | None,
    Option(
        metavar="fp16|fp32|int8",
        help="The networks' precision. Default: fp16 on a GPU. On the CPU, int8 for coeg-dino and otherwise fp32.",
        rich_help_panel=Panel.HARDWARE,
    ),
]
Detail = Annotated[
    str,
    Option(
        metavar="off|auto|high",
        help="For coeg-dino on large frames: one pass, a second look at crops, or a search of tiles too.",
        rich_help_panel=Panel.REFINEMENT,
    ),
]
MaxBatch = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The most images that run at once. Only with an ONNX file does this limit a group's size.",
        rich_help_panel=Panel.HARDWARE,
    ),
]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        callback=_choose_threads,
        metavar="N",
        help="The number of CPU threads. Default: one for each available core.",
        rich_help_panel=Panel.HARDWARE,
    ),
]
"""A command only has to declare this option. Its callback applies it to the whole process."""
BitDepth = Annotated[
    int | None,
    Option(
        min=8,
        max=16,
        metavar="BITS",
        help="How many bits a 16-bit image uses, from 8 to 16. Default: what it declares.",
        rich_help_panel=Panel.INPUT,
    ),
]
TrustEngines = Annotated[
    bool,
    Option(
        "--trust-engines",
        help="Load engines that you did not build, although they are native code.",
        rich_help_panel=Panel.HARDWARE,
    ),
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Leave out files that cannot be read.", rich_help_panel=Panel.INPUT)
]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Also replace files that were not made from these same input paths.",
        rich_help_panel=Panel.OUTPUT,
    ),
]
MapOutput = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Which output of an ONNX file holds the maps. Default: map, or the only one.",
        rich_help_panel=Panel.MODEL,
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.", rich_help_panel=Panel.OUTPUT)]


@dataclasses.dataclass(frozen=True)
class Loading:
    """The arguments of `cosodrt.load`, as options."""

    model: Annotated[
        str | None, Option(metavar="NAME|BUNDLE|FILE", help=MODELS_OR_FILES, rich_help_panel=Panel.MODEL)
    ] = None
    map_output: MapOutput = None
    weights: Weights = None
    backbone: Backbone = None
    custom_backbone: CustomBackbone = False
    backend: Backend = "auto"
    device: Device = "auto"
    size: Size = None
    precision: Precision = None
    ranking: Ranking = None
    crf: Crf = None
    detail: Detail = "auto"
    max_batch: MaxBatch = None
    threads: Threads = None
    bit_depth: BitDepth = None
    build: Annotated[
        bool,
        Option(
            "--build/--no-build",
            help="Export and build what is not in the cache, instead of failing.",
            rich_help_panel=Panel.HARDWARE,
        ),
    ] = True
    trust_engines: TrustEngines = False

    def load(self) -> "Pipeline":
        """Load the pipeline, and say what will run."""
        from cosodrt.loading import load

        pipeline = load(**dataclasses.asdict(self))
        console.say(f"Running {pipeline}.")
        return pipeline


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `loading` parameter by one option for each field of `Loading`.

    If the command has its own parameter with a field's name, that declaration is used. Its value is then passed both to
    that parameter and in `loading`.
    """
    own = {name: parameter for name, parameter in inspect.signature(command).parameters.items() if name != "loading"}
    shared = dict(inspect.signature(Loading).parameters)

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        loading = Loading(**{name: arguments[name] for name in shared})
        command(loading=loading, **{name: arguments[name] for name in own})

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own.values(), *(shared[n] for n in shared if n not in own))]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
