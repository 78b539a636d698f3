"""The recurrence's formula, a cell at a time, and random cases to compare it on."""

import numpy as np
from hypothesis import strategies as st


def plain_scan(x, attenuation, slope):
    state, states = 0, []
    for cell in x.astype(np.float64):
        total = attenuation * state + cell
        state = np.where(total > 0, total, slope * total)
        states.append(state)
    return np.stack(states)


def plain_translate(x, attenuation, slope):
    """One N×H×W×C map, with 4×branches×C attenuation and branches×C slopes."""
    results = []
    for factors, (axis, step) in zip(attenuation, [(2, -1), (2, 1), (1, -1), (1, 1)], strict=True):
        cells = np.moveaxis(x, axis, 0)[::step, ..., None, :]
        results.append(np.moveaxis(plain_scan(cells, factors, slope)[::step], 0, axis))
    return np.concatenate(results, axis=4)


def draw_weights(rng, attenuation_shape, slope_shape):
    """Attenuation of which some is exactly 0 and some exactly 1, and slopes of either sign."""
    attenuation = rng.uniform(-0.2, 1.2, attenuation_shape).clip(0, 1)
    return attenuation.astype(np.float32), rng.uniform(-1.1, 1.1, slope_shape).astype(np.float32)


@st.composite
def pyramids(draw, levels=4):
    """Maps of any sizes, their attenuation and their slopes."""
    sizes = draw(st.lists(st.tuples(st.integers(1, 24), st.integers(1, 24)), min_size=1, max_size=levels))
    batch, branches, channels = (draw(st.integers(1, 3)) for _ in range(3))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    maps = [rng.standard_normal((batch, *size, channels), np.float32) for size in sizes]
    return maps, *draw_weights(rng, (len(maps), 4, branches, channels), (len(maps), branches, channels))


def assert_translated(results, maps, attenuation, slope):
    for result, *level in zip(results, maps, attenuation, slope, strict=True):
        np.testing.assert_allclose(result, plain_translate(*level), rtol=1e-5, atol=1e-5)
