import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.bundle.manifest import Grouping
from cosodrt.images import opencv
from cosodrt.models.registry import MODELS
from cosodrt.runtime import pca
from cosodrt.runtime.arrays import resample, unit_length

seeds = st.integers(0, 2**31)
PLAIN = Grouping("head", centre=False, rounds=0, consensus=0)


def with_spectrum(seed, eigenvalues):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(eigenvalues),) * 2))[0]
    return ((basis * eigenvalues) @ basis.T).astype(np.float32)


def group(seed, objects, width=32):
    """Images of 4×4 cells. Each lists its objects; an object fills one row, and noise fills the rest."""
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(width, width)))[0]
    descriptors = rng.normal(size=(len(objects), 4, 4, width)) * 0.05
    saliency = np.full((len(objects), 4, 4), 0.001)
    for index, present in enumerate(objects):
        for row, kind in enumerate(present):
            descriptors[index, row] += directions[kind]
            saliency[index, row] = 1
    return unit_length(np, descriptors).astype(np.float32), saliency.astype(np.float32), directions


def fit(descriptors, saliency, settings, chunk=1000):
    starts = range(0, len(descriptors), chunk)
    return pca.fit(np, lambda: [(descriptors[i : i + chunk], saliency[i : i + chunk]) for i in starts], settings)


@given(seeds, st.sampled_from([0, 0.5, 0.9, 0.99, 0.999]), st.sampled_from([1e-12, 1, 1e12]))
def test_first_eigenvector_is_eighs(seed, ratio, scale):
    matrix = with_spectrum(seed, scale * np.r_[1, ratio * np.linspace(1, 0, 47)])
    expected = np.linalg.eigh(matrix.astype(np.float64))[1][:, -1]
    expected *= np.sign(expected[np.abs(expected).argmax()])
    assert np.abs(pca.first_eigenvector(np, matrix) - expected).max() < 1e-3


@pytest.mark.parametrize("ties", [2, 512])
def test_a_tie_gives_a_vector_of_the_tied_space(ties):
    matrix = with_spectrum(0, np.r_[np.ones(ties), np.linspace(0.9, 0, 512 - ties)])
    found = pca.first_eigenvector(np, matrix)
    assert np.linalg.norm(found) == pytest.approx(1, abs=1e-5)
    assert np.abs(matrix @ found - found).max() < 1e-5


@given(seeds)
def test_no_rounds_is_the_weighted_pca(seed):
    descriptors, saliency, _ = group(seed, [(0, 1), (0, 2), (0,), (3, 0)])
    weights = (saliency / saliency.sum((1, 2), keepdims=True)).reshape(-1, 1).astype(np.float64)
    rows = descriptors.reshape(-1, 32)
    expected = np.linalg.eigh((rows * weights).T @ rows)[1][:, -1]
    expected *= np.sign((rows * weights).sum(0) @ expected)
    assert np.abs(fit(descriptors, saliency, PLAIN).direction - expected).max() < 1e-5


@given(seeds, st.integers(1, 7), st.booleans())
def test_order_and_chunks_do_not_matter(seed, chunk, centre):
    descriptors, saliency, directions = group(seed, [(0, 1), (2, 0), (0,), (0, 3), (4, 0), (5,), (0, 6)])
    settings, order = Grouping("gate", centre, 3, 2), np.random.default_rng(seed).permutation(7)
    whole, shuffled = fit(descriptors, saliency, settings), fit(descriptors[order], saliency[order], settings, chunk)
    assert np.abs(whole.direction - shuffled.direction).max() < 1e-5
    assert whole.direction @ directions[0] > 0.9
    assert whole.direction.dtype == np.float32


@pytest.mark.parametrize(
    ("objects", "ambiguous"),
    [
        ([(0,)] * 4 + [(1,)] * 4, True),
        ([(0, 1)] * 8, True),
        ([(0,)] * 6 + [(1,)] * 2, False),
        ([(0, other) for other in range(1, 9)], False),
    ],
)
@pytest.mark.parametrize("centre", [False, True])
def test_two_equally_common_objects_are_ambiguous(objects, ambiguous, centre):
    descriptors, saliency, _ = group(0, objects)
    assert fit(descriptors, saliency, Grouping("gate", centre, 1, 1)).ambiguous == ambiguous


def two_kinds(counts):
    """Objects so alike that the axis lies between them, and neither loses to the second component."""
    descriptors, saliency, directions = group(0, [(1,)] * counts[0] + [(2,)] * counts[1])
    descriptors[:, 0] += directions[0]
    return unit_length(np, descriptors), saliency


@pytest.mark.parametrize(("counts", "ambiguous"), [((4, 4), True), ((4, 3), True), ((6, 2), False), ((1, 1), False)])
def test_a_blend_of_two_objects_is_ambiguous(counts, ambiguous):
    assert fit(*two_kinds(counts), MODELS["coeg-dino"].grouping).ambiguous == ambiguous


def test_a_varied_object_in_every_image_beats_look_alikes_in_a_few():
    descriptors, saliency, directions = group(0, [(0, 1), (0, 1), (0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (0, 6)])
    descriptors[:, 0] = unit_length(np, descriptors[:, 0] + 1.8 * directions[10:18, None])
    assert fit(descriptors, saliency, PLAIN).direction @ directions[1] > 0.9
    assert fit(descriptors, saliency, MODELS["coeg-dino"].grouping).direction @ directions[0] > 0.8


def test_one_image_has_an_axis():
    descriptors, saliency, directions = group(0, [(0,)])
    assert fit(descriptors, saliency, MODELS["coeg-dino"].grouping).direction @ directions[0] > 0.9


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize(("descriptor", "saliency"), [(0, 0), (0, 1), (0.25, 0), (0.25, 1)])
def test_degenerate_groups_stay_finite(descriptor, saliency, centre):
    descriptors = np.full((3, 4, 4, 16), descriptor, np.float32)
    axis = fit(descriptors, np.full((3, 4, 4), saliency, np.float32), Grouping("gate", centre, 3, 2))
    assert np.isfinite(pca.attention(np, descriptors, axis)).all()
    assert np.isfinite(axis.typical)


@given(seeds, st.tuples(st.integers(2, 12), st.integers(2, 12)), st.tuples(st.integers(13, 70), st.integers(13, 70)))
def test_resample_is_area_down_and_bilinear_up(seed, small, large):
    cv2, rng = opencv(), np.random.default_rng(seed)
    for old, new, mode in ((small, large, cv2.INTER_LINEAR), (large, small, cv2.INTER_AREA)):
        values = rng.random(old, np.float32)
        assert np.allclose(resample(values[None], new)[0], cv2.resize(values, new[::-1], interpolation=mode), atol=1e-4)


@pytest.mark.gpu
def test_cublas_gives_numpys_axis():
    import cupy

    descriptors, saliency, _ = group(0, [(0, 1), (0, 2), (0,), (3, 0)], 512)
    settings = Grouping("gate", True, 3, 2)
    found = pca.fit(cupy, lambda: [(cupy.asarray(descriptors), cupy.asarray(saliency))], settings)
    assert np.abs(found.direction.get() - fit(descriptors, saliency, settings).direction).max() < 1e-4
