import numpy as np
import pytest

from cosodrt.models.coeg_dino.folding import WIDTH
from cosodrt.sorting.regions import find_regions
from tests.runtime.emulation.cupy import CuPy
from tests.sorting.synthetic import directions, pictures


@pytest.fixture
def scenes():
    """Three pictures with two objects and three backgrounds, so that there is one look for each region."""
    random = np.random.default_rng(0)
    descriptors, saliency = pictures(random, directions(random, 3), directions(random, 3))
    descriptors[:, 3, :2, :WIDTH] = directions(random, 2)
    return descriptors, saliency


def test_each_object_is_a_region_with_its_share_of_the_saliency(scenes):
    descriptors, saliency = scenes
    regions = find_regions(np, descriptors, saliency)
    np.testing.assert_allclose(regions.sizes, [[8, 4, 0.02, 0.01, 0.01]] * 3, rtol=1e-5)
    np.testing.assert_allclose(regions.descriptors[:, :2], descriptors[:, [1, 0], 0], atol=1e-6)


def test_a_shared_class_makes_embeddings_more_alike_unless_it_is_unknown(scenes):
    def cosine(probabilities):
        scenes[0][..., WIDTH:] = probabilities
        regions = find_regions(np, *scenes)
        first, second, _ = regions.embed(regions.sizes)
        return first @ second

    assert cosine([0.1, 0, 0]) == pytest.approx(cosine([0, 0, 0]))
    assert cosine([0, 0.1, 0]) > cosine([0.1, 0, 0]) + 0.15


def test_descriptors_without_classes_or_saliency_give_unit_embeddings(scenes):
    regions = find_regions(np, scenes[0][..., :WIDTH], 0 * scenes[1])
    np.testing.assert_allclose(np.linalg.norm(regions.embed(regions.sizes), axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("library", ["emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_a_gpu_finds_the_same_regions(scenes, library):
    xp = CuPy() if library == "emulated" else pytest.importorskip("cupy")
    for found, expected in zip(find_regions(xp, *map(xp.asarray, scenes)), find_regions(np, *scenes), strict=True):
        np.testing.assert_allclose(found.get()[:, :2], expected[:, :2], atol=1e-5)
