"""Score a model's variants on labelled groups, encoding each image once. Prints Markdown tables.

Usage: python tools/ablate.py MODEL SET...
A SET holds image/<group>/ and gt/<group>/. Cells are S-measure / max F / MAE.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

import cosodrt
from cosodrt import images, masks
from cosodrt.calibration.sampling import frames
from cosodrt.evaluation import metrics
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.tensors import Encoded

STEPS = {
    "Prior × attention (`--no-ranking --no-crf`)": (False, False),
    "With the CRF (`--no-ranking`)": (False, True),
    "With ranking (`--no-crf`)": (True, False),
    "With both (default)": (True, True),
}


def switched(stages: Stages, ranking: bool, crf: bool) -> Stages:
    refinement = replace(stages.method.refinement, use_ranking=ranking, use_crf=crf)
    return Stages(replace(stages.method, refinement=refinement), stages.runners, stages.device)


def decode(stages: Stages, singles: list[Encoded], size: int) -> tuple[np.ndarray, bool]:
    """Each image's map when the group is cut into runs of `size`; a last, short run borrows from the first."""
    maps, ambiguous = [], False
    for start in range(0, len(singles), size):
        run = (singles * 2)[start : start + min(size, len(singles))]
        chunks = [(single.descriptors, single.saliency) for single in run]
        axis = stages.fit(chunks.copy) if size > 1 else None
        ambiguous |= axis is not None and bool(axis.ambiguous)
        maps += [stages.decode(single, axis).map for single in run[: len(singles) - start]]
    return np.concatenate(maps), ambiguous


def variants(stages: Stages) -> Iterator[tuple[str, Stages, int]]:
    whole = sys.maxsize
    if stages.method.refinement.use_ranking:
        yield "Prior alone", stages, 1
        yield from ((name, switched(stages, *switches), whole) for name, switches in STEPS.items())
    else:
        yield from ((f"Groups of {size}", stages, size) for size in (1, 2, 5))
        yield "Whole groups (default)", stages, whole
        yield "Whole groups, `--crf`", switched(stages, False, True), whole


def main(model: str, sets: list[Path]) -> None:
    stages = cosodrt.load(model, device="cpu").stages
    tallies: dict[str, dict[Path, metrics.Tally]] = defaultdict(lambda: defaultdict(metrics.Tally))
    for folder in sets:
        for group in images.list_folders(folder / "image"):
            files = images.list_images(group)
            truths = list(map(masks.read_mask, masks.pair_by_stem(files, folder / "gt" / group.name)))
            singles = [stages.encode(frame[None]) for frame in frames(files, stages.method.size)]
            for name, variant, count in variants(stages):
                small, ambiguous = decode(variant, singles, count)
                maps = stages.device.operations.upscale(small, [truth.shape for truth in truths])
                for scores in map(metrics.score, maps, truths):
                    tallies[name][folder].add(group.name, scores)
            if ambiguous:
                print(f"{folder.name}/{group.name} is ambiguous", file=sys.stderr)
    print(f"| `{model}` | {' | '.join(folder.name for folder in sets)} |\n" + "|---" * (len(sets) + 1) + "|")
    for name, row in tallies.items():
        cells = ("{s:.3f} / {max_f:.3f} / {mae:.3f}".format(**row[folder].overall().summary()) for folder in sets)
        print(f"| {name} | {' | '.join(cells).replace('0.', '.')} |")


if __name__ == "__main__":
    main(sys.argv[1], list(map(Path, sys.argv[2:])))
