import numpy as np

from cosodrt.evaluation.curves import draw_curves
from cosodrt.evaluation.metrics import score


def test_each_method_has_both_curves_and_its_name_as_typed():
    saliency = np.arange(256, dtype=np.uint8).reshape(16, 16)
    methods = {"_old": score(saliency, saliency > 99), r"$\x$": score(saliency, saliency > 199)}
    figure = draw_curves(methods)
    figure.draw_without_rendering()
    for scores, pr, f in zip(methods.values(), *(axes.lines for axes in figure.axes), strict=True):
        np.testing.assert_array_equal(pr.get_data(), [scores.recall, scores.precision])
        np.testing.assert_array_equal(f.get_data(), [range(256), scores.f])
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["_old (max F 1.000)", r"$\x$ (max F 1.000)"]
