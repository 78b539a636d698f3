"""Each kernel against the library that does its job on the CPU."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.bundle.manifest import MAX_SIDE, MIN_SIDE, Crf, Ranking
from cosodrt.runtime.arrays import unit_length
from cosodrt.runtime.devices.cpu import CpuOperations
from cosodrt.runtime.devices.cuda import kernels
from cosodrt.runtime.protocols import Axis
from cosodrt.runtime.ranking import SeedGrid, neighbours_of

LIBRARIES = CpuOperations()
sides = st.integers(1, 90)


def on(device, operation, *arguments):
    """Run an operation with host arrays in and out."""

    def move(value, to):
        if isinstance(value, list) or hasattr(value, "_fields"):
            return [move(part, to) for part in value]
        return to(value) if hasattr(value, "dtype") else value

    with device.working():
        result = getattr(device.operations, operation)(*(move(value, device.xp.asarray) for value in arguments))
        return move(result, device.download)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def distance(first, second):
    return np.abs(first.astype(np.float64) - second)


def blobs(size, count):
    """Soft probabilities that ignore the picture, so that the CRF has much to change."""
    coarse = noise(1, count, 6, 6)
    return np.stack(LIBRARIES.upscale(coarse, [size] * count)).astype(np.float32) / 255


@pytest.mark.parametrize("program", kernels.PROGRAMS, ids=lambda program: f"{program.file}{program.constants[:1]}")
@pytest.mark.parametrize("architecture", ["sm_87", "sm_90"])
def test_nvrtc_compiles_every_kernel(program, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, unit = nvrtc.nvrtcCreateProgram(program.source().encode(), program.file.encode(), 0, [], [])
    options = [option.encode() for option in (*kernels.OPTIONS, f"--gpu-architecture={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(unit)[1])
    nvrtc.nvrtcGetProgramLog(unit, log)
    assert (int(status), log.strip(b" \0")) == (0, b"")
    assert nvrtc.nvrtcGetCUBINSize(unit)[1] > 0


def test_every_source_file_is_a_program():
    folder = Path(kernels.__file__).parent
    assert {path.name for path in folder.glob("*.cu")} == {program.file for program in kernels.PROGRAMS}


def test_downscale_matches_opencv_on_textured_4k_frames(kernel_device):
    frames = [noise(0, 2160, 3840, 3), np.tile(noise(1, 7, 5, 3), (549, 432, 1)), noise(2, 100, 5000, 3)]
    error = distance(on(kernel_device, "downscale", frames, (256, 256)), LIBRARIES.downscale(frames, (256, 256)))
    assert error.max() <= 1
    assert error[:2].mean() < 0.01


@given(
    shapes=st.lists(st.tuples(sides, sides), min_size=1, max_size=3), size=st.tuples(sides, sides), bgr=st.booleans()
)
def test_downscale_matches_opencv_at_any_size(kernel_device, shapes, size, bgr):
    frames = [noise(index, *shape, 3) for index, shape in enumerate(shapes)]
    assert (
        distance(on(kernel_device, "downscale", frames, size, bgr), LIBRARIES.downscale(frames, size, bgr)).max() <= 1
    )


def test_downscale_reads_strided_frames_in_place(kernel_device):
    def views(planes):
        return [planes.transpose(1, 2, 0), planes.transpose(2, 1, 0)[::-1, 5::2]]

    planes = noise(0, 3, 80, 120)
    with kernel_device.working():
        found = kernel_device.download(
            kernel_device.operations.downscale(views(kernel_device.xp.asarray(planes)), (32, 32))
        )
    assert distance(found, LIBRARIES.downscale(views(planes), (32, 32))).max() <= 1


@given(sizes=st.lists(st.tuples(sides, sides), min_size=1, max_size=3), small=st.tuples(sides, sides))
def test_upscale_matches_opencv_at_any_size(kernel_device, sizes, small):
    maps = noise(0, len(sizes), *small)
    for found, expected in zip(on(kernel_device, "upscale", maps, sizes), LIBRARIES.upscale(maps, sizes), strict=True):
        assert found.shape == expected.shape
        assert distance(found, expected).max() <= 1


@given(st.integers(1, 9000), st.data(), st.sampled_from(["f2", "f4"]), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_check_finite_finds_one_bad_value_and_only_clears(kernel_device, length, data, dtype, bad):
    values = np.full((4, length), np.finfo(dtype).max, dtype)
    values[1, data.draw(st.integers(0, length - 1))] = bad
    values[2] = np.frombuffer(b"\xff\x7f\x00\x3c", "f4")[0]  # in FP32, its low half looks like a NaN
    with kernel_device.working():
        flags = kernel_device.xp.asarray(np.array([True, True, True, False]))
        kernel_device.operations.check_finite(kernel_device.xp.asarray(values), flags)
        assert flags.tolist() == [True, False, True, False]


@given(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 500)))
def test_tensor_passes_match_numpy(kernel_device, shape):
    values = np.random.default_rng(0).normal(0, 8, shape).astype(np.float32)
    values[0, 0] = 0
    assert distance(on(kernel_device, "sigmoid", values), LIBRARIES.sigmoid(values)).max() < 1e-6
    with kernel_device.working():
        kernel_device.operations.normalise(found := kernel_device.xp.asarray(values.copy()))
        assert distance(kernel_device.download(found), unit_length(np, values)).max() < 1e-6
    saliency = LIBRARIES.sigmoid(values)
    saliency[0, -1, -1] = np.nan
    with kernel_device.working():
        found = map(kernel_device.download, kernel_device.operations.quantise(kernel_device.xp.asarray(saliency)))
        assert all(map(np.array_equal, found, LIBRARIES.quantise(saliency)))


@given(st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 5), st.integers(2, 500)), st.booleans())
def test_attention_matches_numpy(kernel_device, shape, centred):
    descriptors = unit_length(np, np.random.default_rng(0).normal(size=shape).astype(np.float32))
    vectors = descriptors[0, 0, 0], 0.5 * descriptors[-1, -1, -1] if centred else None
    with kernel_device.working():
        axis = Axis(*(vector if vector is None else kernel_device.xp.asarray(vector) for vector in vectors), 1, False)
        found = kernel_device.download(kernel_device.operations.attention(kernel_device.xp.asarray(descriptors), axis))
    assert distance(found, LIBRARIES.attention(descriptors, Axis(*vectors, 1, False))).max() < 1e-5


@given(old=st.tuples(sides, sides), new=st.tuples(sides, sides))
def test_resample_matches_the_matrix_products(kernel_device, old, new):
    maps = noise(0, 2, *old).astype(np.float32) / 255
    assert distance(on(kernel_device, "resample", maps, new), LIBRARIES.resample(maps, new)).max() < 1e-4


def test_resizes_take_more_frames_than_one_launch_holds(kernel_device):
    frames = [noise(index, 5 + index, 9, 3) for index in range(kernels.TABLE_ROWS + 3)]
    small = on(kernel_device, "downscale", frames, (4, 4), True)
    assert distance(small, LIBRARIES.downscale(frames, (4, 4), True)).max() <= 1
    maps, sizes = np.ascontiguousarray(small[..., 0]), [frame.shape[:2] for frame in frames]
    pairs = zip(on(kernel_device, "upscale", maps, sizes), LIBRARIES.upscale(maps, sizes), strict=True)
    assert max(distance(*pair).max() for pair in pairs) <= 1


@given(st.integers(MIN_SIDE, MAX_SIDE) | st.integers(MIN_SIDE, 60), st.integers(MIN_SIDE, 300), st.integers(64, 200))
def test_seeds_are_scikit_images_and_fit_the_kernels(height, width, superpixels):
    from skimage.util import regular_grid

    grid = SeedGrid.over((height, width), superpixels)
    assert all(
        (part.start, part.step) == (grid.start, grid.step) for part in regular_grid((1, height, width), superpixels)[1:]
    )
    assert grid.nodes <= kernels.MAX_NODES


@pytest.mark.parametrize("size", [(256, 256), (75, 130)])
def test_superpixels_match_scikit_image(kernel_device, cups, size):
    image = LIBRARIES.downscale([*cups[:2], np.full((9, 9, 3), 255, np.uint8)], size)
    labels, areas, colours = on(kernel_device, "superpixels", image, Ranking())
    expected = LIBRARIES.superpixels(image, Ranking())
    assert (labels == expected.labels).mean((1, 2)).min() > 0.99
    assert np.array_equal(areas, LIBRARIES.pool(labels, np.ones_like(labels), areas.shape[1]))
    assert distance(colours, expected.colours).mean() < 0.05


def test_pool_sums_each_superpixel(kernel_device):
    labels, values = noise(0, 2, 70, 90).astype(np.int32), blobs((70, 90), 2)
    assert np.allclose(on(kernel_device, "pool", labels, values, 300), LIBRARIES.pool(labels, values, 300), rtol=1e-5)


@pytest.mark.parametrize("size", [(256, 256), (35, 35), (32, 2048)])
def test_solve_matches_lapack(kernel_device, size):
    neighbours = neighbours_of(SeedGrid.over(size, 200))
    nodes, rng = neighbours.shape[1], np.random.default_rng(0)
    share = np.stack([rng.random(nodes) ** 3, np.ones(nodes), np.zeros(nodes)]).astype(np.float32)
    couplings = 12 * share[:, neighbours] * share[:, None] * (neighbours != np.arange(nodes))
    system = couplings.sum(1) + share + 1e-3, couplings, neighbours, share * rng.random(nodes, np.float32)
    assert distance(on(kernel_device, "solve", *system), LIBRARIES.solve(*system)).max() < 1e-4


@pytest.mark.parametrize(
    "settings", [Crf(), Crf(iterations=5, colour_sigma=2, bilateral_sigma=20)], ids=["dss", "long"]
)
@pytest.mark.parametrize("size", [(256, 256), (51, 77)])
def test_crf_matches_pydensecrf(kernel_device, cups, size, settings):
    image = LIBRARIES.downscale([cups[0], noise(0, *size, 3), np.full((9, 9, 3), 255, np.uint8)], size)
    probability = blobs(size, 3)
    found, expected = (
        on(kernel_device, "crf", image, probability, settings),
        LIBRARIES.crf(image, probability, settings),
    )
    assert distance(expected, probability).mean() > 0.1
    assert ((found > 0.5) == (expected > 0.5)).mean((1, 2)).min() >= 0.985
    assert distance(found, expected).mean() < 1e-3


def test_a_crf_that_fails_halfway_does_not_spoil_the_next(kernel_device, cups, monkeypatch):
    arguments = LIBRARIES.downscale(cups[:2], (40, 40)), blobs((40, 40), 2), Crf()
    expected = on(kernel_device, "crf", *arguments)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cosodrt.runtime.devices.cuda.kernels.crf._Lattice.filter", Mock(side_effect=KeyboardInterrupt))
        on(kernel_device, "crf", *arguments)
    assert np.allclose(on(kernel_device, "crf", *arguments), expected, atol=1e-4)


def test_crf_is_the_same_in_pieces(kernel_device, cups, monkeypatch):
    arguments = LIBRARIES.downscale(cups, (40, 40)), blobs((40, 40), 5), Crf()
    whole = on(kernel_device, "crf", *arguments)
    monkeypatch.setattr("cosodrt.runtime.devices.cuda.kernels.crf._BATCH_PIXELS", 2 * 40 * 40)
    assert np.allclose(on(kernel_device, "crf", *arguments), whole, atol=1e-4)
