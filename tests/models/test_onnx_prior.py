"""A user's ONNX prior must judge each image alone."""

import onnx
import pytest
import torch

from cosodrt.errors import WeightsError
from cosodrt.models.coegnet.onnx_prior import OnnxPrior

SIZE = (32, 32)
# Each of these turns `red`, which is N×1×H×W, into `saliency`.
MIXING = {
    "mean of the batch": "mean = ReduceMean <axes = [0, 2, 3]> (red) d = Sub (red, mean) saliency = Sigmoid (d)",
    "softmax over the batch": "saliency = Softmax <axis = 0> (red)",
    "peak of the batch, where every photograph saturates": """
        gain = Constant <value = float {8}> () steep = Mul (red, gain) soft = Tanh (steep) peak = ReduceMax (soft)
        tiny = Constant <value = float {1e-6}> () most = Add (peak, tiny) saliency = Div (soft, most)""",
}
ALONE = "mean = ReduceMean <axes = [2, 3]> (red) d = Sub (red, mean) saliency = Sigmoid (d)"


def prior(folder, body, batch="N"):
    text = f"""<ir_version: 7, opset_import: ["" : 13]>
        mine (float[{batch}, 3, H, W] image) => (float[{batch}, 1, H, W] saliency) {{
            red, green, blue = Split <axis = 1> (image)
            {body}
        }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "mine.onnx")
    return folder / "mine.onnx"


@pytest.mark.parametrize("kind", MIXING)
def test_a_prior_that_mixes_a_batch_is_refused(tmp_path, kind):
    with pytest.raises(WeightsError, match=r"mine\.onnx mixes the images of a batch.*N fixed at 1"):
        OnnxPrior(prior(tmp_path, MIXING[kind]), SIZE, SIZE)


def test_a_prior_that_only_claims_to_take_batches_is_refused(tmp_path):
    with pytest.raises(WeightsError, match=r"gives shape \[1, 1, 32, 32\] for an input of shape \[4,"):
        OnnxPrior(prior(tmp_path, "saliency = ReduceMean <axes = [0]> (red)"), SIZE, SIZE)


@pytest.mark.parametrize(("body", "batch"), [(ALONE, "N"), (MIXING["mean of the batch"], 1)])
def test_statistics_of_one_image_are_fine(tmp_path, body, batch):
    frames = torch.randint(256, (2, *SIZE, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    red = frames[..., 0] / 255
    logits = OnnxPrior(prior(tmp_path, body, batch), SIZE, SIZE)(frames)
    torch.testing.assert_close(logits, red - red.mean((1, 2), keepdim=True), atol=1e-4, rtol=0)
