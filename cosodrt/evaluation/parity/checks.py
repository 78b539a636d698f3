"""What is compared in each stage, and how far apart a correct bundle may be."""

from dataclasses import dataclass

from cosodrt.manifest import Manifest, Refinement
from cosodrt.runtime.reference import TOLERANCES

STAGES = ("preprocessing", "features", "prior", "principal axis", "refinement", "final map", "metrics")
"""In the order that data flows. The prior weights the PCA, so it comes before the axis."""

OUTPUT_STAGES = {
    "descriptors": "features",
    "context": "features",
    "prior": "prior",
    "probe": "prior",
    "logit": "refinement",
}

_KERNEL_ALLOWANCE = 5e-3  # of a map; on a GPU, a few pixels join another superpixel or lattice cell
_HALF_A_LEVEL = 2e-3  # a GPU enlarges in floats, and OpenCV in fixed point


@dataclass(frozen=True)
class Check:
    stage: str
    name: str
    measure: str
    tolerance: float


RESIZE = Check("preprocessing", "resize", "largest, in levels", 1)
COLOUR_ORDER = Check("preprocessing", "colour order", "error on RGB / on BGR", 1.5)
# FP16 rounds the mean and the scale by up to 2⁻¹¹ each.
FIRST_LAYER = Check("preprocessing", "first layer's input", "relative", 2e-3)
ENLARGING = Check("final map", "enlarging", "largest, in levels", 1)


def output_check(name: str, tolerance: float) -> Check:
    return Check(OUTPUT_STAGES[name], name, "relative", tolerance)


def axis_check(tolerance: float) -> Check:
    return Check("principal axis", "direction", "distance", tolerance)


def checks_for(manifest: Manifest, precision: str, refinement: Refinement, on_gpu: bool) -> dict[str, Check]:
    """The checks whose tolerance follows the precision that runs, by the name of what they compare."""
    allowed = {
        output: TOLERANCES.get(precision, network.tolerance)
        for network in manifest.networks.values()
        for output in network.outputs
    }
    checks = {name: output_check(name, tolerance) for name, tolerance in allowed.items()}
    widest = max(allowed.values())
    maps = widest / 3 + _KERNEL_ALLOWANCE * (on_gpu and (refinement.use_ranking or refinement.use_crf))
    checks["axis"] = axis_check(widest)
    checks["attention"] = Check("principal axis", "attention", "root mean square", widest)
    checks["gate"] = Check("refinement", "gate", "mean, times the prior", maps)
    if refinement.use_crf and not (manifest.grouping and manifest.grouping.decoder == "gate"):
        checks["crf"] = Check("refinement", "map after the CRF", "mean", maps)
    checks["map"] = Check("final map", "map", "mean", maps + _HALF_A_LEVEL * on_gpu)
    if precision in TOLERANCES:
        checks["s"] = Check("metrics", "S", "loss", 0.002)
        checks["max_f"] = Check("metrics", "max F", "loss", 0.002)
    else:
        checks["s"] = Check("metrics", "S", "loss", 0.005)
    return checks
