"""What is compared in each stage, and how far apart a correct bundle may be."""

from dataclasses import dataclass

from cosodrt.bundle.contract import Role
from cosodrt.bundle.manifest import Manifest, Refinement
from cosodrt.runtime.reference import TOLERANCES

STAGES = ("preprocessing", "features", "prior", "principal axis", "refinement", "final map", "metrics")
"""The stages, in the order that data flows. The prior weights the PCA, so it comes before the axis."""

OUTPUT_STAGES = {
    Role.DESCRIPTORS: "features",
    Role.CONTEXT: "features",
    Role.PRIOR: "prior",
    Role.PROBE: "prior",
    Role.LOGIT: "refinement",
}
"""The stage under which a network's output is reported, by its role."""

_FP16_HEAD = 1e-2
"""The tolerance for the logits of a small head in FP16. They err little, and a fault in a late layer may give 2e-2."""
_UNSEEN_IMAGES = 3
"""The factor on a quantised bundle's tolerance. That is for its stored sample; the worst of many images errs more."""
_KERNEL_ALLOWANCE = 5e-3
"""What a map may differ by on a GPU, where a few pixels join another superpixel or cell of the CRF's lattice."""
_HALF_A_LEVEL = 2e-3
"""What a map may differ by on a GPU, which upscales in floats where OpenCV does so in fixed point."""
_OTHER_CROPS = 3
"""The factor on a map's tolerance after a second look, where a small error can move a crop, or add one."""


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


def output_checks(manifest: Manifest, precision: str, scale: float = 1, least: float = 0) -> dict[str, Check]:
    """Return the check of each network output, by its name. Only a quantised bundle states its own tolerance.

    Each tolerance is raised to `least`, and then multiplied by `scale`.
    """
    checks, has_small_head = {}, manifest.sources["weights"].copy is not None
    for network in manifest.networks.values():
        for name, role in network.signature.outputs.items():
            tolerance = TOLERANCES.get(precision, network.tolerance)
            if precision == "fp16" and role in (Role.PRIOR, Role.LOGIT) and has_small_head:
                tolerance = _FP16_HEAD
            checks[name] = Check(OUTPUT_STAGES[role], name, "relative", scale * max(tolerance, least))
    return checks


def axis_check(features: float) -> Check:
    """Return the check of the axis, given the tolerance of the features.

    An eigenvector moves by the features' error divided by the gap to the next eigenvalue. A flipped one is 2 away.
    """
    return Check("principal axis", "direction", "distance", min(3 * features, 1))


@dataclass(frozen=True)
class Checks:
    """The checks whose tolerance depends on the precision that runs."""

    outputs: dict[str, Check]
    """The check of each network output, by its name."""
    axis: Check
    attention: Check
    gate: Check
    crf: Check | None
    """The check of the map at the networks' size, in models that apply the CRF to the map itself."""
    map: Check
    second_look: Check
    metrics: dict[str, Check]
    """The checks of the loss against masks, by the metric's name."""


def checks_for(manifest: Manifest, precision: str, refinement: Refinement, on_gpu: bool) -> Checks:
    is_quantised = precision not in TOLERANCES
    scale = _UNSEEN_IMAGES if is_quantised else 1
    widest = max(TOLERANCES.get(precision, network.tolerance) for network in manifest.networks.values())
    # Without calibration, no image can lie outside the ranges. But the FP32 head reads what the integers gave.
    maps, least = (widest / 3, widest) if manifest.cpu_only and is_quantised else (scale * widest / 3, 0)
    maps += _KERNEL_ALLOWANCE * (on_gpu and (refinement.use_ranking or refinement.use_crf))
    if is_quantised:
        metrics = {"s": Check("metrics", "S", "loss", 0.005)}
    else:
        metrics = {"s": Check("metrics", "S", "loss", 0.002), "max_f": Check("metrics", "max F", "loss", 0.002)}
    refines_map = refinement.use_crf and not manifest.has_gate
    return Checks(
        outputs=output_checks(manifest, precision, scale, least),
        axis=axis_check(widest),
        attention=Check("principal axis", "attention", "root mean square", widest),
        gate=Check("refinement", "gate", "mean, times the prior", maps),
        crf=Check("refinement", "map after the CRF", "mean", maps) if refines_map else None,
        map=Check("final map", "map", "mean", maps + _HALF_A_LEVEL * on_gpu),
        second_look=Check("final map", "second look", "mean", _OTHER_CROPS * maps + _HALF_A_LEVEL * on_gpu),
        metrics=metrics,
    )
