"""The state beside this file was fitted to the sample group by release 0.3.0, with that release's head."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cosodrt
from cosodrt.errors import InputError
from cosodrt.models import registry
from cosodrt.models.recipe import Recipe

STATE = cosodrt.GroupState.load(Path(__file__).with_name("state-0.3.0.json"))


def test_the_default_model_finds_the_same_object_with_it_as_with_its_own(dino, cups):
    own = dino.fit(cups)
    assert own.fingerprint != STATE.fingerprint
    old, new = (np.concatenate(dino.predict(cups[:2], state=state), None) > 127 for state in (STATE, own))
    assert (old & new).sum() > 0.9 * (old | new).sum() > 0


def test_other_weights_refuse_it(tmp_path):
    head = load_file(registry.find("coeg-dino").head)
    save_file(head | {"centre": head["centre"] + 1}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="fit again"):
        STATE.check(Recipe.choose(weights=tmp_path / "other.safetensors").method((256, 256)))
