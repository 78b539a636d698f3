"""Compare bundles with FP32 PyTorch on each back end and labelled set, and print the results as a Markdown table.

    python tools/parity_table.py BUNDLE... --set DIR [--set DIR] [--on onnxruntime:cpu] [--on tensorrt:cuda]

A set holds image/<group>/ and gt/<group>/. Bundles of the same model and weights share one run of PyTorch.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cosodrt.batch.groups import find_groups
from cosodrt.bundle.folder import Bundle, open_bundle
from cosodrt.io import cache
from cosodrt.io.ownership import Claim
from cosodrt.verification import recording, verification

HEADER = (
    *("Model", "Precision", "Back end", "Set", "Features", "Axis", "Map, mean", "Map, worst"),
    *("S", "Δ S", "Δ max F", "Δ MAE", "Result"),
)


def measure(bundles: Sequence[Bundle], folder: Path, targets: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Verify each bundle on each BACKEND:DEVICE target, and yield what `verify --json` prints plus the set's name."""
    groups = find_groups([folder / "image"])
    masks = verification.find_masks(groups, folder / "gt")
    with tempfile.TemporaryDirectory(dir=cache.folder("spill")) as scratch:
        for bundle in bundles:
            method = verification.method_of(bundle)
            saved = Path(scratch) / str(hash(recording.identity(method)))
            if not saved.exists():
                recording.save(
                    verification.recorder(bundle, method)(groups, lambda _: None), method, saved, Claim.of([folder])
                )
            for target in targets:
                backend, _, device = target.partition(":")
                pipeline = verification.load_subject(bundle, backend=backend, device=device or "auto")
                findings = verification.verify_recording(bundle, pipeline, recording.load(saved, method), masks)
                yield findings.as_json() | {"set": folder.name}


def cells(found: dict[str, Any]) -> list[str]:
    """Return the table's row for one result of `measure`."""
    checks = {check["name"]: check for stage in found["stages"] for check in stage["checks"]}

    def error(name: str, statistic: str = "error") -> str:
        if name not in checks:
            return ""
        return "not finite" if checks[name][statistic] is None else f"{checks[name][statistic]:.1e}"

    return [
        *(f"`{found['model']}`", found["precision"].split()[0].upper(), f"{found['backend']}, {found['device']}"),
        *(found["set"], error("descriptors"), error("direction"), error("map", "mean"), error("map")),
        f"{found['metrics']['s']['result']:.4f}",
        *(f"{round(found['metrics'][name]['change'], 5) + 0.0:+.5f}" for name in ("s", "max_f", "mae")),
        "pass" if found["passed"] else f"fails at {found['first_diverging_stage']}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE")
    parser.add_argument("--set", action="append", required=True, type=Path, dest="sets", metavar="DIR")
    parser.add_argument("--on", action="append", metavar="BACKEND:DEVICE", help="default: auto:auto")
    parser.add_argument("--details", action="store_true", help="also print every check, as JSON on stderr")
    arguments = parser.parse_args()
    bundles = [open_bundle(folder) for folder in arguments.bundles]
    print("|", " | ".join(HEADER), "|\n" + "|---" * len(HEADER) + "|")
    for folder in arguments.sets:
        for found in measure(bundles, folder, arguments.on or ["auto:auto"]):
            print("|", " | ".join(cells(found)), "|", flush=True)
            if arguments.details:
                print(json.dumps(found), file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
