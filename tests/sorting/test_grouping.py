from collections import Counter

import numpy as np
import pytest

from cosodrt import images, sorting
from cosodrt.errors import InputError
from cosodrt.runtime.devices.cpu import CpuDevice
from cosodrt.runtime.predictions import Observer
from cosodrt.runtime.tensors import Encoded
from cosodrt.sorting.grouping import sort_encoded
from tests.sorting.synthetic import around, directions, pictures


def sort_copies(order):
    """Sort made-up pictures, of which 0 to 3 show one class, and 4 and 5 are unrelated. A repeat is an exact copy."""
    random = np.random.default_rng(0)
    objects = np.concatenate([around(random, directions(random, 1), 4, 0.7), directions(random, 2)])
    descriptors, saliency = (array[order] for array in pictures(random, objects))
    image = np.uint8(order).reshape(-1, 1, 1, 1)
    encoded = Encoded(image=image, finite=None, context={}, descriptors=descriptors, saliency=saliency)
    result = sort_encoded([(range(len(order)), encoded)], CpuDevice())
    return result.groups, result.strays


def test_copies_go_with_their_original_and_make_no_group_of_their_own():
    assert sort_copies([4, 0, 1, 4, 2, 3, 0, 4, 5]) == ([[1, 2, 4, 5, 6]], [0, 3, 7, 8])


def test_copies_of_one_picture_alone_are_one_group():
    assert sort_copies([4, 4, 4]) == ([[0, 1, 2]], [])


def test_each_readable_frame_has_a_place_and_an_embedding(tiny, cups, tmp_path):
    skipped = []
    frames = [cups[0][..., ::-1], tmp_path / "absent.jpg", cups[1][..., ::-1]]
    result = sorting.group(tiny, frames, channel_order="bgr", observer=Observer(skip=skipped.append))
    assert len(skipped) == 1
    assert result.indices == sorted(sum(result.groups, result.strays)) == [0, 2]
    cosines = result.embeddings @ sorting.group(tiny, cups[:2]).embeddings.T
    np.testing.assert_allclose(cosines.diagonal(), 1, atol=1e-4)
    assert cosines[0, 1] < 0.99


def test_no_frames_are_refused(tiny):
    with pytest.raises(InputError, match="no readable frames"):
        sorting.group(tiny, [])


def test_another_model_is_refused(tiny, cups, monkeypatch):
    monkeypatch.setattr(tiny, "model", "egnet")
    with pytest.raises(InputError, match="The model is egnet; expected coeg-dino"):
        sorting.group(tiny, cups)


def test_cats_sheep_buses_and_bottles_each_get_a_group(dino, shared):
    classes = ["Bottle", "Bus", "Cat", "Sheep"]
    files = [file for name in classes for file in images.list_images(shared / "data/pascal-dev/image" / name)[:8]]
    groups = [Counter(files[i].parent.name for i in group) for group in sorting.group(dino, files).groups]
    names, counts = zip(*(group.most_common(1)[0] for group in groups), strict=True)
    assert sorted(names) == classes
    assert sum(counts) >= 0.75 * len(files)
