from cosodrt.calibration.layers import find_layers
from cosodrt.calibration.probes import Probe
from cosodrt.calibration.quantiser import Quantiser
from cosodrt.calibration.sensitivity import sensitivities
from cosodrt.passes.editing import read


def test_a_layer_whose_small_error_is_magnified_is_more_sensitive(dino_bundle, dino, cups):
    """Quantisation changes the results of these two layers by about as much, but not the network's outputs."""
    network, stages = dino_bundle.network("encoder"), dino.stages
    model = read(dino_bundle.path(network.file).read_bytes())
    layers = [layer for layer in find_layers(model, True) if layer.name.endswith(("blocks.0.fc1", "blocks.7.fc1"))]
    image, probe = stages.device.operations.downscale(cups[:2], dino.size), Probe(model, layers, network)
    probe.run({"image": image})
    found = sensitivities(stages, {"encoder": network}, {"encoder": Quantiser(model, probe.ranges(), "int8")}, image)
    assert found[layers[0]] > 4 * found[layers[1]] > 0
