import multiprocessing
import pickle

import numpy as np
import trimesh
from PIL import Image

from flyvla.config.registry import WORLD
from flyvla.config.schema import load_recipe
from flyvla.episode import Camera
from flyvla.policy.serialization import load_policy
from flyvla.training.runner import train
from flyvla.worlds.city import build_city

CAMERA = Camera(fov=np.pi / 2, pitch=-0.2, width=128, height=64)
POSE = np.array([[-30.0, 0, 8, 0]])


def copy_by_pickling(world):
    return pickle.loads(pickle.dumps(world))


def test_mesh_worlds_render_and_collide_identically_after_pickling(tmp_path):
    box = trimesh.creation.box([20, 20, 20])
    box.visual = trimesh.visual.TextureVisuals(uv=box.vertices[:, 1:] / 20, image=Image.effect_noise((16, 16), 60))
    box.export(tmp_path / "box.glb")
    for world in (
        build_city(0),
        WORLD.parse_section({"type": "mesh", "path": str(tmp_path / "box.glb")}, "world").build(),
    ):
        copied = copy_by_pickling(world)
        np.testing.assert_equal(vars(copied.render(POSE, CAMERA)), vars(world.render(POSE, CAMERA)))
        np.testing.assert_array_equal(copied.clearance(POSE[:, :3], 50), world.clearance(POSE[:, :3], 50))
        assert copied.identity == world.identity


def test_connected_simulator_world_reconnects_after_pickling(start_simulator):
    world = WORLD.parse_section({"type": "airsim", "port": start_simulator("airsim").port}, "world").build()
    expected = world.render(POSE, CAMERA).colour
    copied = copy_by_pickling(world)
    world.close()
    np.testing.assert_array_equal(copied.render(POSE, CAMERA).colour, expected)


def test_site_trains_with_spawned_worker(write_site, tmp_path, request):
    previous_method = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(previous_method, force=True))
    multiprocessing.set_start_method("spawn", force=True)
    overrides = [
        *write_site(tmp_path),
        "data.episodes=2",
        f"data.cache={tmp_path / 'cache'}",
        "start=null",
        "stages.sft={steps: 2, batch_size: 2, micro_batch_size: 2}",
        "machine={workers: 1, accelerator: cpu, devices: 1}",
    ]
    assert load_policy(train(load_recipe("site", overrides), tmp_path / "run")).trained_steps == 2
