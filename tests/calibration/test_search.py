from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.batch.groups import Group
from cosodrt.calibration.calibrator import fewest_excluded
from cosodrt.calibration.loss import compare
from cosodrt.calibration.sampling import count_images, split
from cosodrt.evaluation.metrics import score


def groups_of(sizes):
    return [Group(str(i), tuple(Path(f"{i}/{j}.jpg") for j in range(size))) for i, size in enumerate(sizes)]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30).filter(lambda s: sum(s) >= 4), st.integers(4, 120))
def test_a_split_never_mixes_groups_nor_shares_an_image_unless_it_says_so(sizes, max_images):
    chosen = split(groups_of(sizes), max_images)
    subgroups = chosen.calibration + chosen.validation if chosen.held_out else chosen.calibration
    assert (
        len({path for subgroup in subgroups for path in subgroup})
        == count_images(subgroups)
        == min(sum(sizes), max_images)
    )
    assert all(len({path.parent for path in subgroup}) == 1 for subgroup in subgroups)
    assert min(count_images(chosen.calibration), count_images(chosen.validation)) >= 4
    assert chosen.held_out or count_images(subgroups) < 18
    assert chosen == split(groups_of(sizes), max_images)


def test_a_large_group_does_not_crowd_out_the_others():
    chosen = split(groups_of([6000, 6, 6, 6]), 96)
    assert len({subgroup[0].parent for subgroup in chosen.calibration + chosen.validation}) == 4
    assert (count_images(chosen.calibration), count_images(chosen.validation)) == (66, 30)


@given(st.integers(1, 200), st.integers(0, 200), st.integers(0, 200))
def test_the_search_ends_on_the_first_acceptable_trial_though_a_later_one_may_fail(layers, needed, failing):
    tried = []
    acceptable = set(range(needed, layers + 1)) - {failing}
    excluded = fewest_excluded(layers, lambda number: tried.append(number) or number in acceptable)
    assert len(tried) <= 8
    assert acceptable & set(tried) == {excluded} - {None}
    assert all(0 < gap < layers / 8 + 1 for gap in np.diff([*tried, *[layers] * (excluded is None)]))
    assert (tried[0], tried[-1] < layers) == (0, True)


def test_the_loss_sees_a_missed_and_an_invented_object_but_not_faint_noise():
    empty = np.zeros((20, 20), np.uint8)
    square, faint = empty.copy(), empty.copy()
    square[5:15, 5:15], faint[5:15, 5:15] = 255, 1
    assert compare(square, square) == (0, 0)
    assert compare(empty, square).s > 0.5
    assert compare(square, empty) == pytest.approx((0.25, 0.25))
    assert compare(faint, empty).s < 0.001


def test_the_loss_covers_an_uncertain_object_whether_or_not_the_true_mask_has_it():
    original = np.zeros((20, 20), np.uint8)
    original[2:8, 2:8], original[12:18, 12:18] = 255, 140
    found = np.where(original == 140, 115, original).astype(np.uint8)
    changes = [abs(score(found, truth).s - score(original, truth).s) for truth in (original == 255, original > 0)]
    assert changes[0] != changes[1]
    assert compare(found, original).s >= max(changes)
