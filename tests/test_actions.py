import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.action_scale import OPENFLY_SCALE
from flyvla.actions import ACTIONS, MOVES, NO_ACTION, STOP, ActionHistory, build_action_plan, label_first_actions
from flyvla.datamodules.action_fitting import fit_action_scale
from flyvla.datamodules.readers.openfly import read_annotations
from flyvla.datamodules.reasoning.labels import compute_expert_actions
from flyvla.datamodules.source import Source
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.episode import Camera, Episode
from flyvla.geometry import to_world
from flyvla.replies import format_completion, parse_completion
from flyvla.waypoints import WaypointConfig

PER_STEP_CONFIG = WaypointConfig(spacing=None)
action_sequences = st.lists(st.sampled_from(ACTIONS[1:]), min_size=1, max_size=12)
start_poses = st.tuples(*[st.floats(-500, 500)] * 3, st.floats(-3.14, 3.14)).map(np.array)


def integrate_actions(actions, start=(0, 0, 0, 0)):
    poses = [np.array(start, float)]
    for action in actions:
        poses.append(to_world(np.array(MOVES[action], float), poses[-1]))
    return np.array(poses)


def build_episode(poses):
    camera = Camera(fov=1, pitch=0, width=8, height=8)
    arrivals = np.array([len(poses) - 1])
    return Episode(
        "a", scene="a", instruction="Go.", camera=camera, poses=poses, goals=poses[-1:, :3], arrivals=arrivals
    )


def label_actions(poses, relabel, config=PER_STEP_CONFIG):
    episode = build_episode(poses)
    return [ACTIONS[index] for index in compute_expert_actions(episode, np.arange(len(poses)), poses, config, relabel)]


@given(action_sequences, start_poses)
def test_labels_recover_the_actions_that_generated_a_path(actions, start):
    assert label_actions(integrate_actions(actions, start), 0) == [*actions, "stop"]


@given(action_sequences, st.integers(0, 3))
def test_relabeling_matches_a_naive_loop_and_never_moves_a_stop_earlier(actions, window):
    expected = [
        next((later for later in actions[index : index + window + 1] if later != "straight"), "straight")
        for index in range(len(actions))
    ]
    assert label_actions(integrate_actions(actions), window) == [*expected, "stop"]


def test_openfly_actions_are_recovered_from_its_poses(real_data_directory):
    path = real_data_directory / "openfly" / "annotations.json"
    scan_result = DatasetScanResult.from_items(read_annotations(path))
    records = json.loads(path.read_text())
    names = dict(enumerate(ACTIONS)) | {8: "straight", 9: "straight"}
    invalid_ids = {issue.id for issue in scan_result.issues}
    checked_count = 0
    for record, episode in zip(records, scan_result.episodes, strict=True):
        if episode.id not in invalid_ids and min(record["action"]) >= 0:
            steps = np.cumsum([{8: 2, 9: 3}.get(action, 1) for action in record["action"]]) - 1
            labeled = compute_expert_actions(episode, steps, episode.poses[steps], PER_STEP_CONFIG, 0)
            assert [ACTIONS[index] for index in labeled] == [names[action] for action in record["action"]]
            checked_count += 1
    assert checked_count > 50


@given(action_sequences, start_poses, st.sampled_from([1, 2, 5]))
def test_past_actions_do_not_depend_on_the_rate_of_observation(actions, start, rate):
    poses = integrate_actions(actions, start)
    history = ActionHistory(3, 3.0, poses[0])
    for before, after in itertools.pairwise(poses):
        for pose in np.linspace(before, after, rate + 1)[1:]:
            history.observe(pose)
    assert list(history.actions) == ([NO_ACTION] * 3 + [ACTIONS.index(action) for action in actions])[-3:]


def test_hovering_records_no_action_and_a_jump_takes_constant_time():
    history = ActionHistory(3, 3.0, np.zeros(4))
    for pose in np.random.default_rng(0).normal(size=(500, 4)) * (0.2, 0.2, 0.2, 0.02):
        history.observe(pose)
    assert list(history.actions) == [NO_ACTION] * 3
    history.observe(np.array([3e12, 0, 0, 0]))
    assert [ACTIONS[index] for index in history.actions] == ["straight"] * 3


@pytest.mark.parametrize("action", range(len(ACTIONS)))
def test_action_plan_begins_with_that_action(action):
    plan = build_action_plan(action, np.array(list(MOVES.values())), 3)
    assert label_first_actions(plan) == action and plan.first(1)[1] == (action == STOP)


@given(st.text(min_size=1).filter(lambda text: text.strip() and "<" not in text), st.sampled_from(ACTIONS))
def test_completion_round_trips(reasoning, action):
    completion = parse_completion(format_completion(reasoning, action), True, ACTIONS)
    assert (completion.reasoning, completion.action) == (reasoning.strip(), action)
    assert parse_completion(format_completion(None, action), False, ACTIONS).action == action


@pytest.mark.parametrize(
    "text",
    [
        "",
        "stop",
        "<action>stop</action>",
        "<think> </think><action>stop</action>",
        "<think>a</think><action>land</action>",
        "<think>a</think><action>stop",
        "<think>a</think><action>stop</action> [cut off]",
        "<think>a<think>b</think><action>stop</action>",
        "<think>a</think><action>stop</action><action>straight</action>",
        "<action>stop</action><think>a</think>",
    ],
)
def test_malformed_completion_has_no_action(text):
    assert parse_completion(text, True, ACTIONS).action is None


class EpisodeList(Source):
    def __init__(self, paths):
        self.episodes = [build_episode(poses) for poses in paths]

    def read(self, split):
        return self.episodes


@given(st.lists(action_sequences, min_size=1, max_size=3), start_poses, st.sampled_from([None, 3.0, 4.5]))
def test_openfly_steps_keep_their_scale(action_lists, start, spacing):
    source = EpisodeList([integrate_actions(actions, start) for actions in action_lists])
    assert fit_action_scale(source, WaypointConfig(spacing=spacing)).action_scale == OPENFLY_SCALE


def test_heading_noise_does_not_set_the_turn_threshold():
    steps = np.arange(200)[:, None]
    noisy = steps * [0.2, 0, 0, 0] + np.random.default_rng(0).normal(0, [0, 0, 0, np.radians(0.1)], (200, 4))
    turning = steps[:20] * [0, 0, 0, np.radians(3)]
    config = fit_action_scale(EpisodeList([noisy] * 10 + [turning]), PER_STEP_CONFIG)
    assert (config.action_length, config.action_turn) == (0.2, 3.0)
    assert set(label_actions(noisy, 0, config)) == {"straight", "stop"}
