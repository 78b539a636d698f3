"""Checks that run both on a GPU and on the stand-in for CuPy."""

import numpy as np

from cosodrt.runtime.detail.tracking import Tracker
from cosodrt.runtime.devices.cpu import CpuDevice
from tests.scenes import CAT_BOX, CAT_POINT, cup_mask


def check_hints_and_second_look(cupy, gpu, cpu, cups):
    """Compare pointing, several objects, tracking and a group's second look with the CPU's."""
    hints = {"masks": [cup_mask("cat")]}, {"box": CAT_BOX}, {"point": CAT_POINT}, {"avoid": [cups[3]]}
    for hint in hints:
        found, expected = (one.fit([cups[2], cups[1]], **hint).axis(CpuDevice()) for one in (gpu, cpu))
        assert found.direction @ expected.direction > 0.99
    states = {"cup": cpu.fit([cups[2]], **hints[0]), "cat": cpu.fit([cups[2]], box=CAT_BOX, avoid=[cups[3]])}
    trackers = Tracker([True, True]), Tracker([True, True])
    for _ in range(3):  # The third call replays the first pass from its graph.
        found = gpu.iter_predict([cupy.asarray(cups[2])], state=states, tracker=trackers[0])
        for one, other in zip(found, cpu.iter_predict([cups[2]], state=states, tracker=trackers[1]), strict=True):
            assert one.name == other.name
            assert np.abs(one.map.get().astype(int) - other.map).mean() < 1
    for one, other in zip(gpu.predict(cups[:3]), cpu.predict(cups[:3]), strict=True):
        assert np.abs(one.astype(int) - other).mean() < 1
