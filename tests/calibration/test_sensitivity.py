import onnx

from cosodrt.calibration.layers import find_layers
from cosodrt.calibration.probes import Probe
from cosodrt.calibration.qdq import Pairs
from cosodrt.calibration.sensitivity import harms


def test_a_layer_whose_small_error_is_magnified_does_more_harm(dino_bundle, dino, cups):
    """These two layers' own outputs are off by about as much."""
    network, stages = dino_bundle.network("encoder"), dino.stages
    model = onnx.load(dino_bundle.path(network.file))
    layers = [layer for layer in find_layers(model, True) if layer.name.endswith(("blocks.0.fc1", "blocks.7.fc1"))]
    image, probe = stages.device.operations.downscale(cups[:2], dino.size), Probe(model, layers, network)
    probe.run({"image": image})
    found = harms(stages, {"encoder": network}, {"encoder": Pairs(model, layers, probe.peaks(), "int8")}, image)
    assert found[layers[0]] > 4 * found[layers[1]] > 0
