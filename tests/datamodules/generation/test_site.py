import json

import numpy as np
import pytest

from flyvla.config.schema import load_data_recipe, load_recipe
from flyvla.errors import UserError
from flyvla.evaluation.controls import roll_out_expert
from flyvla.evaluation.trajectory_files import score_trajectories
from flyvla.geometry import to_body
from flyvla.policy.serialization import load_policy
from flyvla.training.runner import train
from flyvla.waypoints import WaypointConfig


@pytest.fixture(scope="module")
def site_overrides(write_site, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    return [*write_site(directory), f"data.cache={directory}", "data.episodes=6", "data.above=[-15,5]"]


def test_routes_are_safe_name_their_landmarks_and_differ_between_splits(site_overrides):
    site = load_data_recipe("site", site_overrides).data.build()
    episodes = site.sample("seen", 30, 0)
    trajectories = roll_out_expert(episodes, site.get_worlds(episodes), WaypointConfig())
    assert score_trajectories(episodes, trajectories, "openflyv2")["sr"] == 100
    assert {len(episode.route) for episode in episodes} == {1, 2}
    for episode in episodes:
        names = [episode.landmarks[index].name for index in episode.route]
        assert all(name in episode.instruction and name not in episode.decoys["wrong_instruction"] for name in names)
    starts = {tuple(episode.poses[0]) for split in site.splits for episode in site.sample(split, 10, 0)}
    assert len(starts) == 30


def test_landmark_id_covers_projected_landmark_position(site_overrides):
    for episode in load_data_recipe("site", [*site_overrides, "data.pitch=-10"]).data.build().read("train"):
        target = episode.landmarks[episode.route[0]]
        landmark_ids = np.asarray(episode.frames.landmark_ids[0])
        axis_point = to_body(np.array([target.x, target.y, target.top - 12, 0]), episode.frames.poses[0])
        column, row = (episode.camera.project(axis_point[:3]) * landmark_ids.shape[::-1]).astype(int)
        assert (
            landmark_ids[row, column] == episode.route[0] + 1
            and 0 < (landmark_ids == landmark_ids[row, column]).mean() < 0.2
        )


def test_site_recipe_runs_sft_flow_rl_and_evaluation(site_overrides, trained_policy, run_cli, tmp_path):
    rl_stage = "stages.rl={objective: flow_rl, tasks: 2, batch_size: 2, held_out: {episodes: 1, times: 1}}"
    training_overrides = [
        *site_overrides,
        f"start={trained_policy}",
        "observation={history: 2, image_size: [128, 64]}",
        "stages.sft={steps: 2, batch_size: 4}",
        rl_stage,
    ]
    policy_directory = train(load_recipe("site", training_overrides), tmp_path / "run")
    assert [round(np.degrees(camera.pitch)) for camera in load_policy(policy_directory).cameras] == [-20]
    run_cli("eval", policy_directory, "eval.episodes=2", "--baseline", trained_policy, "--out", tmp_path / "eval")
    controls = json.loads((tmp_path / "eval/metrics.json").read_text())["seen"]["controls"]
    assert set(controls) == {"baseline", "expert", "blind", "wrong_instruction"}


def test_landmark_table_invalidates_cache_and_is_validated_against_world(write_site, tmp_path):
    overrides = write_site(tmp_path)
    original_directory = load_data_recipe("site", overrides).data.build().cache_directory
    table_path = tmp_path / "landmarks.csv"
    table_path.write_text(table_path.read_text().replace("the ", "that ", 1))
    assert load_data_recipe("site", overrides).data.build().cache_directory != original_directory
    with pytest.raises(UserError, match=r"is not near any surface.*`up` and `scale`"):
        load_data_recipe("site", [*overrides, "data.world.up=y"]).data.build()
    table_path.write_text(table_path.read_text() + table_path.read_text().splitlines()[1].upper())
    with pytest.raises(UserError, match=r"line 12: .* is there twice"):
        load_data_recipe("site", overrides).data.build()
