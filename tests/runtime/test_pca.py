import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.bundle.manifest import Grouping
from cosodrt.images import opencv
from cosodrt.models.registry import MODELS
from cosodrt.runtime import lanczos, pca
from cosodrt.runtime.arrays import resample, unit_length
from cosodrt.verification import oracles

seeds = st.integers(0, 2**31)
PLAIN = Grouping("head", centre=False, rounds=0, consensus=0)
DINO, WITHOUT_PARTS = MODELS["coeg-dino"].grouping, Grouping("head", centre=False, rounds=3, consensus=2)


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


def worn(seed):
    """Six images with object 0. In four of them, it is a single cell beside three rows of object 1."""
    descriptors, saliency, directions = group(seed, [(1, 1, 1, 0)] * 4 + [(0,)] * 2)
    saliency[:4, 3, 1:] = 0.001
    descriptors[:4, 3, 1:] = directions[2]
    return descriptors, saliency, directions


def fit(descriptors, saliency, settings, chunk=1000, solve=pca.by_lanczos):
    starts = range(0, len(descriptors), chunk)
    chunks = [(descriptors[i : i + chunk], saliency[i : i + chunk]) for i in starts]
    return pca.fit(np, chunks.copy, settings, solve)


@given(seeds, st.sampled_from([0, 0.5, 0.9, 0.99, 0.999]), st.sampled_from([1e-12, 1, 1e12]))
def test_first_eigenvector_is_eighs(seed, ratio, scale):
    matrix = with_spectrum(seed, scale * np.r_[1, ratio * np.linspace(1, 0, 47)])
    expected = np.linalg.eigh(matrix.astype(np.float64))[1][:, -1]
    expected *= np.sign(expected[np.abs(expected).argmax()])
    assert np.abs(pca.first_eigenvector(np, matrix) - expected).max() < 1e-3


@given(seeds, st.sampled_from([0, 0.5, 0.9, 0.99]), st.sampled_from([1e-6, 1, 1e6]))
def test_lanczos_finds_eighs_first_two_eigenvectors_from_a_useless_guess(seed, ratio, scale):
    matrix = with_spectrum(seed, scale * np.r_[2, 1, ratio * np.linspace(1, 0, 46)])
    *_, third, second, first = np.linalg.eigh(matrix.astype(np.float64))[1].T
    for expected, avoided in ((first, None), (second, first)):
        found = lanczos.first_eigenvector(matrix.dot, third, 64, avoided)
        assert np.abs(found * np.sign(found @ expected) - expected).max() < 1e-3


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


@given(seeds, st.integers(1, 7), st.booleans(), st.sampled_from([0, 16]))
def test_order_and_chunks_do_not_matter(seed, chunk, centre, parts):
    descriptors, saliency, directions = group(seed, [(0, 1), (2, 0), (0,), (0, 3), (4, 0), (5,), (0, 6)])
    settings, order = Grouping("gate", centre, 3, 2, parts), np.random.default_rng(seed).permutation(7)
    whole, shuffled = fit(descriptors, saliency, settings), fit(descriptors[order], saliency[order], settings, chunk)
    assert np.abs(whole.direction - shuffled.direction).max() < 1e-5
    assert whole.direction @ directions[0] > 0.9
    assert whole.direction.dtype == np.float32


@given(seeds, st.sampled_from([DINO, WITHOUT_PARTS, MODELS["coegnet"].grouping]))
def test_both_solvers_agree_with_lapack(seed, settings):
    descriptors, saliency, _ = group(seed, [(0, 1), (2, 0), (0,), (0, 3), (4,)])
    expected = oracles.principal_axis(lambda: [(descriptors, saliency)], settings).direction
    for solve in (pca.by_lanczos, pca.by_squaring):
        assert np.abs(fit(descriptors, saliency, settings, 2, solve).direction - expected).max() < 1e-5


def test_a_group_that_is_too_large_to_hold_gets_the_same_axis(monkeypatch):
    descriptors, saliency, _ = worn(0)
    expected = fit(descriptors, saliency, DINO)
    monkeypatch.setattr(pca, "_MOST_HELD_BYTES", descriptors[:3].nbytes)
    monkeypatch.delattr(lanczos, "first_eigenvector")
    assert np.abs(fit(descriptors, saliency, DINO, chunk=2).direction - expected.direction).max() < 1e-5


@given(seeds)
def test_a_small_object_in_all_images_beats_a_large_one_in_most(seed):
    descriptors, saliency, directions = worn(seed)
    assert fit(descriptors, saliency, WITHOUT_PARTS).direction @ directions[1] > 0.9
    axis = fit(descriptors, saliency, DINO)
    assert axis.direction @ directions[0] > 0.9 and not axis.ambiguous


