"""Score the variants of a model on labelled sets, and print a Markdown table of S-measure / max F / MAE.

    python tools/ablate.py MODEL SET...

Each image is encoded only once, on the CPU.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from labelled_sets import encode_each, labelled_groups, parse_model_and_sets
from msgspec.structs import replace

import cosodrt
from cosodrt import masks
from cosodrt.evaluation import metrics
from cosodrt.runtime.stages import Stages
from cosodrt.runtime.tensors import Encoded

REFINEMENTS = {
    "Prior × attention (`--no-ranking --no-crf`)": (False, False),
    "With the CRF (`--no-ranking`)": (False, True),
    "With ranking (`--no-crf`)": (True, False),
    "With both (default)": (True, True),
}
"""For each row in the table of a CoEG-Net model, whether it uses ranking and whether it uses the CRF."""


def with_refinement(stages: Stages, ranking: bool, crf: bool) -> Stages:
    """Return stages that share these networks, but have ranking and the CRF switched as given."""
    refinement = replace(stages.method.refinement, use_ranking=ranking, use_crf=crf)
    return Stages(replace(stages.method, refinement=refinement), stages.runners, stages.device)


def decode_in_parts(stages: Stages, encoded: list[Encoded], size: int) -> tuple[np.ndarray, bool]:
    """Cut a group into smaller groups of `size` images. If the last is short, it is filled up from the first.

    Returns:
        Each image's map at the networks' size, and whether any of the smaller groups was ambiguous.
    """
    maps, ambiguous = [], False
    for start in range(0, len(encoded), size):
        part = (encoded * 2)[start : start + min(size, len(encoded))]
        chunks = [(single.descriptors, single.saliency) for single in part]
        axis = stages.fit(chunks.copy) if size > 1 else None
        ambiguous |= axis is not None and bool(axis.ambiguous)
        maps += [stages.decode(single, axis).map for single in part[: len(encoded) - start]]
    return np.concatenate(maps), ambiguous


def variants(stages: Stages) -> Iterator[tuple[str, Stages, int]]:
    """Yield the name, the stages and the group size of each row in the model's table."""
    whole = sys.maxsize
    if stages.method.refinement.use_ranking:
        yield "Prior alone", stages, 1
        yield from ((name, with_refinement(stages, *switches), whole) for name, switches in REFINEMENTS.items())
    else:
        yield from ((f"Groups of {size}", stages, size) for size in (1, 2, 5))
        yield "Whole groups (default)", stages, whole
        yield "Whole groups, `--crf`", with_refinement(stages, False, True), whole


def main(model: str, sets: list[Path]) -> None:
    pipeline = cosodrt.load(model, device="cpu")
    stages = pipeline.stages
    tallies: dict[str, dict[Path, metrics.Tally]] = defaultdict(lambda: defaultdict(metrics.Tally))
    for folder in sets:
        for group in labelled_groups(folder):
            truths = list(map(masks.read_mask, masks.pair_by_stem(group.files, group.mask_folder)))
            encoded = encode_each(pipeline, group.files)
            for name, variant, count in variants(stages):
                downscaled_maps, ambiguous = decode_in_parts(variant, encoded, count)
                maps = stages.device.operations.upscale(downscaled_maps, [truth.shape for truth in truths])
                for scores in map(metrics.score, maps, truths):
                    tallies[name][folder].add(group.name, scores)
            if ambiguous:
                print(f"{folder.name}/{group.name} is ambiguous", file=sys.stderr)
    print(f"| `{model}` | {' | '.join(folder.name for folder in sets)} |\n" + "|---" * (len(sets) + 1) + "|")
    for name, row in tallies.items():
        cells = ("{s:.3f} / {max_f:.3f} / {mae:.3f}".format(**row[folder].overall().summary()) for folder in sets)
        print(f"| {name} | {' | '.join(cells).replace('0.', '.')} |")


if __name__ == "__main__":
    main(*parse_model_and_sets(__doc__))
