from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.batch.groups import Group
from cosodrt.calibration.calibrator import fewest_kept
from cosodrt.calibration.loss import compare
from cosodrt.calibration.sampling import count, split
from cosodrt.evaluation.metrics import score


def groups_of(sizes):
    return [Group(str(i), tuple(Path(f"{i}/{j}.jpg") for j in range(size))) for i, size in enumerate(sizes)]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30).filter(lambda s: sum(s) >= 4), st.integers(4, 120))
def test_a_split_never_mixes_groups_nor_shares_an_image_unless_it_says_so(sizes, most):
    chosen = split(groups_of(sizes), most)
    batches = chosen.ranges + chosen.checks if chosen.held_out else chosen.ranges
    assert len({path for batch in batches for path in batch}) == count(batches) == min(sum(sizes), most)
    assert all(len({path.parent for path in batch}) == 1 for batch in batches)
    assert min(count(chosen.ranges), count(chosen.checks)) >= 4
    assert chosen.held_out or count(batches) < 18
    assert chosen == split(groups_of(sizes), most)


def test_a_large_group_does_not_crowd_out_the_others():
    chosen = split(groups_of([6000, 6, 6, 6]), 96)
    assert len({batch[0].parent for batch in chosen.ranges + chosen.checks}) == 4
    assert (count(chosen.ranges), count(chosen.checks)) == (66, 30)


@given(st.integers(1, 200), st.integers(0, 200), st.integers(0, 200))
def test_the_search_ends_on_its_first_measured_pass_though_keeping_more_may_fail(layers, needed, failing):
    tried = []
    passes = set(range(needed, layers + 1)) - {failing}
    kept = fewest_kept(layers, lambda number: tried.append(number) or number in passes)
    assert len(tried) <= 8
    assert passes & set(tried) == {kept} - {None}
    assert all(0 < gap < layers / 8 + 1 for gap in np.diff([*tried, *[layers] * (kept is None)]))
    assert (tried[0], tried[-1] < layers) == (0, True)


def test_the_loss_sees_a_missed_and_an_invented_object_but_not_faint_noise():
    empty = np.zeros((20, 20), np.uint8)
    square, faint = empty.copy(), empty.copy()
    square[5:15, 5:15], faint[5:15, 5:15] = 255, 1
    assert compare(square, square) == (0, 0)
    assert compare(empty, square).s > 0.5
    assert compare(square, empty) == pytest.approx((0.25, 0.25))
    assert compare(faint, empty).s < 0.001


def test_the_loss_covers_a_doubtful_object_whichever_way_the_truth_lies():
    original = np.zeros((20, 20), np.uint8)
    original[2:8, 2:8], original[12:18, 12:18] = 255, 140
    found = np.where(original == 140, 115, original).astype(np.uint8)
    changes = [abs(score(found, truth).s - score(original, truth).s) for truth in (original == 255, original > 0)]
    assert changes[0] != changes[1]
    assert compare(found, original).s >= max(changes)
