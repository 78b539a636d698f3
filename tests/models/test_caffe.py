import random
import struct

import pytest
import torch

from cosodrt.errors import WeightsError
from cosodrt.models.caffe import Blob, read_caffemodel, read_layers, to_state


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, content):
    if isinstance(content, int):
        return varint(8 * number) + varint(content)
    return varint(8 * number + 2) + varint(len(content)) + content


def layer(name, shape, values):
    blob = field(5, struct.pack(f"<{len(values)}f", *values)) + field(7, field(1, bytes(shape)))
    return field(100, field(1, name) + field(2, b"Convolution") + field(3, b"bottom") + field(7, blob))


SMALL = (
    field(1, b"small")
    + field(100, field(1, b"data"))
    + layer(b"conv1", [2, 3], range(6))
    + layer(b"rat2-1a", [1], [0.5])
)


@pytest.fixture
def write(tmp_path):
    def save(content):
        (tmp_path / "net.caffemodel").write_bytes(content)
        return tmp_path / "net.caffemodel"

    return save


@pytest.fixture(scope="module")
def golden_layers(golden_checkpoint):
    return read_layers(golden_checkpoint("sacnet_50"))


def test_layers_with_blobs_are_read_by_name(write):
    layers = read_layers(write(SMALL))
    assert {name: (blob.shape, blob.values.tolist()) for name, (blob,) in layers.items()} == {
        "conv1": ((2, 3), [0, 1, 2, 3, 4, 5]),
        "rat2-1a": ((1,), [0.5]),
    }


def test_the_older_format_is_read(write):
    blob = field(1, 1) + field(2, 1) + field(3, 1) + field(4, 2) + field(5, struct.pack("<2f", 3, 4))
    (bias,) = read_layers(write(field(2, field(4, b"conv1") + field(5, 4) + field(6, blob))))["conv1"]
    assert bias.values.tolist() == [3, 4]
    assert bias.fits((2,))
    assert not bias.fits((2, 1))


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "0 bytes hold no layer"),
        (SMALL[:-3], "cut short"),
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "another format"),
        (b"PK\x03\x04" + bytes(60), "another format"),
        (SMALL + layer(b"conv1", [1], [0]), "two layers named conv1"),
        (layer(b"conv1", [2, 3], range(5)), r"conv1 has 20 bytes for float32 of shape \[2, 3\]"),
        (SMALL, r"265 layers of SAC-Net on ResNet-50; it has 2 \(missing: bn_conv1"),
        (layer(b"\x1b[2J\xff", [1], [0]), r"unexpected: \\x1b\[2J\\xff"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(write, content, fault):
    with pytest.raises(WeightsError, match=rf"net\.caffemodel .*{fault}"):
        read_caffemodel(write(content))


def test_a_missing_file_a_folder_and_a_huge_file_are_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)
    for name, fault in (("absent", "No such file"), (".", "Is a directory"), ("huge", "2 GiB at most")):
        with pytest.raises(WeightsError, match=fault):
            read_caffemodel(tmp_path / name)


def test_random_corruption_gives_layers_or_a_clear_error(write):
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        content = bytearray(SMALL)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.randint(0, 4)] = rng.randbytes(rng.randint(0, 4))
        try:
            blobs = [blob for blobs in read_layers(write(content)).values() for blob in blobs]
        except WeightsError as error:
            assert str(error).isprintable()
            outcomes.add("refused")
        else:
            assert all(blob.values.view(blob.shape).shape == blob.shape for blob in blobs)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def filled(value, *shape):
    return Blob(shape, torch.full(shape, value, dtype=torch.float32).flatten())


@pytest.mark.parametrize(
    ("name", "blobs", "fault"),
    [
        ("rat5-1a", None, "missing: rat5-1a"),
        ("gprnn5-1a", [filled(1, 340), filled(0, 85)], "unexpected: gprnn5-1a"),
        ("rat3-2c", [filled(1, 340)], r"misshapen: rat3-2c \[\[340\]\] instead of \[\[340\], \[85\]\]"),
        ("context2", [filled(0, 1020, 256, 1, 1), filled(0, 256)], "misshapen: context2 "),
        ("scale_p5", [filled(1, 256), filled(torch.nan, 256)], "not finite: scale_p5"),
        ("bn_conv1", [filled(0, 64), filled(-1, 64), filled(1, 1)], "negative variance: bn_conv1"),
    ],
)
def test_a_wrong_layer_is_named(golden_layers, name, blobs, fault):
    layers = {key: value for key, value in (golden_layers | {name: blobs}).items() if value}
    with pytest.raises(WeightsError, match=rf"\({fault}"):
        to_state(layers, "net.caffemodel")


def test_decayed_attenuation_and_unused_batch_norm_are_read_as_caffe_does(golden_layers):
    stored = torch.tensor([0.5, 0.25, 0.125, 1e-40]).repeat_interleave(85)  # left, up, right, down
    changes = {
        "rat3-2b": [Blob((340,), stored), filled(-0.5, 85)],
        "bn_conv1": [filled(1, 64), filled(1, 64), filled(0, 1)],
    }
    state = to_state(golden_layers | changes, "net.caffemodel")
    assert state["rounds.1.attenuation"][1, :, 1, 0].tolist() == [0.5, 0.125, 0.25, 0]
    assert (state["rounds.1.slope"][1, 1] == -0.5).all()
    assert not state["base.bn1.running_mean"].any()
    assert not state["base.bn1.running_var"].any()
