"""Turning a user's ONNX saliency model into a bundle's saliency network."""

import onnx

from cosodrt.errors import WeightsError, first_line
from cosodrt.models.coegnet.onnx_prior import OnnxPrior
from cosodrt.models.onnx_file import EPSILON
from cosodrt.passes.conventions import OPSET
from cosodrt.passes.editing import rewrite
from cosodrt.passes.rename import Prefix
from cosodrt.passes.tensor_types import ForgetTypes
from cosodrt.passes.wrap_prior import WrapPrior


def convert(prior: OnnxPrior) -> onnx.ModelProto:
    """Return the user's model at the bundle's opset, with names that cannot clash with those that `wrap` adds."""
    try:
        converted = onnx.version_converter.convert_version(prior.model, OPSET)
    except Exception as error:  # The converter's C++ assertions arrive as several types.
        raise WeightsError(
            f"{prior.path} cannot be converted to opset {OPSET} ({first_line(error)}). Export it with opset {OPSET}."
        ) from error
    return rewrite(converted, Prefix("user/"))


def wrap(model: onnx.ModelProto, prior: OnnxPrior) -> onnx.ModelProto:
    """Make a converted model take the runtime's uint8 frames and give logits.

    Args:
        model: The result of `convert`, in FP32 or after `to_half`. It does not change.
        prior: The user's model, which gives the batch and the size.

    Returns:
        A copy with the input `image` and the output `prior`. The steps that were added compute in FP32.
    """
    return rewrite(model, WrapPrior(prior.batch, prior.size, EPSILON), ForgetTypes())
