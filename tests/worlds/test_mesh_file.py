import numpy as np
import pytest
import trimesh
from PIL import Image

from flyvla.episode import Camera
from flyvla.errors import UserError
from flyvla.worlds.mesh_file import MeshFileConfig, MeshFileWorld

CAMERA = Camera(fov=np.pi / 2, pitch=0, width=16, height=16)
POSE = np.array([[0, -10, 10, np.pi / 2]])
# As they appear from POSE.
QUADRANT_COLORS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)


def create_wall(up="z", scale=1.0, offset=0.0, **mesh_arguments):
    """Return a 20 m square that faces south, with its vertices counterclockwise from the bottom left."""
    vertices = np.array([[-10, 0, 0], [10, 0, 0], [10, 0, 20], [-10, 0, 20]]) / scale + offset
    return trimesh.Trimesh(
        vertices[:, [0, 2, 1]] if up == "y" else vertices, [[0, 1, 2], [0, 2, 3]], process=False, **mesh_arguments
    )


def create_texture_visual(texture, **material_arguments):
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(texture), **material_arguments)
    return trimesh.visual.TextureVisuals(uv=[[0, 0], [1, 0], [1, 1], [0, 1]], material=material)


def load_world(file, **settings):
    return MeshFileWorld(MeshFileConfig(str(file), **settings))


def render_quadrant_colors(world, pose=POSE):
    return world.render(pose, CAMERA).colour[0, 3::9, 3::9]


@pytest.mark.parametrize(("name", "up", "scale"), [("a.glb", None, 1), ("a.obj", "y", 0.01), ("a.obj", "Z", 1)])
def test_texture_is_upright_and_not_mirrored(tmp_path, name, up, scale):
    visual = create_texture_visual(QUADRANT_COLORS.repeat(8, 0).repeat(8, 1))
    create_wall((up or "y").lower(), scale, visual=visual).export(tmp_path / name)
    world = load_world(tmp_path / name, up=up, scale=scale, sun=None)
    np.testing.assert_allclose(render_quadrant_colors(world), QUADRANT_COLORS, atol=3)


def test_vertex_colors_are_interpolated_and_utm_coordinates_keep_precision(tmp_path):
    offset = np.array([600_000.3, 5_700_000.3, 0])
    vertex_colors = [(255, 0, 0), (0, 0, 255), (0, 0, 255), (255, 0, 0)]
    create_wall(offset=offset, vertex_colors=vertex_colors).export(tmp_path / "a.obj")
    world = load_world(tmp_path / "a.obj", up="z", sun=None)
    pose = POSE + np.append(offset, 0)
    np.testing.assert_allclose(render_quadrant_colors(world, pose)[0], [(199, 0, 56), (56, 0, 199)], atol=3)
    assert np.linalg.norm(world.clearance(pose[:, :3] + (0, 0.2, 0), 20)) == pytest.approx(9.8, abs=1e-3)
    assert world.collides(pose[:, :3], pose[:, :3] + (0, 15, 0)).all()


def test_fine_texture_is_mipmapped_and_alpha_mask_is_transparent(tmp_path):
    texture = np.full((256, 256, 4), 255, np.uint8)
    texture[::2, :, :3] = 0
    texture[:, 128:, 3] = 0
    create_wall("y", visual=create_texture_visual(texture, alphaMode="MASK")).export(tmp_path / "a.glb")
    output = load_world(tmp_path / "a.glb", sun=None).render(POSE, CAMERA)
    np.testing.assert_allclose(output.colour[0, :, :7], 128, atol=3)
    assert np.isinf(output.depth[0, :, 9:]).all()


def test_up_axis_is_required_for_obj():
    with pytest.raises(UserError, match="expected the up axis"):
        MeshFileConfig("a.obj")


def test_damaged_or_missing_texture_is_rejected(tmp_path):
    create_wall(visual=create_texture_visual(QUADRANT_COLORS)).export(tmp_path / "a.obj")
    texture_file = next(tmp_path.glob("*.png"))
    texture_file.write_text("invalid content")
    with pytest.raises(UserError, match=r"needs .*\.png \(UnidentifiedImageError"):
        load_world(tmp_path / "a.obj", up="z")
    texture_file.unlink()
    with pytest.raises(UserError, match=r"needs .*\.png"):
        load_world(tmp_path / "a.obj", up="z")


@pytest.mark.parametrize(
    ("name", "message"),
    [("cloud.ply", "no triangles"), ("zeros.glb", "zero extent"), ("damaged.glb", "cannot be read")],
)
def test_file_without_valid_geometry_is_rejected(tmp_path, name, message):
    create_wall(scale=np.inf).export(tmp_path / "zeros.glb")
    trimesh.PointCloud(np.eye(3)).export(tmp_path / "cloud.ply")
    (tmp_path / "damaged.glb").write_text("invalid content")
    with pytest.raises(UserError, match=message):
        load_world(tmp_path / name, up="z")


def test_real_house_model_is_upright(real_data_directory):
    world = load_world(real_data_directory / "scenes/house.glb", scale=100)
    np.testing.assert_allclose(world.bounds, [[-25.1, -25.2, -0.2], [25.1, 25.2, 18.5]], atol=0.1)
    depth = world.render(np.array([[-80, 0, 9, 0]]), Camera(fov=0.8, pitch=0, width=96, height=64)).depth[0]
    widths = np.isfinite(depth).sum(axis=1)
    widths = widths[widths > 0]
    # The narrow roof ridge is at the top of the image, and the wide ground disk is at the bottom.
    assert widths[:3].max() < widths.max() / 2 and widths.argmax() > len(widths) * 2 / 3
