"""Choosing the scales that quantise a network's layers.

Quantisation is symmetric, and maps the largest magnitude of a tensor to the largest 8-bit value, so that nothing seen
during calibration is clipped. A transformer's outliers carry much of its signal.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from cosodrt.calibration.layers import Layer
from cosodrt.passes.insert_qdq import InsertQdq, LayerQuantisation

LowPrecision = Literal["int8", "fp8"]
_DTYPES = {"int8": ir.DataType.INT8, "fp8": ir.DataType.FLOAT8E4M3FN}
_LARGEST_VALUES = {"int8": 127, "fp8": 448}
_SMALLEST_SHARE = 1 / 256
"""A channel counts as at least this share of the largest one, so that a silent channel is not amplified without end."""


def _relative(magnitudes: np.ndarray) -> np.ndarray:
    return np.maximum(magnitudes / (magnitudes.max() or 1), _SMALLEST_SHARE)


def smoothing_factors(ranges: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Compute factors that leave a matrix product's input and weights equally uneven (SmoothQuant with α = ½).

    Args:
        ranges: The largest magnitude of each input channel.
        weights: The matrices of all the products that read this input, with a row for each input channel.

    Returns:
        A factor for each channel, in the type of the weights. It multiplies the input and divides the weights.
    """
    rows = np.abs(np.concatenate(weights, 1).astype(np.float32)).max(1)
    return np.sqrt(_relative(rows) / _relative(ranges)).astype(weights[0].dtype)


def round_up(scales: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `scales` as `dtype`, each rounded up and above zero.

    Small scales are coarse in FP16. One that was rounded down would clip, and TensorRT refuses a scale of zero.
    """
    rounded = np.maximum(scales, np.finfo(np.float16).smallest_subnormal).astype(dtype)
    return np.where(rounded < scales, np.nextafter(rounded, dtype.type(np.inf)), rounded)


def _scales(magnitudes: np.ndarray, precision: LowPrecision, dtype: np.dtype) -> np.ndarray:
    """Return the scales that map `magnitudes` to the largest 8-bit value. A magnitude of zero gets INT8's scale 1."""
    largest = _LARGEST_VALUES["int8"]
    int8_scales = np.where(magnitudes > 0, magnitudes / np.float32(largest), np.float32(1))
    return round_up(int8_scales * np.float32(largest / _LARGEST_VALUES[precision]), dtype)


class Quantiser:
    """Holds the scales of all the layers of one network, so that any selection of them can be quantised quickly.

    Args:
        model: The network, which does not change.
        ranges: The range of each layer's input. A matrix product has one for each channel.
        precision: The 8-bit type.
    """

    def __init__(self, model: ir.Model, ranges: Mapping[Layer, np.ndarray], precision: LowPrecision) -> None:
        self.model, self.layers, self._precision = model, list(ranges), precision
        self._quantisations = {layer: self._quantise(layer, ranges[layer]) for layer in self.layers}

    def _quantise(self, layer: Layer, ranges: np.ndarray) -> LayerQuantisation:
        weight, smoothing = layer.weight.numpy(), None
        dtype = weight.dtype
        if layer.is_matmul and self._precision == "int8":
            # Products of one input share their factors, so that TensorRT can still merge them.
            siblings = [other.weight.numpy() for other in self.layers if other.is_matmul and other.input == layer.input]
            smoothing = smoothing_factors(ranges, siblings)
            factors = smoothing.astype(np.float32)
            weight, ranges = weight / factors[:, None], ranges * factors
        channel_ranges = np.abs(weight.astype(np.float32, copy=False)).max(0 if layer.is_matmul else (1, 2, 3))
        return LayerQuantisation(
            smoothing=smoothing,
            input_scale=_scales(ranges.max(), self._precision, dtype),
            weight=weight.astype(dtype, copy=False),
            weight_scales=_scales(channel_ranges, self._precision, dtype),
        )

    def pass_for(self, layers: Collection[Layer]) -> InsertQdq:
        """Return the pass that quantises these layers of `model`, and no others."""
        return InsertQdq({layer.output: self._quantisations[layer] for layer in layers}, _DTYPES[self._precision])
