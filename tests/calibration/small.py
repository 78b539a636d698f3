"""A bundle small enough to calibrate in a moment, with one layer that is very sensitive to quantisation."""

import numpy as np
from onnx import TensorProto, helper

from cosodrt import images, sample
from cosodrt.bundle.contract import Role, Stage
from cosodrt.bundle.folder import draft_bundle
from cosodrt.bundle.manifest import Manifest, Network, Refinement, TensorSpec, WeightsFile
from cosodrt.export.half import to_half
from cosodrt.runtime.devices.cpu import downscale_frame
from tests.export.graphs import make_model, run

SIZE = (32, 32)


def small_graph(sensitive=True):
    """Build a saliency network with three layers that can be quantised: a, b and c.

    If `sensitive`, one channel of b's input is a large constant. b ignores it, but it sets b's range.
    """
    rng = np.random.default_rng(0)
    weights, nodes, source = {"white": np.float32(255), "grey": np.float32(0.5)}, [], "x"
    for name, (outputs, inputs) in {"stem": (16, 3), "a": (16, 16), "b": (16, 16), "c": (16, 16)}.items():
        weights[f"{name}.weight"] = rng.normal(0, (2 / 9 / inputs) ** 0.5, (outputs, inputs, 3, 3)).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(outputs, np.float32)
        nodes += [
            helper.make_node("Conv", [source, f"{name}.weight", f"{name}.bias"], [f"{name}.sum"], pads=[1] * 4),
            helper.make_node("Relu", [f"{name}.sum"], [name]),
        ]
        source = name
    weights["b.weight"][:, 0] = 0
    weights["a.weight"][0], weights["a.bias"][0] = 0, 300 if sensitive else 0
    weights["score"] = rng.normal(0, 4, (1, 16, 1, 1)).astype(np.float32)
    weights["axis"] = np.array([1], np.int64)
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], perm=(0, 3, 1, 2)),
        helper.make_node("Div", ["planes", "white"], ["unit"]),
        helper.make_node("Sub", ["unit", "grey"], ["x"]),
        *nodes,
        helper.make_node("Add", ["c", "stem"], ["joined"]),
        helper.make_node("Conv", ["joined", "score"], ["scores"]),
        helper.make_node("Squeeze", ["scores", "axis"], ["prior"]),
    ]
    ends = {"image": np.zeros((1, *SIZE, 3), np.uint8)}, {"prior": np.zeros((1, *SIZE), np.float32)}
    return make_model(nodes, *ends, {name: np.asarray(values) for name, values in weights.items()})


def small_bundle(folder, model, precision="fp16"):
    image = downscale_frame(images.read_photo(sample.IMAGES / "cat.jpg").pixels, SIZE)[None]
    with draft_bundle(folder) as draft:
        reference = draft.add_reference({"image": image, "prior": run(model, image=image)[0]})
        network = Network(
            draft.add("saliency.onnx", (to_half(model) if precision == "fp16" else model).SerializeToString()),
            Stage.ENCODE,
            {"image": TensorSpec(image.shape, "uint8", Role.IMAGE)},
            {"prior": TensorSpec((1, *SIZE), "float32", Role.PRIOR)},
            0.03,
        )
        draft.finish(
            Manifest(
                model="egnet",
                size=SIZE,
                grouping=None,
                refinement=Refinement(),
                sources={"weights": WeightsFile("small", "0" * 64)},
                precision=precision,
                networks={"saliency": network},
                reference=reference,
            )
        )
    return folder
