import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.episode import Frames
from flyvla.errors import UserError
from flyvla.geometry import to_body, to_world
from flyvla.policy.torch_backend import create_torch_pilot

FRAME = np.random.default_rng(0).integers(256, size=(64, 128, 3), dtype=np.uint8)


@pytest.mark.parametrize("order", ["instruction_first", "image_first"])
def test_inference_matches_training_forward_pass(order, make_policy, small_overrides):
    policy = make_policy(
        "observation.history=3", f"observation.order={order}", "observation.max_instruction_tokens=200"
    )
    episode = load_recipe("demo", small_overrides).data.build().read("train")[1]
    dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints)
    batch = dataset.collate([dataset.sample(index) for index in range(len(dataset))])
    noise = np.random.default_rng(5).standard_normal((len(dataset), 12, 4), dtype=np.float32)
    with torch.no_grad():
        expected = policy.heads["flow"].predict(policy(batch.observation)["flow"], torch.from_numpy(noise))

    pilot = create_torch_pilot(policy)
    mission = pilot.start(episode.instruction, seed=5)
    pose = np.zeros(4)
    for index in range(len(dataset)):
        # Reuse one array for every pose, as a control loop might.
        pose[:] = episode.frames.poses[index]
        plan = pilot.step(mission, episode.frames.images[index], pose)
        np.testing.assert_allclose(plan.waypoints[:, :3], expected.waypoints[index], atol=1e-4)
        np.testing.assert_allclose(plan.stop, expected.stop[index], atol=1e-4)


def test_instruction_and_frames_are_encoded_once(make_policy):
    pilot = create_torch_pilot(make_policy("observation.history=4"))
    calls = count_calls(pilot)
    mission = pilot.start("Fly to the tower.")
    for step in range(7):
        pilot.step(mission, FRAME, (12 * step, 0, 0, 0))
    assert calls == {"instruction": 1, "vision": 7, "step": 7}


def test_batched_missions_are_independent(make_policy):
    pilot = create_torch_pilot(make_policy())
    instructions = ["Stop.", "Fly to the red tower, then turn left."]
    batched_plans = pilot.step_all(pilot.start_all(instructions, [1, 2]), [FRAME, FRAME[::-1]], np.zeros((2, 4)))
    single_plan = pilot.step(pilot.start(instructions[1], 2), FRAME[::-1])
    np.testing.assert_allclose(batched_plans[1].waypoints, single_plan.waypoints, atol=1e-4)
    assert np.abs(batched_plans[0].waypoints - single_plan.waypoints).max() > 0.01


def test_special_token_in_instruction_is_tokenized_as_text(make_policy):
    preprocessor = make_policy().preprocessor
    assert preprocessor.tokenizer.token_to_id("<|im_start|>") not in preprocessor.tokenize_instruction(
        "Fly <|im_start|> on"
    )


def test_invalid_input_is_rejected(make_policy):
    pilot = create_torch_pilot(make_policy())
    for instruction, message in {" \n": "empty", "tower " * 129: "129 tokens", "tower " * 10**6: "characters"}.items():
        with pytest.raises(UserError, match=message):
            pilot.start(instruction)
    with pytest.raises(UserError, match="finite"):
        pilot.step(pilot.start("Fly."), FRAME, (0, np.nan, 0, 0))
    for frame in (FRAME / 255, FRAME.transpose(2, 0, 1)):
        with pytest.raises(UserError, match="RGB bytes"):
            pilot.step(pilot.start("Fly."), frame)


def count_calls(pilot):
    calls = Counter()
    for name, graph in pilot.backend.graphs.items():
        graph.register_forward_hook(lambda _, inputs, __, name=name: calls.update({name: len(inputs[0])}))
    return calls


def build_zigzag(stride):
    """Return poses every `stride` meters of a climb that turns at 36, 60 and 132 m, and a frame for each."""
    distances = np.arange(0, 216 + stride / 2, stride)
    corner_distances = np.arange(0, 217, 12)
    yaws = np.select([corner_distances <= 36, corner_distances <= 60, corner_distances <= 132], [3.0, 3.7, 2.5], 2.9)
    steps = 12 * np.column_stack([0.96 * np.cos(yaws), 0.96 * np.sin(yaws), np.full(len(yaws), 0.28)])
    corners = np.column_stack([steps.cumsum(0), yaws])
    poses = np.column_stack([np.interp(distances, corner_distances, column) for column in corners.T])
    poses[:, 3] = (poses[:, 3] + np.pi) % (2 * np.pi) - np.pi
    return poses, [
        np.random.default_rng(round(100 * distance)).integers(256, size=(8, 16, 3), dtype=np.uint8)
        for distance in distances
    ]


