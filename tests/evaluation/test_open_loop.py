import json
import re
import weakref

import numpy as np
import pytest
from PIL import Image

from flyvla.config.evaluation import EvalConfig
from flyvla.datamodules.source import Source
from flyvla.episode import Camera, Episode, Frames
from flyvla.evaluation.evaluate import evaluate
from flyvla.loading import open_pilot
from flyvla.runtime.pilot import Pilot
from flyvla.waypoints import Plan

FRAME_COUNT = 3970


class LongEpisodeSource(Source):
    def read(self, split):
        steps = np.arange(FRAME_COUNT)
        poses = np.outer(steps, [3.0, 0, 0, 0])
        frames = Frames(steps, poses, [Image.new("RGB", (256, 8))] * FRAME_COUNT)
        episode = Episode(
            id="long",
            scene="scene",
            instruction="Fly.",
            camera=Camera(fov=1, pitch=0, width=256, height=8),
            poses=poses,
            goals=poses[-1:, :3],
            arrivals=steps[-1:],
            frames=frames,
        )
        return [episode]


def test_long_episode_scores_every_frame_with_bounded_memory(stored_policy, tmp_path, monkeypatch):
    pilot = open_pilot(stored_policy)
    live_images = weakref.WeakValueDictionary()
    live_counts = []

    def make_pixels(self, image, camera):
        pixels = np.array(image)
        live_images[id(pixels)] = pixels
        return pixels

    def plan_hover(self, missions, *_, **__):
        live_counts.append(len(live_images))
        return [Plan(np.zeros((12, 4)), np.zeros(12))]

    monkeypatch.setattr(Pilot, "preprocess", make_pixels)
    monkeypatch.setattr(Pilot, "step_all", plan_hover)
    metrics = evaluate(pilot, LongEpisodeSource(), EvalConfig(), tmp_path, title="")["unseen"]
    remaining_steps = np.arange(FRAME_COUNT)
    assert metrics["fde"] == pytest.approx(3 * np.minimum(remaining_steps, 12).mean(), abs=0.01)
    assert len(live_counts) == FRAME_COUNT and max(live_counts) < 800
    page = (tmp_path / "report.html").read_text()
    markers = json.loads(re.search('data-markers="(.*?)"', page)[1])
    assert (len(markers), markers[0][0], markers[-1][0]) == (256, 0, 3 * (FRAME_COUNT - 1))
    assert page.count('<polyline class="trajectory"') == 256
