"""Score how well a state finds its object again, at each level of detail.

    python tools/score_states.py scenes SCENES PHOTOS --pattern "fg1-[0-3].*"
    python tools/score_states.py video SET

A set is a folder with image/<group>/ and gt/<group>/.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from labelled_sets import labelled_groups

import cosodrt
from cosodrt import images, masks
from cosodrt.cli.console import print_table
from cosodrt.runtime.detail.tracking import Tracker

_FALSE_ALARM_PIXELS = 400
app = typer.Typer(help=__doc__, add_completion=False)
Levels = Annotated[str, typer.Option(help="The levels of detail, separated by commas.")]


def iou(saliency: np.ndarray, truth: np.ndarray) -> float:
    found, wanted = saliency > 127, truth > masks.FOREGROUND_ABOVE
    return (found & wanted).sum() / union if (union := (found | wanted).sum()) else 1.0


@app.command()
def scenes(
    scenes: Path, photos: Path, pattern: str = "*", model: str = "coeg-dino", detail: Levels = "off,auto,high"
) -> None:
    """Fit each group's object on its files in the set PHOTOS that match the pattern, and find it in the set SCENES."""
    rows = []
    for level in detail.split(","):
        pipeline, found, false_alarms = cosodrt.load(model, detail=level), [], []
        for group in labelled_groups(scenes):
            state = pipeline.fit(sorted((photos / "image" / group.name).glob(pattern)))
            truths = map(masks.read_mask, masks.pair_by_stem(group.files, group.mask_folder))
            for saliency, truth in zip(pipeline.predict(group.files, state=state), truths, strict=True):
                if truth.any():
                    found.append(iou(saliency, truth) > 0.5)
                else:
                    false_alarms.append(np.count_nonzero(saliency > 127) > _FALSE_ALARM_PIXELS)
        rows.append([level, *(f"{sum(flags)} of {len(flags)}" for flags in (found, false_alarms))])
    print_table(["detail", "found, with an IoU over 0.5", "false alarms"], rows)


@app.command()
def video(sequences: Path, model: str = "coeg-dino", detail: Levels = "auto", independent: bool = False) -> None:
    """Fit on each sequence's first frame and mask, follow the object as `stream` does, and print the mean IoU."""
    groups, rows = labelled_groups(sequences), []
    for level in detail.split(","):
        pipeline, means = cosodrt.load(model, detail=level), []
        for group in groups:
            files = group.files
            truths = masks.pair_by_stem(files, group.mask_folder)
            state = pipeline.fit(files[:1], masks=truths[:1])
            tracker, scores = None if independent else Tracker([state.individual]), []
            for file, truth in zip(files, truths, strict=True):
                (found,) = pipeline.iter_predict([images.read_photo(file).pixels], state=state, tracker=tracker)
                scores.append(iou(found.map, masks.read_mask(truth)))
            means.append(np.mean(scores[1:]))
        rows.append([level, *(f"{value:.3f}" for value in (np.mean(means), *means))])
    print_table(["detail", "mean", *(group.name for group in groups)], rows)


if __name__ == "__main__":
    app()