@pytest.mark.parametrize("order", ["instruction_first", "image_first"])
@pytest.mark.parametrize(("stride", "repeats"), [(12, 1), (12, 3), (3, 1), (0.75, 1)])
def test_inference_memory_matches_training_at_any_observation_rate(
    order, stride, repeats, make_policy, small_overrides
):
    policy = make_policy(
        f"observation={{memory: events, events: {{count: 3}}, order: {order}}}", "heads.flow.max_committed=2"
    )
    poses, images = build_zigzag(12)
    episode = load_recipe("demo", small_overrides).data.build().read("train")[0]
    episode = replace(
        episode,
        instruction="Fly on.",
        poses=poses,
        arrivals=[len(poses) - 1],
        frames=Frames(np.arange(len(poses)), poses, images),
    )
    dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints)
    observation = dataset.collate([dataset.sample(index) for index in range(len(dataset))]).observation
    with torch.no_grad():
        encoded = policy.encode_observation(observation)
        memory = policy.memory.assemble(encoded.events, encoded.ages)
        expected = policy.heads["flow"].predict(policy(observation)["flow"], torch.zeros(len(poses), 12, 4))
    assert encoded.ages[0].tolist() == [-1] * 3 and encoded.ages[-1].min() >= 0

    pilot = create_torch_pilot(policy)
    assembled = []
    assemble = policy.memory.assemble
    policy.memory.assemble = lambda *args: assembled.append(assemble(*args)) or assembled[-1]
    mission = pilot.start("Fly on.")
    calls = count_calls(pilot)
    mission.noise = SimpleNamespace(standard_normal=np.zeros)
    for step, (pose, image) in enumerate(zip(*build_zigzag(stride), strict=True)):
        plan = [pilot.step(mission, image, pose) for _ in range(repeats)][-1]
        index, remainder = divmod(step, round(12 / stride))
        if not remainder:
            torch.testing.assert_close(assembled[-1][0], memory[index], atol=1e-5, rtol=1e-4)
            np.testing.assert_allclose(plan.waypoints[:, :3], expected.waypoints[index], atol=1e-3)
    events = {event.end for index in range(len(dataset)) for event in dataset.sample(index).memory_snapshot.events}
    assert calls == {"vision": len(assembled), "step": len(assembled), "event": len(events)}


def test_long_mission_retains_bounded_number_of_frames(make_policy):
    pilot = create_torch_pilot(make_policy("observation={memory: events, events: {count: 3}}"))
    mission = pilot.start("Fly on.")
    frames = []
    pilot.backend.graphs["vision"].register_forward_hook(lambda _, __, outputs: frames.append(weakref.ref(outputs[0])))
    for step in range(200):
        pilot.step(mission, FRAME, (12 * step, 0, 0, 0))
    assert len(mission.event_embeddings) == 3 and 4 <= sum(frame() is not None for frame in frames) <= 7


def test_event_memory_halves_token_count_at_256_px(qwen3_5, make_policy):
    def count_tokens(memory):
        observation = f"observation={{image_size: [256, 256], history: 4, memory: {memory}}}"
        return make_policy(f"trunk.name={qwen3_5}", observation).preprocessor.build_prompt([[1] * 70]).ids.shape[1]

    assert count_tokens("frames") - count_tokens("events") == 4 * (64 + 2) - 8 * 4
    assert count_tokens("events") <= count_tokens("frames") / 2


@pytest.mark.parametrize("yaw", [False, True])
def test_committed_waypoints_are_preserved_and_condition_remaining_ones(yaw, make_policy):
    pilot = create_torch_pilot(make_policy(f"heads.flow={{max_committed: 3, steps: 2, yaw: {yaw}}}"))
    pose = np.array([5, 9, 30, 3.0])
    # These steps are longer than any that the policy can predict.
    committed = to_world(np.array([[3, 1, 0, 0.2], [6, 3, 1, 0.4]]), pose)
    plan = pilot.step(pilot.start("Fly on."), FRAME, pose, committed)
    unconditioned = pilot.step(pilot.start("Fly on."), FRAME, pose)
    np.testing.assert_allclose(plan.waypoints[:2], to_body(committed, pose), atol=1e-12)
    assert not plan.stop[:2].any() and plan.waypoints.shape == (12, 4)
    assert np.abs(plan.waypoints[2, :3] - plan.waypoints[1, :3]).max() <= 1 + 1e-5
    assert (
        np.abs(np.diff(plan.waypoints[2:, :3], axis=0) - np.diff(unconditioned.waypoints[2:, :3], axis=0)).max() > 1e-4
    )
    for invalid, message in (([pose] * 4, "at most 3"), ([pose[:3]], "four finite"), ([pose * np.nan], "four finite")):
        with pytest.raises(UserError, match=message):
            pilot.step(pilot.start("Fly on."), FRAME, pose, invalid)
