"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cosodrt.cli import console
from cosodrt.system import resources

if TYPE_CHECKING:
    from cosodrt.runtime.pipeline import Pipeline

MODELS = "coeg-dino (the default), coegnet-slim, coegnet, egnet or sacnet"


def _choose_threads(threads: int | None) -> int | None:
    """Apply the limit while the command line is read, which is before the libraries that it holds are loaded."""
    resources.choose_threads(threads)
    return threads


Images = Annotated[
    list[Path], Argument(metavar="PATH...", help="Image files, a folder of them, or a folder of groups.")
]
BundleFolder = Annotated[Path, Argument(metavar="BUNDLE", help="A folder from `cosodrt export`.")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A checkpoint, recognised by its content.")]
Backbone = Annotated[Path | None, Option(metavar="DIR", help="A folder with the backbone's model.safetensors.")]
CustomBackbone = Annotated[
    bool, Option("--custom-backbone", help="Let --backbone hold other weights than the published ones.")
]
Size = Annotated[str | None, Option(metavar="SIDE|HxW", help="The networks' input. Default: 256, or 400 for SAC-Net.")]
Backend = Annotated[str, Option(help="auto, tensorrt, onnxruntime or torch.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Ranking = Annotated[bool | None, Option("--ranking/--no-ranking", help="Manifold ranking. Default: the model's.")]
Crf = Annotated[bool | None, Option("--crf/--no-crf", help="DenseCRF. Default: the model's.")]
MaxBatch = Annotated[int | None, Option(min=1, help="The most images that run at once. Bounds memory, not the group.")]
Threads = Annotated[
    int | None,
    Option(min=1, callback=_choose_threads, help="CPU threads. Default: one for each core, within a CPU quota."),
]
"""Declaring this option is enough: it takes effect for the whole process without the command's help."""
BitDepth = Annotated[
    int | None,
    Option(min=8, max=16, help="Bits that hold the picture in 16-bit files, such as 12. Default: as each declares."),
]
TrustEngines = Annotated[bool, Option("--trust-engines", help="Load engines that you did not build: native code.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclasses.dataclass(frozen=True)
class Loading:
    """The arguments of `cosodrt.load`, as options."""

    model: Annotated[str | None, Option(metavar="NAME|BUNDLE", help=f"{MODELS}, or a bundle.")] = None
    weights: Weights = None
    backbone: Backbone = None
    custom_backbone: CustomBackbone = False
    backend: Backend = "auto"
    device: Device = "auto"
    size: Size = None
    precision: Annotated[str | None, Option(help="fp16 or fp32. Default: fp16 on a GPU, fp32 on the CPU.")] = None
    ranking: Ranking = None
    crf: Crf = None
    max_batch: MaxBatch = None
    threads: Threads = None
    bit_depth: BitDepth = None
    build: Annotated[bool, Option("--build/--no-build", help="Export and build what the cache lacks, or fail.")] = True
    trust_engines: TrustEngines = False

    def load(self) -> "Pipeline":
        """Load the pipeline, and say what will run."""
        from cosodrt.loading import load

        pipeline = load(**dataclasses.asdict(self))
        console.say(f"Running {pipeline}.")
        return pipeline


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `loading` parameter by one option for each field of `Loading`.

    A field that the command declares itself keeps that declaration, and is in `loading` as well.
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
