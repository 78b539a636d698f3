"""Tests of boxes, of the classifier that learns from them, and of the part that classes play in pseudo-labels."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from cosodrt import images, masks
from cosodrt.errors import InputError
from cosodrt.models import coeg_dino
from cosodrt.models.coeg_dino.backbone import WIDTH, read_backbone
from cosodrt.models.coeg_dino.head import CLASSES, GroupHead, class_shares
from cosodrt.models.layers import imagenet_input
from cosodrt.training import classifier, groups, pairs
from cosodrt.training.boxes import read_boxes
from cosodrt.training.pseudo_label_settings import PseudoLabelSettings
from cosodrt.training.pseudo_labels import PseudoLabeller, SceneBatch, _is_enclosed
from cosodrt.training.session import train
from cosodrt.training.settings import Settings


@pytest.fixture
def labels(data):
    """Return boxes around the set's objects, in COCO's format."""
    files, found = images.list_images(data[0]), []
    for index, file in enumerate(files):
        rows, columns = np.nonzero(masks.read_mask(data[1] / f"{file.stem}.png"))
        box = [int(columns.min()), int(rows.min()), int(np.ptp(columns)), int(np.ptp(rows))]
        found.append({"image_id": index, "category_id": 70 + index % 2, "bbox": box, "iscrowd": 0})
    return {"images": [{"id": i, "file_name": f.name} for i, f in enumerate(files)], "annotations": found}


def read(data, labels, encoding="utf-8"):
    (file := data[0].parent / "boxes.json").write_text(json.dumps(labels, indent=1), encoding, newline="\r\n")
    return read_boxes(file, data[0], images.list_images(data[0]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_boxes_become_shares_and_an_unlisted_image_is_not_an_empty_one(data, labels, encoding):
    labels["annotations"][0] |= {"bbox": [18, 8, 36, 32], "score": 0.5}
    del labels["annotations"][2], labels["images"][3]
    found = read(data, labels, encoding)
    assert found[0].tolist() == [[1, 0.5, 0.125, 0.25, 0.625, 0.75]]
    assert found[1][0, :2].tolist() == [2, 1] and found[2].shape == (0, 6) and found[3] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels.pop("images"), "missing required field `images`"),
        (lambda labels: labels["annotations"][1].update(bbox=[1, 2, 3]), r"annotations\[1\].bbox"),
        (lambda labels: labels["annotations"][1].update(bbox=[1, 2, -3, 4]), r"annotations\[1\].bbox"),
        (lambda labels: [image.update(file_name="x/y.jpg") for image in labels["images"]], "x/y.jpg.*0.jpg"),
        (
            lambda labels: labels.update(
                annotations=[labels["annotations"][0] | {"category_id": n} for n in range(96)]
            ),
            "96 categories; the limit is 95",
        ),
    ],
)
def test_an_error_says_what_is_wrong_with_the_labels(data, labels, change, message):
    change(labels)
    with pytest.raises(InputError, match=message):
        read(data, labels)


def test_a_box_wants_its_class_on_its_salient_part_and_nowhere_outside():
    positions = (torch.cartesian_prod(torch.arange(4), torch.arange(4))[None] + 0.5) / 4
    salient = (positions[..., 0] < 0.25) & (positions[..., 1] < 0.5)

    def loss(predicted, score=1):
        boxes = classifier.pad_boxes([np.array([[3, score, 0, 0, 0.5, 0.5], [0] * 6], np.float32)])
        logits = 20 * F.one_hot(3 * predicted.long(), CLASSES)
        return classifier.box_loss(
            logits, classifier.BoxBatch(None, positions, salient.float(), boxes), torch.ones(CLASSES)
        ).item()

    inside = (positions < 0.5).all(2)
    assert max(loss(salient), loss(inside), loss(inside & False, score=0.5)) < 1e-4
    assert min(loss(inside & False), loss(inside | True)) > 1


def test_training_learns_the_classes_of_the_boxes(data, labels, tmp_path):
    read(data, labels)
    boxes = tmp_path / "boxes.json"
    settings = Settings(model="coeg-dino", boxes=boxes, size=(56, 56), token_stride=14, epochs=1, validation=0.25)
    train(settings, *data, tmp_path / "weights", device="cpu")
    head, backbone = GroupHead().eval(), read_backbone(coeg_dino.DINOV2_S.download(), (4, 4))
    head.load_state_dict(load_file(tmp_path / "weights"))
    assert head.grid((56, 56)) == (4, 4)
    samples = torch.from_numpy(np.stack([pair.read((56, 56)) for pair in pairs.find_pairs(*data)]))
    with torch.no_grad():
        classes = class_shares(head.describe(backbone(imagenet_input()(samples[..., :3]))[-1]))
    coverage = F.adaptive_avg_pool2d(samples[..., 3] / 255, 4)
    predicted = (classes[..., 1:] * coverage[..., None]).sum((1, 2)).argmax(1).tolist()
    assert predicted == predicted[:2] * 4 and predicted[0] != predicted[1]
    assert classes[coverage == 0][:, 0].mean() > 0.8


@given(st.lists(st.floats(0, 9, width=32, allow_subnormal=False), min_size=1).filter(any), st.integers(0, 99))
def test_an_index_without_weight_is_never_drawn(weights, seed):
    drawn = groups.weighted_choice(torch.tensor([weights]), 50, np.random.default_rng(seed))
    assert all(weights[index] > 0 for index in drawn[0].tolist())


@pytest.fixture
def pasture():
    """Return a bank of horses, sheep and riders, and scenes of a sheep beside a horse whose mask includes a rider."""
    generator = torch.Generator().manual_seed(0)
    base, *own = F.normalize(torch.randn(5, WIDTH, generator=generator), dim=1)
    looks = torch.stack([own[0], base + own[1], base + own[2], base + own[3]])  # grass, horse, sheep, rider

    def descriptors(classes):
        noisy = F.normalize(looks[classes] + 0.05 * torch.randn(*classes.shape, WIDTH, generator=generator), dim=-1)
        return F.normalize(torch.cat([noisy, 0.1 * F.one_hot(classes, CLASSES)], -1), dim=-1)

    bank = groups.ObjectBank([(descriptors((1 + torch.arange(60) % 3)[:, None].expand(60, 16)), torch.ones(60, 16))])
    grid = torch.zeros(32, 8, 8, dtype=torch.long)
    grid[:, :3, :3], grid[:, 3:, :3], grid[:, 3:, 5:] = 3, 1, 2
    coverage, tokens = torch.stack([grid % 2 == 1, grid == 2], 1).float(), descriptors(grid)
    scenes = SceneBatch(
        F.interpolate(coverage, scale_factor=4),
        coverage,
        tokens,
        groups.embed(tokens.flatten(1, 2), coverage.flatten(2)),
    )
    return bank, scenes


def test_a_look_alike_of_another_class_is_background_and_so_is_a_rider(pasture):
    bank, scenes = pasture
    labelled = PseudoLabeller(bank).label(scenes, np.random.default_rng(0))
    shares, classes = class_shares(labelled.axis).max(1)
    positions = [(24, 4), (24, 28), (4, 4)]
    for wanted in (1, 2):
        chosen = (classes == wanted) & (shares > 0.6)
        assert chosen.sum() >= 3
        for other, (row, column) in enumerate(positions, 1):
            assert (labelled.target[chosen, row, column] == (other == wanted)).all()
        assert (labelled.certainty[chosen, 24, 4] == 1).all()


def test_only_what_has_the_object_on_all_four_sides_is_enclosed():
    ring = torch.zeros(2, 5, 6, dtype=torch.bool)
    ring[:, [0, 3], 1:5] = ring[:, :4, [1, 4]] = True
    ring[1, 0, 2:4] = False  # The second is open at the top.
    assert (_is_enclosed(ring) & ~ring).nonzero().tolist() == [[0, 1, 2], [0, 1, 3], [0, 2, 2], [0, 2, 3]]


@pytest.mark.parametrize("probability", [0, 1])
def test_the_settings_decide_how_many_scenes_get_wrong_classes(pasture, probability):
    bank, scenes = pasture
    labeller = PseudoLabeller(bank, PseudoLabelSettings(class_noise_probability=probability))
    change = labeller.add_class_noise(scenes.descriptors, np.random.default_rng(0)) - scenes.descriptors
    assert change.flatten(1).any(1).float().mean() == probability
    assert not change[..., :WIDTH].any()
