import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flyvla.runtime.history import ObservationHistory
from flyvla.runtime.preprocessor import ObservationConfig

CONFIG = ObservationConfig(history=3, history_spacing=12)


def build_history(distances):
    """Observe a steady climb, in which each frame is the distance at which it was captured."""

    def compute_pose(distance):
        return np.array([0.8 * distance, 0, 20 + 0.6 * distance, 1.0])

    history = ObservationHistory(CONFIG, compute_pose(0), 0)
    for distance in distances:
        history.observe(compute_pose(distance), distance)
    return history


@given(st.sampled_from([0.125, 1, 3, 4, 12]), st.integers(1, 4))
def test_history_and_state_are_invariant_to_observation_rate(stride, repeats):
    history = build_history(np.repeat(np.arange(0, 60 + stride, stride), repeats))
    assert history.frames == [24, 36, 48, 60]
    np.testing.assert_allclose(history.state, [0.8, 0.6, 36 / 30, 0, 1], atol=1e-6)


def test_first_frame_pads_history():
    assert build_history([3, 6]).frames == [0, 0, 0, 6]
    assert build_history([]).state.tolist() == [0, 0, 0, 0, 1]


def test_position_noise_while_hovering_is_not_motion():
    history = build_history(np.random.default_rng(0).uniform(-0.2, 0.2, 1000))
    assert history.frames[:-1] == [0, 0, 0] and not history.state[:2].any()
