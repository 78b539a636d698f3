"""How much each layer alone harms a model's outputs when it is quantised.

A layer's own error is no guide: DINOv2 magnifies that of its first block twentyfold on some photographs.
"""

from collections.abc import Mapping

import numpy as np

from cosodrt.bundle.manifest import Network
from cosodrt.calibration.layers import Layer
from cosodrt.calibration.probes import cpu_runner
from cosodrt.calibration.qdq import Pairs
from cosodrt.runtime.reference import relative_error
from cosodrt.runtime.stages import Stages
from cosodrt.system import progress


def harms(
    original: Stages, networks: Mapping[str, Network], pairs: Mapping[str, Pairs], image: np.ndarray
) -> dict[Layer, float]:
    """Each layer's share of an output's squared error, which about adds up over layers, summed over the outputs.

    The frames are one group, and keep the original's axis.
    """
    encoded = original.encode(image)
    axis = original.fit_batch(encoded) if original.method.grouping else None
    exact = original.by_name(original.decode(encoded, axis))
    outputs = [name for network in networks.values() for name in network.outputs]

    def errors(name: str, layer: Layer) -> list[float]:
        runner = cpu_runner(pairs[name].splice([layer]), networks[name])
        stages = Stages(original.method, original.runners | {name: runner}, original.device)
        found = stages.by_name(stages.decode(stages.encode(image), axis))
        return [np.square(relative_error(found[output], exact[output])).sum() for output in outputs]

    layers = [(name, layer) for name in networks for layer in pairs[name].layers]
    rows = {layer: errors(name, layer) for name, layer in progress.counted(layers, len(layers), "layers tried")}
    table = np.array(list(rows.values()))
    return dict(zip(rows, (table / (table.sum(0) + 1e-30)).sum(1).tolist(), strict=True))
