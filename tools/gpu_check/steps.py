"""The steps of the check, with the most basic first."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_check import CHECKOUT
from gpu_check.workspace import Workspace

Command = Sequence[object]
_DEFAULT = "coeg-dino"
_SAMPLE = CHECKOUT / "cosodrt" / "sample"
_KERNEL_TESTS = [f"tests/runtime/test_{name}.py" for name in ("kernels", "small_fit", "pca", "transfers", "graphs")]
# The models that come without weights are checked with synthetic ones in their authors' formats.
_CHECKPOINTS = {"coegnet": "egnet_vgg", "egnet": "egnet_vgg", "sacnet": "sacnet_101"}
_MODELS = (_DEFAULT, "coegnet-slim", *_CHECKPOINTS)


@dataclass(frozen=True)
class Step:
    name: str
    commands: Sequence[Command]
    """They run one after another, and the first that fails ends the step."""
    seconds: int = 300
    first_pass: bool = False
    after: tuple[str, ...] = ()
    """Steps that make what this one reads. They are run too, unless they have passed already."""
    alone: bool = False
    """Whether it measures time, so that nothing else may run beside it."""
    site: str | None = None
    """An archive of the kit whose packages only this step uses."""
    needs_gpu: bool = False
    """Whether a rehearsal on the CPU leaves it out."""


def _cosodrt(*arguments: object) -> Command:
    return sys.executable, "-m", "cosodrt", *arguments


def _pytest(*arguments: object) -> Command:
    return sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=240", *arguments


def _kernel_steps(space: Workspace) -> Iterator[Step]:
    selection = ("-k", "emulated") if space.device == "cpu" else ("-m", "gpu")
    tests = _pytest(*selection, *_KERNEL_TESTS)
    yield Step("kernels", [tests], first_pass=True)
    for tool in ("memcheck", "racecheck"):
        # The tests provoke some of the API's errors on purpose.
        sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"
        yield Step(f"kernels-{tool}", [(*sanitizer, *tests)], first_pass=True, needs_gpu=True)


def _test_steps(space: Workspace) -> Iterator[Step]:
    """Together these run all of `pytest -m gpu`. Each takes the tests that match it and no earlier keyword."""
    keywords = {name: name for name in ("pycuda", "onnxruntime", "training", "sacnet")}
    keywords |= {"coegnet-slim": "slim", "egnet": "egnet", _DEFAULT: "gpu"}
    rehearsal = ("--collect-only", "-qq") if space.device == "cpu" else ()
    steps, taken = [], []
    for name, keyword in keywords.items():
        selection = " and not ".join([keyword, *taken])
        ignored = (f"--ignore={path}" for path in _KERNEL_TESTS)
        commands = [_pytest("-m", "gpu", "-k", selection, *ignored, *rehearsal)]
        if name == "pycuda" and not rehearsal and (sources := sorted(space.kit.glob("core/pycuda/*"))):
            install = "install", "--no-index", "--no-deps", "--no-build-isolation", "-t", space.kit / name / "site"
            commands.insert(0, (sys.executable, "-m", "pip", *install, *sources))
        site = name if name in ("pycuda", "onnxruntime") else None
        steps.append(Step(f"tests-{name}", commands, 420, first_pass=name == _DEFAULT, site=site))
        taken.append(keyword)
    return reversed(steps)


def _bundle(space: Workspace, model: str, precision: str) -> Path:
    return space.built / f"{model}-{precision}"


def _verify_steps(space: Workspace) -> Iterator[Step]:
    # With a GPU, the back end and the device are named, so that no step can pass on the CPU unnoticed.
    backend = "onnxruntime" if space.device == "cpu" else "tensorrt"
    options = _SAMPLE / "cups", "--gt", _SAMPLE / "masks", "--backend", backend, "--device", space.device
    for name in dict.fromkeys(_CHECKPOINTS.values()):
        maker = space.reference / "golden" / "make_checkpoint.py"
        yield Step(f"weights-{name}", [(sys.executable, maker, name, 0, space.built / name)])
    for model in _MODELS:
        checkpoint = _CHECKPOINTS.get(model)
        weights = ("--weights", space.built / checkpoint) if checkpoint else ()
        for precision in ("fp16", "fp32", *(() if checkpoint else ("int8", "fp8"))):
            name, bundle = f"{model}-{precision}", _bundle(space, model, precision)
            if precision in ("fp16", "fp32"):
                make = _cosodrt("export", model, *weights, "--precision", precision, "-o", bundle)
                after = (f"weights-{checkpoint}",) if checkpoint else ()
            else:
                source = _bundle(space, model, "fp16")
                make = _cosodrt("calibrate", source, _SAMPLE / "cups", "--precision", precision, "-o", bundle)
                after = (f"export-{model}-fp16",)
            yield Step(f"export-{name}", [make], after=after)
            first_pass = model == _DEFAULT and precision in ("fp16", "fp32")
            yield Step(f"verify-{name}", [_cosodrt("verify", bundle, *options)], 420, first_pass, (f"export-{name}",))


def _bench_steps(space: Workspace) -> Iterator[Step]:
    on_gpu = space.device != "cpu"
    photos = space.reference / "data" / "pascal-dev" / "image" / "Horse"
    common = (
        *("--backend", "tensorrt" if on_gpu else "onnxruntime", "--device", space.device, "--seconds", 1),
        *(("--images", photos) if photos.is_dir() else ()),
    )
    fastest = "--spans", "device" if on_gpu else "host"
    cases = {
        _DEFAULT: [
            ("--groups", "2,20", "--frames", "256,375x500", "--detail", "off"),
            ("--frames", "375x500,1080x1920", "--detail", "auto,high", *fastest, "--no-baseline"),
            ("--groups", "2,5,11,20", "--in-turn", *fastest, "--no-baseline"),
            ("--groups", "1", "--with-state", *fastest, "--no-baseline"),
        ],
        "coegnet-slim": [fastest],
        "coegnet": [fastest],
        "sacnet": [("--groups", "1,20", "--frames", 400, "--no-crf", *fastest)],
    }
    for model, runs in cases.items():
        commands = [_cosodrt("bench", _bundle(space, model, "fp16"), *common, *options) for options in runs]
        yield Step(f"bench-{model}", commands, 300, model == _DEFAULT, (f"export-{model}-fp16",), alone=True)


def all_steps(space: Workspace) -> list[Step]:
    doctor = Step("doctor", [_cosodrt("doctor")], 120, first_pass=True)
    steps = [doctor, *_kernel_steps(space), *_test_steps(space), *_verify_steps(space), *_bench_steps(space)]
    return [step for step in steps if space.device != "cpu" or not step.needs_gpu]
