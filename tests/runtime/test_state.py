"""A group state that does not fit its model is refused in words."""

import numpy as np
import pytest
from msgspec.structs import replace

from cosodrt import GroupState, sample
from cosodrt.errors import InputError


@pytest.mark.parametrize("length", [0, 100, 1000])
def test_an_axis_of_the_wrong_length(cli, tiny, tiny_bundle, cups, tmp_path, length):
    axis = np.eye(1, length, dtype="<f4").tobytes()
    replace(tiny.fit(cups), direction=axis).save(state := tmp_path / "state.json")
    run = cli("predict", sample.IMAGES, "-o", tmp_path / "maps", "--state", state, "--model", tiny_bundle.folder)
    assert run.returncode == 1 and f"its axis has {length} values, and coeg-dino needs" in run.stderr
    assert not list(tmp_path.glob("maps/*.png"))


@pytest.mark.parametrize("length", [1, 100])
def test_a_pipeline_refuses_a_wrong_length_before_and_after_a_good_state(tiny, cups, length):
    good = tiny.fit(cups)
    expected = tiny.predict(cups[:1], state=good)[0]
    bad, fresh = replace(good, direction=np.eye(1, length, dtype="<f4").tobytes()), tiny.with_stages(tiny.stages)
    for _ in range(2):
        with pytest.raises(InputError, match=f"its axis has {length} values"):
            fresh.predict(cups[:1], state=bad)
        np.testing.assert_array_equal(fresh.predict(cups[:1], state=good)[0], expected)


def test_a_centre_that_is_missing_or_not_finite(slim, cups, tmp_path):
    state = slim.fit(cups[:2])
    with pytest.raises(InputError, match="lacks the centre"):
        slim.predict(cups[:1], state=replace(state, centre=None))
    replace(state, centre=np.full(512, np.nan, "<f4").tobytes()).save(tmp_path / "state.json")
    with pytest.raises(InputError, match="centre is not finite"):
        GroupState.load(tmp_path / "state.json")
