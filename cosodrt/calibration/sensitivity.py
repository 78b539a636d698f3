"""Measuring how much a model's outputs change when a single layer is quantised.

The error in the layer's own result is no guide to this. On some photographs, DINOv2 magnifies the error of its first
block twentyfold.
"""

from collections.abc import Mapping

import numpy as np

from cosodrt.bundle.manifest import Network
from cosodrt.calibration.layers import Layer
from cosodrt.calibration.probes import cpu_runner
from cosodrt.calibration.quantiser import Quantiser
from cosodrt.runtime.reference import relative_error
from cosodrt.runtime.stages import Stages
from cosodrt.system import progress


def sensitivities(
    original: Stages, networks: Mapping[str, Network], quantisers: Mapping[str, Quantiser], image: np.ndarray
) -> dict[Layer, float]:
    """Run the model once for each layer, with only that layer quantised.

    Args:
        original: The stages of the model before quantisation.
        networks: The manifest's entry for each network to examine, by name.
        quantisers: The quantiser of each of those networks.
        image: N×H×W×3 uint8 frames of one group. Every run uses the principal axis that the original finds in them.

    Returns:
        The sensitivity of each layer. Squared errors roughly add up over layers, so each layer has a share of each
        output's squared error. Its sensitivity is the sum of its shares over all the outputs.
    """
    encoded = original.encode(image)
    axis = original.fit_batch(encoded) if original.method.grouping else None
    exact = original.by_name(original.decode(encoded, axis))
    outputs = [name for network in networks.values() for name in network.outputs]

    def errors(name: str, layer: Layer) -> list[float]:
        runner = cpu_runner(quantisers[name].model, networks[name], quantisers[name].pass_for([layer]))
        stages = Stages(original.method, original.runners | {name: runner}, original.device)
        found = stages.by_name(stages.decode(stages.encode(image), axis))
        return [np.square(relative_error(found[output], exact[output])).sum() for output in outputs]

    layers = [(name, layer) for name in networks for layer in quantisers[name].layers]
    rows = {layer: errors(name, layer) for name, layer in progress.counted(layers, len(layers), "layers tried")}
    table = np.array(list(rows.values()))
    return dict(zip(rows, (table / (table.sum(0) + 1e-30)).sum(1).tolist(), strict=True))
