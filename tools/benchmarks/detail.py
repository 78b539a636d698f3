"""Compares the levels of detail on a labelled set: their time and scores, and the cost of several objects."""

import functools
from pathlib import Path

import numpy as np
from labelled_sets import LabelledGroup, labelled_groups

import cosodrt
from benchmarks.measuring import BenchmarkError, seconds_of
from cosodrt import masks
from cosodrt.cli.console import print_table
from cosodrt.evaluation import metrics
from cosodrt.runtime.pipeline import Pipeline, predict_quietly

_MOST_AUTO, _MOST_THREE_OBJECTS = 1.6, 1.4


def _timed_and_scored(pipeline: Pipeline, group: LabelledGroup, tally: metrics.Tally) -> float:
    found = []
    seconds = seconds_of(lambda: found.extend(predict_quietly(pipeline, group.files)))
    for prediction, truth in zip(found, masks.pair_by_stem(group.files, group.mask_folder), strict=True):
        tally.add(group.name, metrics.score(prediction.map, masks.read_mask(truth)))
    return seconds


def _three_against_one(pipeline: Pipeline, groups: list[LabelledGroup]) -> float:
    """Return the time for three objects in the first three groups' files, as a multiple of the time for one."""
    states = {group.name: pipeline.fit(group.files[:4]) for group in groups[:3]}
    calls = [functools.partial(predict_quietly, pipeline, state=given) for given in (states, states[groups[0].name])]
    three, one = np.sum([[seconds_of(call, group.files) for call in calls] for group in groups[:3]], 0)
    return three / one


def run(model: str, labelled_set: Path, levels: list[str], device: str, size: str | None, check: bool) -> None:
    groups = labelled_groups(labelled_set)
    pipelines = {level: cosodrt.load(model, device=device, size=size, detail=level) for level in ("off", *levels)}
    tallies, seconds = {level: metrics.Tally() for level in pipelines}, dict.fromkeys(pipelines, 0.0)
    print(pipelines["off"])
    for pipeline in pipelines.values():
        predict_quietly(pipeline, groups[0].files[:2])
    for group in groups:  # The levels take turns, so that a change in the machine's load affects them all alike.
        for level, pipeline in pipelines.items():
            seconds[level] += _timed_and_scored(pipeline, group, tallies[level])
    count, rows = sum(len(group.files) for group in groups), []
    for level, tally in tallies.items():
        scores = tally.overall().summary()
        cost = f"{1000 * seconds[level] / count:.0f}", f"{seconds[level] / seconds['off']:.2f}"
        rows.append([level, *cost, *(f"{scores[name]:.4f}" for name in ("s", "max_f", "mae", "boundary_iou"))])
    print_table(["detail", "ms an image", "times off", "S", "max F", "MAE", "Boundary IoU"], rows)
    several = _three_against_one(pipelines["off"], groups)
    print(f"In one pass, {min(3, len(groups))} objects take {several:.2f} times as long as one.")
    if check and (seconds.get("auto", 0) > _MOST_AUTO * seconds["off"] or several > _MOST_THREE_OBJECTS):
        raise BenchmarkError(
            f"The targets are {_MOST_AUTO} times for auto, and {_MOST_THREE_OBJECTS} for three objects."
        )
