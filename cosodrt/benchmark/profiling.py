"""Where a pipeline's time goes. Each part waits for the device, so the parts add up to more than a plain call."""

import collections
import time
from collections.abc import Callable, Collection
from typing import Any

from cosodrt.runtime.pipeline import Pipeline, predict_quietly
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.targets import States

_OPERATIONS = {
    "downscale": "downscale",
    "fit": "pca",
    "superpixels": "superpixels",
    "pool": "ranking",
    "solve": "ranking",
    "crf": "crf",
}


class _Replacing:
    """Stands in for an object, with some of its attributes replaced."""

    def __init__(self, original: object, **replaced: object) -> None:
        self.__dict__.update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def breakdown(
    pipeline: Pipeline, frames: Collection[object], runs: int, state: States | None = None
) -> dict[str, float]:
    """Return the mean milliseconds in each network and step. `other` is all between them, such as tracing edges."""
    stages, seconds = pipeline.stages, collections.defaultdict[str, float](float)

    def timed(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            stages.device.wait()
            start = time.perf_counter()
            result = function(*arguments)
            stages.device.wait()
            seconds[label] += time.perf_counter() - start
            return result

        return run

    operations = {name: timed(label, getattr(stages.device.operations, name)) for name, label in _OPERATIONS.items()}
    device: Any = _Replacing(
        stages.device,
        operations=_Replacing(stages.device.operations, **operations),
        deliver=timed("upscale", stages.device.deliver),
    )
    runners: Any = {name: _Replacing(runner, run=timed(name, runner.run)) for name, runner in stages.runners.items()}
    twin = pipeline.with_stages(Stages(stages.method, runners, device))
    for _ in range(runs):
        timed("other", predict_quietly)(twin, frames, state)
    seconds["other"] -= sum(value for label, value in seconds.items() if label != "other")
    return {label: 1000 * value / runs for label, value in seconds.items()}