@given(seeds, st.integers(2, 5))
def test_repeated_images_and_images_without_weight_change_nothing(seed, times):
    descriptors, saliency, _ = worn(seed)
    expected = fit(descriptors, saliency, DINO)
    repeated = fit(descriptors.repeat(times, 0), saliency.repeat(times, 0), DINO, chunk=4)
    padded = fit(np.r_[descriptors, -descriptors[:times]], np.r_[saliency, 0 * saliency[:times]], DINO)
    for axis in (repeated, padded):
        assert np.abs(axis.direction - expected.direction).max() < 1e-5
        assert axis.typical == pytest.approx(expected.typical, abs=1e-5)


def test_the_axis_turns_without_a_jump_as_the_small_object_fades():
    descriptors, saliency, directions = worn(0)

    def axis(weight):
        saliency[:4, 3, 0] = weight
        return fit(descriptors, saliency, DINO).direction

    low, high = 0.0, 1.0
    assert axis(low) @ directions[1] > 0.9 and axis(high) @ directions[0] > 0.9
    for _ in range(16):  # Bisection closes in on the turn, where a jump would keep its size.
        middle = (low + high) / 2
        low, high = (low, middle) if axis(middle) @ (directions[0] - directions[1]) > 0 else (middle, high)
    assert np.linalg.norm(axis(high) - axis(low)) < 0.05


@pytest.mark.parametrize(
    ("objects", "ambiguous"),
    [
        ([(0,), (1,), (2,), (3,)], True),
        ([(0,), (0,), (2,), (3,)], True),
        ([(0,), (1,)], True),
        ([(0,)] * 4 + [(1,)] * 4, True),
        ([(0,)], False),
        ([(0, 1), (0, 2)], False),
        ([(0,)] * 6 + [(1,)] * 2, False),
    ],
)
def test_with_parts_a_group_with_nothing_in_common_is_ambiguous_too(objects, ambiguous):
    assert fit(*group(0, objects, width=128)[:2], DINO).ambiguous == ambiguous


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
    assert fit(*two_kinds(counts), DINO).ambiguous == ambiguous


def test_a_varied_object_in_every_image_beats_look_alikes_in_a_few():
    descriptors, saliency, directions = group(0, [(0, 1), (0, 1), (0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (0, 6)])
    descriptors[:, 0] = unit_length(np, descriptors[:, 0] + 1.8 * directions[10:18, None])
    assert fit(descriptors, saliency, PLAIN).direction @ directions[1] > 0.9
    assert fit(descriptors, saliency, DINO).direction @ directions[0] > 0.8


def test_of_two_objects_that_are_in_every_image_one_is_picked():
    descriptors, saliency, directions = group(0, [(0, 1)] * 8, width=128)
    assert (directions[:2] @ fit(descriptors, saliency, DINO).direction).max() > 0.9


def test_one_image_has_an_axis():
    descriptors, saliency, directions = group(0, [(0,)])
    assert fit(descriptors, saliency, DINO).direction @ directions[0] > 0.9


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("parts", [0, 16])
@pytest.mark.parametrize(("descriptor", "saliency"), [(0, 0), (0, 1), (0.25, 0), (0.25, 1)])
def test_degenerate_groups_stay_finite(descriptor, saliency, parts, centre):
    descriptors = np.full((3, 4, 4, 16), descriptor, np.float32)
    axis = fit(descriptors, np.full((3, 4, 4), saliency, np.float32), Grouping("gate", centre, 3, 2, parts))
    assert np.isfinite(pca.attention(np, descriptors, axis)).all()
    assert np.isfinite(axis.typical)


@given(seeds, st.tuples(st.integers(2, 12), st.integers(2, 12)), st.tuples(st.integers(13, 70), st.integers(13, 70)))
def test_resample_is_area_down_and_bilinear_up(seed, small, large):
    cv2, rng = opencv(), np.random.default_rng(seed)
    for old, new, mode in ((small, large, cv2.INTER_LINEAR), (large, small, cv2.INTER_AREA)):
        values = rng.random(old, np.float32)
        assert np.allclose(resample(values[None], new)[0], cv2.resize(values, new[::-1], interpolation=mode), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [0, 16])
def test_cublas_gives_numpys_axis(parts):
    import cupy

    descriptors, saliency, _ = group(0, [(0, 1), (0, 2), (0,), (3, 0)], 512)
    settings = Grouping("gate", True, 3, 2, parts)
    found = pca.fit(cupy, lambda: [(cupy.asarray(descriptors), cupy.asarray(saliency))], settings)
    assert np.abs(found.direction.get() - fit(descriptors, saliency, settings).direction).max() < 1e-4
