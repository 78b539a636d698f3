"""One pass on a labelled set where only the group tells which object counts."""

import pytest

import cosodrt
from cosodrt import images, masks
from cosodrt.evaluation import metrics
from tests.backends import require_backend


def scores(pipeline, folder):
    tally = metrics.Tally()
    for group in images.list_folders(folder / "image"):
        files = images.list_images(group)
        truths = masks.pair_by_stem(files, folder / "gt" / group.name)
        for saliency, truth in zip(pipeline.predict(files), truths, strict=True):
            tally.add(group.name, metrics.score(saliency, masks.read_mask(truth)))
    return tally.overall().summary()


@pytest.mark.parametrize(("model", "least"), [("coeg-dino", 0.84), ("coegnet-slim", 0.69)])
def test_s_measure_on_pairs(shared, model, least):
    assert scores(cosodrt.load(model, precision="fp16", detail="off"), shared / "data/pairs-dev")["s"] >= least


def test_sheep_among_horses_get_empty_maps(shared, dino):
    horses, sheep = (images.list_images(shared / "data/pascal-dev/image" / name) for name in ("Horse", "Sheep"))
    empty = dino.predict(horses[:16] + sheep[:4]).empty
    assert not any(empty[:16]) and sum(empty[16:]) >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["coeg-dino", "coegnet-slim"])
@pytest.mark.parametrize("name", ["icoseg-dev", "pascal-dev", "pairs-dev"])
def test_fp16_tensorrt_scores_as_fp32_pytorch(shared, model, name):
    found, expected = (
        scores(cosodrt.load(model, backend=require_backend(backend, "cuda"), device="cuda"), shared / "data" / name)
        for backend in ("tensorrt", "torch")
    )
    assert abs(found["s"] - expected["s"]) <= 0.002 and abs(found["max_f"] - expected["max_f"]) <= 0.002
