import numpy as np
import pytest

from flyvla.episode import Camera, Landmark
from flyvla.worlds.city import build_city
from flyvla.worlds.rendering.mesh import MeshWorld, TriangleMesh
from flyvla.worlds.rendering.primitives import create_colored_mesh, create_walls

CAMERA = Camera(fov=np.pi / 2, pitch=0, width=64, height=32)


@pytest.fixture(scope="module")
def two_tower_world():
    """A red tower 50 m north and 25 m west of the origin, which occludes a blue tower from there."""
    landmarks = [
        Landmark("red", "tower", "tall", x=-25, y=50, top=40),
        Landmark("blue", "tower", "tall", x=-50, y=100, top=40),
    ]
    colors = [(1, 0, 0), (0, 0, 1)]
    meshes = [
        create_colored_mesh(
            create_walls(np.array([landmark.x, landmark.y]), half_size=5, height=40),
            colors[index],
            landmark_id=index + 1,
        )
        for index, landmark in enumerate(landmarks)
    ]
    return MeshWorld(TriangleMesh.concatenate(meshes), landmarks, half_width=100, sun_direction=np.array([0, -1.0, 1]))


def test_render_matches_pinhole_projection(two_tower_world):
    output = two_tower_world.render(np.array([[0, 0, 10, np.pi / 2]]), CAMERA)
    rows, columns = np.nonzero(output.landmark_ids[0] == 1)
    # The focal length is 32 pixels, and the near wall is 45 m ahead.
    assert columns.min() == round(32 - 32 * 30 / 45) and rows.max() + 1 == round(16 + 32 * 10 / 45)
    assert output.depth[0, 16, 14] == pytest.approx(45 * np.hypot(1, 17.5 / 32), rel=1e-3)
    assert output.colour[0, 16, 14, 0] > 200 > 50 > output.colour[0, 16, 14, 2]
    assert np.isinf(output.depth[0, :, 40:]).all()


def test_long_step_does_not_tunnel_through_wall(two_tower_world):
    starts = np.array([[-25.0, 0, 10], [-19.5, 0, 10], [-18, 0, 10], [-25, 0, 42]])
    assert two_tower_world.collides(starts, starts + np.array([0, 70, 0])).tolist() == [True, True, False, False]


def test_occluded_landmark_is_not_visible(two_tower_world):
    is_visible = two_tower_world.check_landmark_visibility(np.array([[0.0, 0, 10], [-80, 60, 10]]))
    assert is_visible.tolist() == [[True, False], [True, True]]


def test_map_shows_each_landmark_at_its_position():
    city = build_city(3)
    top_down = city.map()
    for landmark in city.landmarks:
        offset = np.array([top_down.north - landmark.y, landmark.x - top_down.west])
        row, column = (offset / top_down.extent * len(top_down.image)).astype(int)
        assert np.ptp(top_down.image[row - 2 : row + 3, column - 2 : column + 3].mean(axis=(0, 1))) > 60


def test_city_is_determined_by_seed_and_batched_render_matches_single_renders():
    poses = np.column_stack([np.zeros((5, 2)), np.full(5, 45), np.arange(5)])
    batch = build_city(1).render(poses, CAMERA).colour
    np.testing.assert_array_equal(batch, [build_city(1).render(pose[None], CAMERA).colour[0] for pose in poses])
    assert (batch != build_city(2).render(poses, CAMERA).colour).any()
