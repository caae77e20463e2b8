import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

from flyvla.geometry import (
    add_headings,
    compute_arc_lengths,
    interpolate_path,
    project_onto_path,
    resample_path,
    to_body,
    to_world,
    wrap_angle,
)

FLOATS = st.floats(-500, 500)
POSES = arrays(float, 4, elements=FLOATS)


@given(POSES, POSES)
def test_to_body_matches_scipy_and_to_world_inverts_it(pose, origin):
    body = to_body(pose, origin)
    np.testing.assert_allclose(
        body[:3], Rotation.from_euler("z", origin[3]).inv().apply((pose - origin)[:3]), atol=1e-8
    )
    np.testing.assert_allclose(to_world(body, origin), pose, atol=1e-8)


@given(POSES, arrays(float, (4, 4), elements=FLOATS))
def test_projection_is_nearest_point_on_path(pose, path):
    (arc_length,), (distance,) = project_onto_path(pose[None], path)
    dense = np.linspace(path[:-1], path[1:], 200).reshape(-1, 4)
    assert distance <= np.linalg.norm((dense - pose)[:, :3], axis=1).min() + 1e-5
    nearest_point = interpolate_path(path, compute_arc_lengths(path), arc_length)
    np.testing.assert_allclose(np.linalg.norm((nearest_point - pose)[:3]), distance, atol=1e-5)


def test_left_is_positive_y():
    facing_north = np.array([0, 0, 0, np.pi / 2])
    np.testing.assert_allclose(to_body(np.array([-2.0, 5, 1, np.pi / 2]), facing_north), [5, 2, 1, 0], atol=1e-12)


@given(FLOATS)
def test_wrap_angle_preserves_direction(angle):
    assert -np.pi <= wrap_angle(angle) <= np.pi
    assert abs(np.exp(1j * wrap_angle(angle)) - np.exp(1j * angle)) < 1e-9


@given(arrays(float, (5, 3), elements=FLOATS), st.floats(1, 50))
def test_resample_path_preserves_endpoints_and_limits_spacing(path, spacing):
    points = resample_path(path, spacing)
    np.testing.assert_allclose(points[[0, -1]], path[[0, -1]], atol=1e-6)
    assert (np.diff(compute_arc_lengths(points)) <= spacing + 1e-6).all()


def test_heading_follows_horizontal_steps_and_is_constant_in_climb():
    points = np.array([[0.0, 0, 3], [0, 3, 3], [0.1, 3, 6], [-3, 3, 6]])
    np.testing.assert_allclose(add_headings(points, np.array([0, 0, 0, 0.3]))[:, 3], [0.3, np.pi / 2, np.pi / 2, np.pi])
