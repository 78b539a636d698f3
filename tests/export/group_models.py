"""A small group model as one ONNX file, and frames for it."""

import numpy as np
import onnx

# Its maps are the red channel's mean over the group, so any padding or splitting shows. Its names are those that the
# runtime gives to its own tensors.
PEER = """peer (float[n, 3, 32, 48] image) => (float[n, 1, 32, 48] prior, float[n, 32, 48] green)
        <int64[1] first = {0}, int64 second = {1}> {
    red = Gather <axis = 1> (image, first)
    mean = ReduceMean <axes = [0]> (red)
    shape = Shape (red)
    prior = Expand (mean, shape)
    green = Gather <axis = 1> (image, second)
}"""


def saved(model, path):
    del model.opset_import[1:]
    onnx.save(model, path)
    return path


def frames_of(reds):
    return [np.full((32, 48, 3), (red, 7, 0), np.uint8) for red in reds]
