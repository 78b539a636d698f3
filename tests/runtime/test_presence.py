import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cosodrt import results
from cosodrt.runtime import presence
from cosodrt.runtime.delivery import Delivery, FirstPass
from cosodrt.runtime.frames import Frame
from cosodrt.runtime.targets import Target


@given(st.integers(1, 7), st.integers(100, 255), st.tuples(st.integers(1, 300), st.integers(1, 300)), st.floats(0, 1))
def test_empty_box_and_presence_agree_at_any_size(tiny, side, level, size, closeness):
    small = np.zeros((1, *tiny.size), np.uint8)
    small[0, 20 : 20 + side, 30 : 30 + side] = level
    rows = np.float32([[1], [presence.evidence_of(np, small)], [closeness], [0]])
    delivery = Delivery(tiny.stages, 1, "off")
    (found,) = delivery.start([Frame(0, size, None)], [FirstPass(Target(None), small, None, rows)], None)()
    assert found.empty == (results.box(found.map) is None) == (found.presence < 0.5)


def test_a_small_sure_object_counts_but_neither_a_faint_one_nor_a_speck():
    saliency = np.zeros((1080, 1920), np.uint8)
    saliency[900, 1800:1811] = 255
    assert results.box(saliency) is None
    saliency[100:150, 200:260] = 150
    assert results.box(saliency) is None
    saliency[100:150, 200:260] = 250
    assert results.box(saliency) == (200, 100, 260, 150)
    saliency[300:1000, 500:1400] = 255
    assert [found.area for found in results.objects(saliency)] == [630_000, 3000]
