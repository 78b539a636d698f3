import pytest
import torch

from cosodrt.errors import WeightsError
from cosodrt.models.egnet.network import EGNet
from cosodrt.models.sacnet import from_state
from cosodrt.models.sacnet.network import SACNet, is_sacnet
from tests.models.sacnet_golden import assert_same_maps, golden_input, golden_map, golden_network


@pytest.fixture(scope="module")
def fresh():
    torch.manual_seed(0)
    return SACNet(50).eval()


@pytest.mark.parametrize("depth", [50, 101])
def test_the_authors_file_gives_the_golden_map(shared, golden_checkpoint, depth):
    network = golden_network(golden_checkpoint(f"sacnet_{depth}"))
    with torch.no_grad():
        assert_same_maps(network(torch.from_numpy(golden_input(shared))), golden_map(shared, depth))


@pytest.mark.parametrize("size", [(8, 8), (33, 70), (120, 9)])
def test_any_size_works_and_images_do_not_mix(fresh, size):
    images = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
    with torch.no_grad():
        logits = fresh(images)
        assert logits.shape == (2, *size)
        torch.testing.assert_close(logits[1:], fresh(images[1:]), atol=1e-3, rtol=0)


def test_training_reaches_every_parameter_but_not_the_attenuation(fresh):
    image = torch.randint(256, (1, 48, 64, 3), dtype=torch.uint8)
    logits = fresh.supervised(image)
    assert len(logits) == 4
    assert torch.equal(logits[-1], fresh(image))
    names, parameters = zip(*fresh.named_parameters(), strict=True)
    assert not any("attenuation" in name for name in names)
    gradients = torch.autograd.grad(logits[-1].square().sum(), parameters, retain_graph=True)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)

    biases = [head.predict.bias for head in fresh.heads]
    for count, partial_sum in enumerate(logits, 1):
        gradients = torch.autograd.grad(partial_sum.sum(), biases, retain_graph=True, allow_unused=True)
        assert [gradient is not None for gradient in gradients] == [False] * (4 - count) + [True] * count


def test_a_state_is_recognised_and_loaded_strictly(fresh):
    state = fresh.state_dict()
    with torch.device("meta"):
        assert is_sacnet(state)
        assert not is_sacnet(EGNet("resnet50").state_dict())
    del state["rounds.1.attenuation"]
    with pytest.raises(WeightsError, match=r"mine\.pth .* ResNet-50 \(missing: rounds\.1\.attenuation\)"):
        from_state(state, "mine.pth")
