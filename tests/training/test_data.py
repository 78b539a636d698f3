"""Tests of pairs, views, cached features and the order of an epoch."""

import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosodrt.errors import InputError
from cosodrt.models import coeg_dino
from cosodrt.models.coeg_dino.backbone import read_backbone
from cosodrt.training import pairs, scenes, views
from cosodrt.training.cache import ArrayCache
from cosodrt.training.features import BackboneFeatures
from cosodrt.training.hardware import Hardware
from cosodrt.training.loop import plan_epoch


@pytest.fixture
def cache(data, tmp_path):
    return ArrayCache(tmp_path, "samples").fill(8, (pair.read((42, 56)) for pair in pairs.find_pairs(*data)))


@pytest.mark.parametrize("form", ["0/1", "1", "RGB", "P"])
def test_masks_mean_the_same_however_they_were_saved(data, form):
    pair = pairs.find_pairs(*data)[1]
    expected, mask = pair.read((40, 40)), Image.open(pair.mask).copy()
    if form in ("0/1", "P"):
        mask = mask.point(lambda value: value // 255)
    if form == "P":
        mask.putpalette([0, 0, 0, 128, 0, 0])
    (mask if form == "0/1" else mask.convert(form)).save(pair.mask)
    assert expected[..., 3].max() == 255
    np.testing.assert_array_equal(pair.read((40, 40)), expected)


def test_subfolders_are_paired_with_subfolders_of_the_same_name(data):
    for folder, name in zip(data, ("0.jpg", "0.png"), strict=True):
        (folder / "cups").mkdir()
        (folder / name).rename(folder / "cups" / name)
    found = pairs.find_pairs(*data)
    assert len(found) == 8
    assert found[-1] == (data[0] / "cups/0.jpg", data[1] / "cups/0.png")


def test_own_sizes_are_kept_up_to_a_limit(data):
    found = pairs.find_pairs(*data)
    assert found[0].read(longest=36).shape == (32, 36, 4)
    batch = next(Hardware.choose("cpu", "fp32").batches(views.NativeViews(found, 0), [[(0, 3)]]))
    assert (batch.image.shape, batch.masks.shape, batch.masks.max()) == ((1, 64, 72, 3), (1, 1, 64, 72), 1)


@pytest.mark.parametrize(("count", "share", "held"), [(8, 0.25, 2), (8, 0.01, 1), (8, 0, 0), (1, 0.9, 0)])
def test_held_out_pairs_are_never_trained_on(data, count, share, held):
    found = pairs.find_pairs(*data)[:count]
    training, validation = pairs.hold_out(found, share)
    assert len(validation) == held
    assert sorted(training + validation) == found


@given(st.integers(1, 200), st.integers(1, 64), st.integers(1, 10))
def test_an_epoch_takes_each_sample_once(count, batch, accumulate):
    batches = [keys for update in plan_epoch(count, batch, accumulate, int, [1]) for keys in update]
    assert sorted(index for keys in batches for _, index in keys) == list(range(count))
    assert max(map(len, batches)) <= min(batch, min(map(len, batches)) + 1)


@given(st.integers(0, 2**32), st.sampled_from([scenes.tiled, scenes.pasted, scenes.close_up]))
def test_masks_follow_their_objects_into_a_composed_view(seed, compose):
    samples = np.zeros((3, 48, 64, 4), np.uint8)
    for index, sample in enumerate(samples):
        sample[10 + index : 30, 8 : 30 + 9 * index, [index, 3]] = 255
    view = compose(samples, np.random.default_rng(seed)).astype(int)
    colours, masks = view[..., :3], view[..., 3:]
    assert view.shape == (48, 64, 6) and masks.any()
    assert not colours[masks == 0].any() and colours[masks == 255].all()
    assert masks.sum(2).max() <= 255 + 3


@given(st.integers(0, 2**32))
def test_a_printed_picture_lies_inside_its_object_and_counts_as_part_of_it(seed):
    samples = np.zeros((3, 48, 64, 4), np.uint8)
    samples[0, 10:38, 14:50, [0, 3]], samples[1, ..., [1, 3]] = 255, 255
    view = scenes.printed(samples, np.random.default_rng(seed))
    picture = view[..., 1] > 0
    assert picture.any() and (view[picture, 3] > 127).all() and not view[..., 4:].any()
    assert (view[..., 0] == 255).sum() > picture.sum() / 2


def test_a_scene_knows_its_samples_and_a_plain_view_the_positions_of_its_tokens(cache):
    views = scenes.SceneViews(cache, 3)
    assert all(views.sample_indices((view, 5))[0] == 5 for view in range(3))
    assert len({tuple(views.sample_indices((view, 5))) for view in range(9)}) > 4
    for index in range(8):
        rows, columns = (views.token_positions(index, (42, 56)) * (42, 56)).astype(int).transpose(2, 0, 1)
        assert np.mean((cache.rows[index][rows, columns, 3] > 127) == (views[0, index][..., 3] > 127)) > 0.97


def test_a_loader_process_gets_the_same_views_without_a_copy_of_the_samples(cache):
    composed = scenes.SceneViews(cache, 0)
    first, sent = composed[0, 1], pickle.dumps(composed)
    assert len(sent) < first.nbytes / 10
    np.testing.assert_array_equal(pickle.loads(sent)[0, 1], first)
    assert not np.array_equal(composed[1, 1], first)


def test_cached_features_are_close_to_fresh_ones(cache):
    hardware, composed = Hardware.choose("cpu", "fp32"), scenes.SceneViews(cache, 0)
    features = BackboneFeatures(read_backbone(coeg_dino.DINOV2_S.download(), (3, 4)), composed, hardware)
    batch = next(hardware.batches(composed, [[(1, 5), (0, 2)]]))
    fresh = features(batch)
    features.fill_cache(2, "dino", lambda *_: nullcontext(lambda _: None))
    for cached, exact in zip(features(batch), fresh, strict=True):
        assert 0 < torch.dist(cached, exact) / exact.norm() < 0.01


def test_a_cache_that_cannot_fit_on_the_disk_is_not_begun(tmp_path):
    with pytest.raises(InputError, match="GB are free"):
        ArrayCache(tmp_path, "features").fill(10**15, iter([np.zeros(9)]))
    assert not list(tmp_path.iterdir())
