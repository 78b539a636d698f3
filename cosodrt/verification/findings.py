"""What a verification found. Its size does not grow with the number of images."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cosodrt.evaluation.metrics import NAMES
from cosodrt.verification.checks import STAGES, Check

_WORST_MAPS = 6
Table = tuple[list[str], list[list[str]]]


@dataclass
class Result:
    check: Check
    error: float = -math.inf
    """The largest error. It is infinite where a value was not finite."""
    worst: str = ""
    """The image, group or probe that had it."""
    total: float = 0.0
    count: int = 0

    @property
    def passed(self) -> bool:
        return self.error <= self.check.tolerance

    @property
    def mean(self) -> float:
        return self.total / self.count


class Case(NamedTuple):
    """One image's small pictures, for the report."""

    image: np.ndarray
    reference: np.ndarray
    result: np.ndarray
    difference: np.ndarray


def _number(value: float) -> str:
    return "not finite" if math.isinf(value) else f"{value:.2g}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass
class Findings:
    summary: dict[str, object]
    """What ran, as in `Pipeline.summary`."""
    reference: str
    """Where the expected values came from, in words."""
    images: int = 0
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each metric of the reference's maps, and of the result's."""
    _results: dict[tuple[str, str], Result] = field(default_factory=dict)
    _cases: dict[str, tuple[float, Case]] = field(default_factory=dict)

    def add(self, check: Check, error: float, where: str) -> None:
        error = math.inf if math.isnan(error) else float(error)
        result = self._results.setdefault((check.stage, check.name), Result(check))
        result.total, result.count = result.total + error, result.count + 1
        if error > result.error:
            result.error, result.worst = error, where

    def offer(self, image: str, map_error: float, draw: Callable[[], Case]) -> None:
        """Keep the pictures of the worst maps, and of each image that is the worst in a check that failed."""
        if image in self._cases and self._cases[image][0] < map_error:  # Its second look is worse than its first.
            del self._cases[image]
        errors = {name: error for name, (error, _) in self._cases.items()}
        errors.setdefault(image, map_error)
        names = [result.worst for result in self.results if not result.passed and result.worst in errors]
        names += sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST_MAPS]
        self._cases = {name: self._cases.get(name) or (map_error, draw()) for name in dict.fromkeys(names)}

    @property
    def cases(self) -> dict[str, Case]:
        return {name: case for name, (_, case) in self._cases.items()}

    @property
    def results(self) -> list[Result]:
        return sorted(self._results.values(), key=lambda result: STAGES.index(result.check.stage))

    def stages(self) -> dict[str, Result]:
        """Return for each stage the result that is nearest to its tolerance, or furthest past it."""
        by_share = sorted(self.results, key=lambda result: result.error / result.check.tolerance)
        worst = {result.check.stage: result for result in by_share}
        return {stage: worst[stage] for stage in STAGES if stage in worst}

    @property
    def divergence(self) -> Result | None:
        """The worst result of the first stage that fails, or None if all pass."""
        return next((result for result in self.stages().values() if not result.passed), None)

    @property
    def worst_image(self) -> str | None:
        """The image with the earliest failed check or, if all pass, the image whose map differs most."""
        return next(iter(self._cases), None)

    def verdict(self) -> str:
        worst = f"The worst image is {self.worst_image}."
        if (first := self.divergence) is None:
            return f"Passed: every stage is within its tolerance. {worst}"
        check = first.check
        error = f"{_number(first.error)}, and {_number(check.tolerance)} is allowed"
        if math.isinf(first.error):
            error = "not finite, as after an overflow"
        return (
            f"Failed: the first stage that diverges is {check.stage}. "
            f"The error in '{check.name}', for {first.worst}, is {error}. {worst}"
        )

    def stage_table(self) -> Table:
        return ["Stage", "Compared", "Measure", "Error", "Tolerance", "Result", "Worst"], [
            [
                *(result.check.stage, result.check.name, result.check.measure),
                *(_number(result.error), _number(result.check.tolerance), "pass" if result.passed else "FAIL"),
                result.worst,
            ]
            for result in self.results
        ]

    def metric_table(self) -> Table:
        return ["Metric", "Reference", "Result", "Change"], [
            [NAMES[name], f"{before:.4f}", f"{after:.4f}", f"{after - before:+.5f}"]
            for name, (before, after) in self.metrics.items()
        ]

    def as_json(self) -> dict[str, Any]:
        """Return the findings for `verify --json`. An error that is not finite becomes null."""

        def judged(result: Result) -> dict[str, object]:
            error, tolerance = _finite(result.error), result.check.tolerance
            return {"error": error, "tolerance": tolerance, "passed": result.passed, "worst": result.worst}

        def checks(stage: str) -> list[dict[str, object]]:
            return [
                {"name": one.check.name, "measure": one.check.measure, **judged(one), "mean": _finite(one.mean)}
                for one in self.results
                if one.check.stage == stage
            ]

        first = self.divergence
        return {
            **self.summary,
            "reference": self.reference,
            "images": self.images,
            "passed": first is None,
            "first_diverging_stage": first and first.check.stage,
            "worst_image": self.worst_image,
            "stages": [{"stage": name, **judged(one), "checks": checks(name)} for name, one in self.stages().items()],
            "metrics": {
                name: {"reference": before, "result": after, "change": after - before}
                for name, (before, after) in self.metrics.items()
            },
            "notes": self.notes,
        }
