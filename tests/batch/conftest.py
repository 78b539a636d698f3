import copy
from collections.abc import Mapping

import numpy as np
import pytest

from cosodrt import images
from cosodrt.errors import InputError
from cosodrt.runtime.pipeline import Prediction


@pytest.fixture
def predict_colours(cli, tiny, monkeypatch, tmp_path):
    """Runs `predict` into the folder `out` with a model that marks what is red, and checks its exit status.

    With several states, the second marks what is green. An image's presence is its mean red.
    """

    def iter_predict(files, *, state, priors, observer):
        for index, file in enumerate(files):
            try:
                pixels = images.read_photo(file).pixels
            except InputError as error:
                if not observer.skip:
                    raise
                observer.skip(error)
                continue
            for channel, name in enumerate(state if isinstance(state, Mapping) else [None]):
                saliency = (pixels[..., channel] > 127) * np.uint8(230)
                presence = float(pixels[..., 0].mean() / 255)
                yield Prediction(index, saliency, not saliency.any(), presence, False, name=name)

    (model := copy.copy(tiny)).iter_predict = iter_predict
    monkeypatch.setattr("cosodrt.loading.load", lambda **_: model)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        done = cli("predict", *arguments, *["-o", "out"] * ("-o" not in arguments))
        assert done.returncode == status, done.stderr
        return done

    return run
