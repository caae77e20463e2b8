import inspect
import pickle

import gsplat
import numpy as np
import pytest
import torch
from gsplat.cuda._torch_impl import _fully_fused_projection

from flyvla.episode import Camera
from flyvla.errors import UserError
from flyvla.worlds import splat
from flyvla.worlds.asset_config import SceneAssetConfig
from flyvla.worlds.rendering.mesh import MeshWorld
from flyvla.worlds.rendering.primitives import create_colored_mesh, revolve_profile
from flyvla.worlds.splat import SplatWorld, compute_intrinsics, compute_view_matrices, read_gaussians

CAMERA = Camera(fov=np.radians(70), pitch=-0.3, width=160, height=96)
POSE = np.array([[5.0, -8, 20, 2.0]])
# In the upper left quadrant of the image.
WORLD_POSITION = np.array([-22.0, 22, 16])
# The same point in a file with half-meter units and y down, as in COLMAP.
FILE_POSITION = 2 * np.array([WORLD_POSITION[0], -WORLD_POSITION[2], WORLD_POSITION[1]])


def write_splat(path, rest_count=9, **overrides):
    """Write one red Gaussian to `path`, and return its config. An override of None removes that property."""
    values = dict(zip("xyz", FILE_POSITION, strict=True)) | {"f_dc_0": 1.7, "f_dc_1": -1.7, "f_dc_2": -1.7}
    values |= {f"f_rest_{index}": index / 1000 for index in range(rest_count)} | {"opacity": 4.0}
    values |= {f"scale_{index}": np.log(2.0) for index in range(3)} | {f"rot_{index}": index == 0 for index in range(4)}
    values = {name: value for name, value in (values | overrides).items() if value is not None}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "element vertex 1",
        *(f"property float {name}" for name in values),
    ]
    path.write_bytes("\n".join([*header, "end_header", ""]).encode() + np.array(list(values.values()), "<f4").tobytes())
    return SceneAssetConfig(str(path), up="-y", scale=0.5)


def compute_expected_pixel():
    """Return the (column, row) at which `MeshWorld` renders a small object at WORLD_POSITION."""
    z = WORLD_POSITION[2]
    triangles = revolve_profile(WORLD_POSITION[:2], [(0, z - 1), (1, z), (0, z + 1)], side_count=8)
    world = MeshWorld(create_colored_mesh(triangles, (1, 0, 0)), landmarks=[], half_width=50, sun_direction=None)
    return np.argwhere(np.isfinite(world.render(POSE, CAMERA).depth[0])).mean(axis=0)[::-1] + 0.5


def test_reader_applies_activations_and_reorders_harmonics(tmp_path):
    gaussians = read_gaussians(write_splat(tmp_path / "a.ply").file)
    np.testing.assert_allclose(gaussians.scales, 2.0, rtol=1e-6)
    np.testing.assert_allclose(gaussians.opacities, 0.982, atol=1e-3)
    assert gaussians.rotations.tolist() == [[1, 0, 0, 0]]
    np.testing.assert_allclose(1000 * gaussians.harmonics[0, 1:], [[0, 3, 6], [1, 4, 7], [2, 5, 8]], atol=1e-4)
    assert read_gaussians(write_splat(tmp_path / "b.ply", rest_count=0).file).harmonics.shape == (1, 1, 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"opacity": None}, "no opacity"),
        ({"rest_count": 5}, "5 f_rest"),
        ({"x": np.nan}, "all its Gaussians have a NaN"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        SplatWorld(write_splat(tmp_path / "a.ply", **overrides))


def test_gaussian_with_nan_is_dropped_and_reported(tmp_path, capsys):
    header, _, valid_row = write_splat(tmp_path / "a.ply").file.read_bytes().partition(b"end_header\n")
    invalid_row = write_splat(tmp_path / "a.ply", scale_1=np.nan).file.read_bytes()[-len(valid_row) :]
    (tmp_path / "a.ply").write_bytes(
        header.replace(b"vertex 1", b"vertex 2") + b"end_header\n" + invalid_row + valid_row
    )
    np.testing.assert_allclose(read_gaussians(tmp_path / "a.ply").scales, [[2, 2, 2]], rtol=1e-6)
    assert "dropped 1 of 2 Gaussians" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("name", "properties"), [("a.spz", {}), ("a.ply", {"packed_position": 0})])
def test_compressed_splat_error_names_converter(tmp_path, name, properties):
    with pytest.raises(UserError, match=r"compressed splat.*splat-transform"):
        SplatWorld(write_splat(tmp_path / name, **properties))


def test_gsplat_projection_matches_mesh_world(tmp_path):
    config = write_splat(tmp_path / "a.ply")
    _, pixels, depths, *_ = _fully_fused_projection(
        means=torch.tensor(FILE_POSITION[None]),
        covars=torch.tensor(np.eye(3)[None]),
        viewmats=torch.tensor(compute_view_matrices(POSE, CAMERA, config)),
        Ks=torch.tensor(compute_intrinsics(CAMERA)[None]),
        width=CAMERA.width,
        height=CAMERA.height,
    )
    np.testing.assert_allclose(pixels[0, 0], compute_expected_pixel(), atol=0.5)
    assert pixels[0, 0, 0] < 60 and pixels[0, 0, 1] < 36 and depths > 0


def test_render_arguments_match_gsplat_signature(tmp_path, monkeypatch):
    def rasterize_empty_view(**arguments):
        inspect.signature(gsplat.rasterization).bind(**arguments)
        shape = (1, arguments["height"], arguments["width"])
        return torch.zeros(*shape, 4), torch.zeros(*shape, 1), {}

    monkeypatch.setattr(splat, "_import_gsplat", lambda: (torch, rasterize_empty_view))
    monkeypatch.setattr(splat, "_to_cuda", torch.tensor)
    output = SplatWorld(write_splat(tmp_path / "a.ply")).render(POSE.repeat(2, axis=0), CAMERA)
    assert output.colour.shape == (2, CAMERA.height, CAMERA.width, 3) and np.isinf(output.depth).all()
    np.testing.assert_allclose(output.colour[0, 0, 0] / 255, splat.SKY_COLOR, atol=0.01)


def test_opaque_gaussian_is_obstacle(tmp_path):
    starts = WORLD_POSITION + np.array([[-5, 0, 0], [-5, 0, 3]])
    world = pickle.loads(pickle.dumps(SplatWorld(write_splat(tmp_path / "a.ply"))))
    assert world.checks_collisions
    assert world.collides(starts, starts + np.array([10, 0, 0])).tolist() == [True, False]


@pytest.mark.cuda
def test_render_has_expected_color_and_depth(tmp_path):
    output = SplatWorld(write_splat(tmp_path / "a.ply")).render(POSE, CAMERA)
    column, row = compute_expected_pixel().astype(int)
    red, green, _ = output.colour[0, row, column]
    assert red > 200 > 80 > green and np.isinf(output.depth[0, -1, -1])
    assert output.depth[0, row, column] == pytest.approx(np.linalg.norm(WORLD_POSITION - POSE[0, :3]), rel=0.02)
