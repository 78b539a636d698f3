"""The kernels on real photographs and real descriptors. Unlike the other tests of kernels, these need weights."""

import pytest
from msgspec.structs import replace

from cosodrt import images
from cosodrt.bundle.manifest import Crf, Ranking
from cosodrt.runtime.stages import Stages
from tests.runtime.test_kernels import LIBRARIES, blobs, distance, on
from tests.runtime.test_small_fit import assert_same, both


@pytest.mark.parametrize("model", ["dino", "slim"])
def test_real_descriptors(kernel_device, request, cups, model):
    stages = request.getfixturevalue(model).stages
    encoded = stages.encode(stages.device.operations.downscale(cups[:3], stages.method.size))
    assert_same(*both(kernel_device, encoded.descriptors, encoded.saliency, stages.method.grouping))


@pytest.mark.parametrize("ranking", [True, False])
def test_slim_decode_gives_the_libraries_maps(kernel_device, slim, cups, ranking):
    method = replace(slim.stages.method, refinement=replace(slim.stages.method.refinement, use_ranking=ranking))
    encoded, maps = slim.stages.encode(LIBRARIES.downscale(cups, slim.size)), []
    for device in (kernel_device, slim.stages.device):
        with device.working():
            stages, tensors = Stages(method, slim.stages.runners, device), encoded.converted(device.xp.asarray)
            axis = stages.fit_batch(tensors)
            maps.append(device.download(stages.decode(tensors, axis).map))
    assert distance(*maps).mean() < 0.05


def test_superpixels_and_crf_match_on_photographs(kernel_device, shared):
    files = images.list_images(shared / "data/pascal-dev/image/Horse")[:4]
    image = LIBRARIES.downscale([images.read_photo(file).pixels for file in files], (256, 256))
    arguments = image, blobs((256, 256), 4), Crf()
    assert ((on(kernel_device, "crf", *arguments) > 0.5) == (LIBRARIES.crf(*arguments) > 0.5)).mean() >= 0.985
    assert (
        on(kernel_device, "superpixels", image, Ranking())[0] == LIBRARIES.superpixels(image, Ranking())[0]
    ).mean() > 0.99
