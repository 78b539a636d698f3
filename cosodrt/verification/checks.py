"""What is compared in each stage, and how far apart a correct bundle may be."""

from dataclasses import dataclass

from cosodrt.bundle.manifest import Manifest, Refinement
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

_HALF_HEAD = 1e-2  # the bundled heads' logits err little in FP16, and a fault in a late layer can give only 2e-2
_UNSEEN = 3  # a quantised bundle's tolerance is for its stored sample, and the worst of many images errs more
_KERNEL_ALLOWANCE = 5e-3  # of a map; on a GPU, a few pixels join another superpixel or lattice cell
_HALF_A_LEVEL = 2e-3  # a GPU upscales in floats, and OpenCV in fixed point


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
UPSCALING = Check("final map", "upscaling", "largest, in levels", 1)
# The same kernels run on both sides. Only the order in which ranking and the CRF add up floats can differ.
GRAPH = Check("final map", "CUDA graph", "mean", 1e-5)


def output_checks(manifest: Manifest, precision: str, scale: float = 1) -> dict[str, Check]:
    """For each output of the networks. Only a quantised bundle says for itself what it may lose."""
    checks = {}
    for network in manifest.networks.values():
        for name in network.outputs:
            stage, tolerance = OUTPUT_STAGES[name], TOLERANCES.get(precision, network.tolerance)
            if precision == "fp16" and name in ("prior", "logit") and manifest.sources["weights"].copy:
                tolerance = _HALF_HEAD
            checks[name] = Check(stage, name, "relative", scale * tolerance)
    return checks


def axis_check(features: float) -> Check:
    """An eigenvector moves by the features' error over the gap to the next eigenvalue. A flipped one is 2 away."""
    return Check("principal axis", "direction", "distance", min(3 * features, 1))


def checks_for(manifest: Manifest, precision: str, refinement: Refinement, on_gpu: bool) -> dict[str, Check]:
    """The checks whose tolerance follows the precision that runs, by the name of what they compare."""
    scale = 1 if precision in TOLERANCES else _UNSEEN
    checks = output_checks(manifest, precision, scale)
    widest = max(TOLERANCES.get(precision, network.tolerance) for network in manifest.networks.values())
    maps = scale * widest / 3 + _KERNEL_ALLOWANCE * (on_gpu and (refinement.use_ranking or refinement.use_crf))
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
