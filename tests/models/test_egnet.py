import csv
import json
import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import cosodrt
from cosodrt.errors import WeightsError
from cosodrt.models import checkpoints, egnet, weights
from cosodrt.models.egnet.network import EGNet
from tests.backends import EVERYWHERE, require_backend

VARIANTS = {"egnet_vgg": "vgg16", "egnet_resnet": "resnet50"}


def read(path):
    return egnet.from_state(weights.read_state(path, "a checkpoint"), path)


@pytest.mark.parametrize(("backend", "device"), EVERYWHERE)
@pytest.mark.parametrize("name", VARIANTS)
def test_gives_the_golden_map(shared, golden_checkpoint, name, backend, device):
    pipeline = cosodrt.load(
        "egnet", weights=golden_checkpoint(name), backend=require_backend(backend, device), device=device
    )
    (found,) = pipeline.predict([shared / "golden/input_256.png"])
    error = np.abs(found.astype(int) - np.asarray(Image.open(shared / f"golden/{name}_0.png")))
    assert error.max() <= {"fp32": 1, "fp16": 8}[pipeline.precision] and error.mean() <= 1


@pytest.mark.parametrize(("name", "backbone"), VARIANTS.items())
def test_has_exactly_the_authors_tensors(shared, name, backbone):
    with (shared / f"golden/{name}.tsv").open() as file, torch.device("meta"):
        expected = {row["name"]: json.loads(row["shape"]) for row in csv.DictReader(file, delimiter="\t")}
        assert {key: list(value.shape) for key, value in EGNet(backbone).state_dict().items()} == expected


def test_pickled_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "zip.pth")
    (tmp_path / "plain.pth").write_bytes(pickle.dumps(Payload()))
    for name in ("zip.pth", "plain.pth"):
        with pytest.raises(WeightsError, match="could run code"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_checkpoint_is_refused(tmp_path, zipped, share):
    path = tmp_path / "cut.pth"
    torch.save({"weight": torch.ones(999)}, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(WeightsError, match=r"cut\.pth .*[Dd]ownload"):
        read(path)


def test_a_checkpoint_saved_from_a_gpu_loads(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save({"module.weight": torch.ones(3)}, tmp_path / "gpu.pth", _use_new_zipfile_serialization=False)
    assert b"cuda:0" in (tmp_path / "gpu.pth").read_bytes()
    assert checkpoints.read_torch(tmp_path / "gpu.pth")["weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        ({"epoch": 3}, "plain state_dict"),
        ({"fc": torch.ones(1)}, "missing: "),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, content, message):
    path = tmp_path / "foreign.pth"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(WeightsError, match=message):
        read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.ones(1)}, "unexpected: extra"),
        ({"bias": torch.ones(3)}, r"bias \[3\] instead of \[2\]"),
        ({"bias": torch.full((2,), torch.nan)}, "not finite: bias"),
    ],
)
def test_loading_is_strict(change, message):
    with pytest.raises(WeightsError, match=message):
        checkpoints.load_strictly(
            lambda: torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).state_dict() | change, "file", "it"
        )
