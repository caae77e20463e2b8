import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.frame_loaders import create_rendered_frames
from flyvla.datamodules.source import Source
from flyvla.datamodules.views import reproject_episodes
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError
from flyvla.policy.observation import move_to_device
from flyvla.worlds import RenderOutput, World

BUILDER_MODULE = """
from flyvla.datamodules.targets import TargetBuilder

class LateralPosition(TargetBuilder):
    def build(self, episode, frame_index):
        return episode.frames.poses[frame_index, 1]

    def mirror(self, value):
        return -value
"""


class WallWorld(World):
    """A slanted wall, whose brightness at each pixel equals its distance in meters."""

    supports_depth = True

    def render(self, poses, camera):
        rays = camera.compute_rays()
        rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
        normal = np.array([1.0, 0.3, 0.2])
        depth = np.stack([(80 - pose[:3] @ normal) / (rays @ camera.compute_axes(pose[3]) @ normal) for pose in poses])
        return RenderOutput(np.repeat(depth[..., None], 3, axis=-1).clip(0, 255).round().astype(np.uint8), depth)


class ColorOnlyWorld(WallWorld):
    supports_depth = False


class SingleEpisodeSource(Source):
    def __init__(self, world):
        self._world = world

    def read(self, split):
        camera = Camera(fov=math.radians(80), pitch=0.0, width=320, height=240)
        poses = np.arange(4)[:, None] * np.array([3.0, 1.0, 0.0, 0.05])
        episode = Episode(
            id="wall/1",
            scene="wall",
            instruction="Fly on.",
            camera=camera,
            poses=poses,
            goals=poses[-1:, :3],
            arrivals=np.array([3]),
            frames=create_rendered_frames(WallWorld(), np.arange(4), poses, camera),
            has_generated_text=True,
        )
        return [episode]

    def world(self, scene):
        return self._world


def build_dataset(policy, source, target_name, episodes=None):
    episodes = episodes or source.read("train")
    return NavigationDataset(
        episodes, policy.preprocessor, policy.config.waypoints, target_names=[target_name], source=source
    )


@pytest.mark.parametrize(
    "view", [None, Camera(math.radians(50), math.radians(-10), 200, 150)], ids=["resized", "reprojected"]
)
def test_depth_is_aligned_with_the_image_with_and_without_mirroring(make_policy, view):
    policy = make_policy()
    source = SingleEpisodeSource(WallWorld())
    episodes = source.read("train")
    if view:
        episodes = reproject_episodes(episodes, [view], policy.config.observation.image_size)
    dataset = build_dataset(policy, source, "depth", episodes)
    # The same frame repeats, so that a cached mirror image would be detected.
    batch = dataset.build_batch([(2, True), (2, False), (2, True), (0, False)])
    depth = batch.targets["depth"]
    torch.testing.assert_close(depth, batch.observation.images[..., 0].float(), atol=2, rtol=0)
    assert (depth[0] - depth[1]).abs().max() > 10


@pytest.mark.parametrize(("world", "cause"), [(None, "has no world"), (ColorOnlyWorld(), "renders no depth")])
def test_source_without_depth_is_rejected_when_the_dataset_is_built(make_policy, world, cause):
    with pytest.raises(UserError, match=f'"depth" target, but scene wall of episode wall/1 .*{cause}'):
        build_dataset(make_policy(), SingleEpisodeSource(world), "depth")


def test_depth_is_rendered_in_workers_unless_the_world_is_a_simulator(make_policy):
    world = WallWorld()
    dataset = build_dataset(make_policy(), SingleEpisodeSource(world), "depth")
    loader = DataLoader([(2, False)], collate_fn=dataset.build_batch, num_workers=1)
    assert torch.equal(next(iter(loader)).targets["depth"], dataset.build_batch([(2, False)]).targets["depth"])
    world.address = "mock simulator"
    with pytest.raises(UserError, match=r"machine\.workers=0"):
        next(iter(loader))


def test_from_policy_requests_the_targets_of_its_heads(make_policy):
    episodes = SingleEpisodeSource(None).read("train")
    with pytest.raises(UserError, match=r"no landmark ids.*heads\.grounding=null"):
        NavigationDataset.from_policy(episodes, make_policy())
    targets = (
        NavigationDataset.from_policy(episodes, make_policy("heads.grounding=null")).build_batch([(0, False)]).targets
    )
    with pytest.raises(KeyError, match="target_names"):
        targets["depth"]


def test_target_builder_can_be_named_by_import_path(make_policy, tmp_path, monkeypatch):
    (tmp_path / "lateral_target.py").write_text(BUILDER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    name = "lateral_target:LateralPosition"
    dataset = build_dataset(make_policy(), SingleEpisodeSource(None), name)
    batch = dataset.build_batch([(2, False), (3, True)])
    assert batch.targets[name].tolist() == [2, -3]
    assert move_to_device(batch, torch.device("meta")).targets[name].is_meta
    assert not dataset.without_extra_targets().build_batch([(2, False)]).targets.extra


@pytest.mark.parametrize(("name", "message"), [("dept", 'Did you mean "depth"'), ("json:loads", "not a subclass")])
def test_invalid_target_name_is_rejected(make_policy, name, message):
    with pytest.raises(UserError, match=message):
        build_dataset(make_policy(), SingleEpisodeSource(None), name)
