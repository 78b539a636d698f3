"""Q/DQ pairs in the form that TensorRT fuses: symmetric, on a layer's input and weights, never on its bias or output.

ONNX Runtime's quantiser makes INT8 pairs for the layers alone, once. They are then given the graph's types, and
spliced in for any choice of layers. Its own FP8 scales follow the standard deviation and so clip a transformer's
outliers; FP8 therefore takes the INT8 ranges.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from cosodrt.calibration.layers import Layer
from cosodrt.export.half import with_graph

LowPrecision = Literal["int8", "fp8"]
_FORMATS = {"int8": (TensorProto.INT8, 127), "fp8": (TensorProto.FLOAT8E4M3FN, 448)}
_FAINTEST = 1 / 256


def _floored(peaks: np.ndarray) -> np.ndarray:
    """A channel that calibration never saw active must not be amplified without bound."""
    return np.maximum(peaks / (peaks.max() or 1), _FAINTEST)


def smoothing(peaks: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """A factor for each input channel that leaves inputs and weights equally uneven (SmoothQuant, α = ½)."""
    rows = np.abs(np.concatenate(weights, 1).astype(np.float32)).max(1)
    return np.sqrt(_floored(rows) / _floored(peaks)).astype(weights[0].dtype)


def round_up(scales: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Small scales are coarse in FP16. Rounded down they would clip, and TensorRT refuses a zero."""
    rounded = np.maximum(scales, np.finfo(np.float16).smallest_subnormal).astype(kind)
    return np.where(rounded < scales, np.nextafter(rounded, kind.type(np.inf)), rounded)


def rebuild(
    model: onnx.ModelProto, nodes: Sequence[NodeProto], weights: Sequence[TensorProto], outputs: Sequence[str] = ()
) -> onnx.ModelProto:
    """A copy of `model` with these nodes in place of its own, and with more weights and FP32 outputs."""
    old = model.graph
    ends = [*old.output, *(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs)]
    return with_graph(model, helper.make_graph(nodes, old.name, old.input, ends, [*old.initializer, *weights]))


def _int8_pairs(
    model: onnx.ModelProto, nodes: Sequence[NodeProto], weights: Mapping[str, np.ndarray], peaks: Mapping[str, float]
) -> onnx.GraphProto:
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in peaks]
    tensors = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    alone = with_graph(model, helper.make_graph(nodes, "layers", inputs, [], tensors))
    add_infer_metadata(alone)  # its types are all given
    quantiser = QDQQuantizer(
        alone,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range={
            name: TensorData(lowest=np.array(-peak, np.float32), highest=np.array(peak, np.float32))
            for name, peak in peaks.items()
        },
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=["Conv", "MatMul"],
        extra_options={
            "ActivationSymmetric": True,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "MatMul"],
            "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
        },
    )
    return quantiser.quantize_model().graph


class Pairs:
    """The Q/DQ nodes for all of a graph's layers."""

    def __init__(
        self,
        model: onnx.ModelProto,
        layers: Sequence[Layer],
        peaks: Mapping[Layer, np.ndarray],
        precision: LowPrecision,
    ) -> None:
        """`peaks` are the largest magnitudes of each layer's input: by channel for a product, else of all."""
        self.model, self.layers = model, layers
        self._makers: dict[str, NodeProto] = {}
        self._weights: dict[str, TensorProto] = {}
        self._inputs: dict[int, Sequence[str]] = {}
        if not layers:
            return
        nodes, weights, ranges = [], {}, {}
        for layer in layers:
            source, factors = layer.input, np.ones(1, np.float32)
            if layer.is_product and precision == "int8":
                source, factors = self._smooth(layer, peaks[layer])
            weight = f"{layer.node.output[0]}.weight"
            weights[weight] = layer.weight / factors[:, None]
            ranges[source] = float((peaks[layer] * factors).max())
            nodes.append(helper.make_node(layer.node.op_type, [source, weight], layer.node.output, str(layer.index)))
        self._adopt(_int8_pairs(model, nodes, weights, ranges), precision)

    def _smooth(self, layer: Layer, peaks: np.ndarray) -> tuple[str, np.ndarray]:
        """Products of one input share their factors, so that TensorRT can still merge them."""
        result, name = f"{layer.input}.smoothed", f"{layer.input}.smoothing"
        if result not in self._makers:
            shared = [other.weight for other in self.layers if other.is_product and other.input == layer.input]
            self._weights[name] = numpy_helper.from_array(smoothing(peaks, shared), name)
            self._makers[result] = helper.make_node("Mul", [layer.input, name], [result], result)
        return result, numpy_helper.to_array(self._weights[name]).astype(np.float32)

    def _adopt(self, graph: onnx.GraphProto, precision: LowPrecision) -> None:
        (stored, largest), kind = _FORMATS[precision], self.layers[0].weight.dtype
        pairs = [node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
        scales, zeros = ({node.input[place] for node in pairs} for place in (1, 2))
        self._makers |= {node.output[0]: node for node in pairs}
        self._inputs = {int(node.name): node.input for node in graph.node if node.output[0] not in self._makers}
        for tensor in graph.initializer:
            name, values = tensor.name, numpy_helper.to_array(tensor)
            if name in zeros:
                self._weights[name] = TensorProto(
                    name=name, data_type=stored, dims=tensor.dims, raw_data=bytes(values.size)
                )
            else:
                values = round_up(values * (127 / largest), kind) if name in scales else values.astype(kind)
                self._weights[name] = numpy_helper.from_array(values, name)

    def _supply(self, names: Sequence[str], made: set[str]) -> Iterator[NodeProto]:
        """The nodes that lead to these tensors, in order, less those that are in the graph already."""
        for name in names:
            if name in self._makers and name not in made:
                made.add(name)
                yield from self._supply(self._makers[name].input, made)
                yield self._makers[name]

    def splice(self, chosen: Collection[Layer]) -> onnx.ModelProto:
        """A copy of the graph in which the chosen layers, and nothing else, read quantised tensors."""
        places, nodes, made = {layer.index for layer in chosen}, list[NodeProto](), set[str]()
        for index, node in enumerate(self.model.graph.node):
            if index not in places:
                nodes.append(node)
                continue
            twin = helper.make_node(node.op_type, [*self._inputs[index], *node.input[2:]], node.output, node.name)
            twin.attribute.extend(node.attribute)
            nodes += [*self._supply(self._inputs[index], made), twin]
        read = {name for node in nodes for name in node.input}
        model = rebuild(self.model, nodes, [weight for name, weight in self._weights.items() if name in read])
        replaced = {layer.node.input[1] for layer in chosen} - read
        for place, weight in reversed(list(enumerate(model.graph.initializer))):
            if weight.name in replaced:
                del model.graph.initializer[place]
        return model
