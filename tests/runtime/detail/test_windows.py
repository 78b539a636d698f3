import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.runtime.detail import windows
from cosodrt.runtime.detail.windows import Window

sizes = st.tuples(st.integers(1, 3000), st.integers(1, 3000))


@given(sizes, st.data())
def test_a_window_around_a_box_holds_it_and_stays_in_the_frame(frame, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in frame)
    box = Window(top, left, data.draw(st.integers(top + 1, frame[0])), data.draw(st.integers(left + 1, frame[1])))
    window = windows.around(box, 1.5, 40, frame)
    assert window.holds(box)
    assert Window.whole(frame).holds(window)


@given(sizes, st.integers(150, 900))
def test_tiles_cover_the_frame(frame, side):
    covered = np.zeros(frame, bool)
    for tile in windows.tiles(frame, (side, side)):
        assert tile.size == (min(side, frame[0]), min(side, frame[1]))
        covered[tile.slices] = True
    assert covered.all()


@given(sizes, sizes)
def test_a_rescaled_pixel_is_never_empty_or_outside(old, new):
    corner = Window(old[0] - 1, old[1] - 1, *old).rescaled(old, new)
    assert corner.area > 0
    assert Window.whole(new).holds(corner)
