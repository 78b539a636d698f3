import numpy as np
import pytest

from cosodrt.runtime.backends.onnx_runtime.sessions import CpuSession
from tests.export.graphs import parse


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_feeds_that_run_side_by_side_keep_their_order(threads):
    session = CpuSession(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString(), threads)
    for count in (1, 4, 7):
        results = session.run_each(["y"], [{"x": np.float32([value])} for value in range(count)])
        assert [y.item() for (y,) in results] == [-value for value in range(count)]
