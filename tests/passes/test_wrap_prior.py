import numpy as np
import onnx
import pytest

from cosodrt.passes.editing import rewrite
from cosodrt.passes.wrap_prior import WrapPrior
from tests.export.graphs import parse, run

# Saliency is the red channel. The weight is listed as an input too, as old exporters do.
RED = """g (float[n, 3, h, w] user_x, int64[1] user_red) => (float[n, 1, h, w] user_y) <int64[1] user_red = {0}> {
    user_y = Gather <axis = 1> (user_x, user_red)
}"""


@pytest.mark.parametrize("batch", [None, 1])
def test_frames_go_in_and_finite_logits_come_out(batch):
    model = rewrite(parse(RED), WrapPrior(batch, (1, 3), 1e-3))
    onnx.checker.check_model(model, full_check=True)
    ends = [(value.name, value.type.tensor_type.shape.dim[0]) for value in (*model.graph.input, *model.graph.output)]
    assert [(name, length.dim_value or None) for name, length in ends] == [("image", batch), ("prior", batch)]
    image = np.full((1, 1, 3, 3), 99, np.uint8)
    image[..., 0] = 0, 51, 255
    np.testing.assert_allclose(run(model, image=image)[0], np.log([[[1 / 1001, 201 / 801, 1001]]]), rtol=1e-4)
