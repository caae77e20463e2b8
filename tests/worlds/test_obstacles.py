import numpy as np
import pypcd4
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from flyvla.config.registry import WORLD
from flyvla.errors import UserError
from flyvla.worlds import World
from flyvla.worlds.city import build_city


def create_wall(spacing):
    """Return a grid of points at x = 10, with y from -12 to 12 and z from 0 to 24."""
    y, z = np.meshgrid(*[np.arange(0, 24.01, spacing)] * 2)
    return np.column_stack([np.full(y.size, 10.0), y.ravel() - 12, z.ravel()])


def write_cloud(file, points, encoding="binary"):
    if file.suffix == ".ply":
        trimesh.PointCloud(points).export(file)
    else:
        pypcd4.PointCloud.from_xyz_points(points.astype(np.float32)).save(file, pypcd4.Encoding(encoding))
    return file


def build_simulator_world(file, scale=1.0):
    """Return an AirSim world with the obstacles of `file`. It never connects, because nothing is rendered."""
    return WORLD.parse_section(
        {"type": "airsim", "obstacles": {"path": str(file), "up": "z", "scale": scale}}, "world"
    ).build()


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.pcd", "ascii"), ("a.pcd", "binary"), ("a.pcd", "binary_compressed"), ("a.ply", None)]
)
def test_point_cloud_collides_only_with_intersecting_segments(tmp_path, name, encoding):
    world = build_simulator_world(write_cloud(tmp_path / name, 100 * create_wall(0.5), encoding), scale=0.01)
    starts = np.array([[0.0, 0, 10], [0, 13.5, 10], [0, 0, 25.5], [-12, 0, 10]])
    assert world.collides(starts, starts + np.array([20, 0, 0])).tolist() == [True, False, False, False]
    np.testing.assert_allclose(world.clearance(np.array([[7.0, 0, 10]]), 5), [[-3, 0, 0]], atol=1e-5)
    assert world.checks_collisions


@settings(max_examples=20, deadline=None, derandomize=True)
@given(spacing=st.floats(0.5, 6), length=st.floats(11, 20))
def test_drone_cannot_pass_between_points_of_sparse_cloud(tmp_path_factory, spacing, length):
    world = build_simulator_world(write_cloud(tmp_path_factory.mktemp("cloud") / "a.pcd", create_wall(spacing)))
    cell_center = np.array([[0, 1.5 * spacing - 12, 1.5 * spacing]])
    assert world.collides(cell_center, cell_center + np.array([length, 0, 0])).all()


def test_invalid_points_are_reported_and_truncated_file_is_rejected(tmp_path, capsys):
    file = write_cloud(tmp_path / "a.pcd", np.vstack([create_wall(12), [np.nan] * 3]))
    np.testing.assert_array_equal(build_simulator_world(file).bounds, [[10, -12, 0], [10, 12, 24]])
    assert "dropped 1 of 10 points" in " ".join(capsys.readouterr().err.split())
    file.write_bytes(file.read_bytes()[:-24])
    with pytest.raises(UserError, match="8 of 10 points"):
        build_simulator_world(file)


def test_checks_collisions_is_true_only_with_geometry():
    class RenderOnlyWorld(World):
        def render(self, poses, camera):
            raise NotImplementedError

    assert build_city(0).checks_collisions
    assert not RenderOnlyWorld().checks_collisions
    assert not WORLD.parse_section({"type": "airsim"}, "world").build().checks_collisions
