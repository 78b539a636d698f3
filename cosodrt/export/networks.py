"""The steps from an FP32 graph to a checked network of a bundle. They need no PyTorch."""

from collections.abc import Mapping

import numpy as np
import onnx

from cosodrt.bundle.contract import Signature, roles_of
from cosodrt.bundle.manifest import File, Network, TensorSpec


def describe_network(
    model: onnx.ModelProto, signature: Signature, file: File, reference: Mapping[str, np.ndarray], tolerance: float
) -> Network:
    """Return a graph's entry for the manifest. The tensors in `reference` give the shapes."""
    roles = roles_of([signature])

    def spec(value: onnx.ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        shape = (tensor.shape.dim[0].dim_value or -1, *reference[value.name].shape[1:])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return TensorSpec(shape, dtype, roles[value.name])  # type: ignore[arg-type]

    inputs, outputs = ({value.name: spec(value) for value in side} for side in (model.graph.input, model.graph.output))
    return Network(file, signature.stage, inputs, outputs, tolerance)
