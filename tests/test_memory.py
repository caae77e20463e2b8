from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.mirroring import POSE_SIGNS
from flyvla.memory import MotionAdaptiveMemory
from flyvla.runtime.events import EventConfig

EVENTS = "observation={memory: events, max_instruction_tokens: 200}"


@pytest.fixture
def episode(small_overrides):
    return load_recipe("demo", small_overrides).data.build().read("train")[1]


def build_observation(policy, episode, frame, mirrored=False):
    dataset = NavigationDataset([episode], policy.preprocessor, policy.config.waypoints)
    return dataset.build_batch([(frame, mirrored)]).observation


def test_patch_attention_matches_standard_cross_attention():
    memory = MotionAdaptiveMemory(EventConfig(), width=64, cells=5)
    queries = torch.randn(3, 4, 64)
    patches = torch.randn(3, 10, 64)
    inputs = queries, memory.key_in(patches), memory.value_in(patches)
    expected = F.scaled_dot_product_attention(*(tensor.unflatten(-1, (2, 32)).transpose(1, 2) for tensor in inputs))
    torch.testing.assert_close(memory._attend_to_patches(queries, patches), expected.transpose(1, 2).flatten(2))


def test_event_encoding_depends_on_actions_and_both_anchors_but_not_on_padding():
    memory = MotionAdaptiveMemory(EventConfig(), width=32, cells=5)
    lengths = torch.tensor([2])
    actions = torch.randn(1, 4, 4, requires_grad=True)
    patches = torch.randn(1, 10, 32, requires_grad=True)
    content = memory.encode(actions, lengths, patches)
    (content * torch.randn_like(content)).sum().backward()
    assert actions.grad[0].any(-1).tolist() == [True, True, False, False] and patches.grad.any(-1).all()

    assembled = memory.assemble(content[:, None].expand(-1, 3, -1, -1), torch.tensor([[-1, 5, 0]])).view(3, 4, 32)
    torch.testing.assert_close(assembled[0], memory.empty.weight)
    torch.testing.assert_close(assembled[1:], content + memory.age.weight[[5, 0], None])


@torch.no_grad()
def test_training_memory_ignores_later_actions_and_frames_but_not_earlier_ones(make_policy, episode):
    policy = make_policy(EVENTS)
    frame = 7
    frames = episode.frames
    step = frames.steps[frame]

    def compute_context(poses=episode.poses, blank=()):
        images = [
            frames.images[index].point(lambda _: 0) if index in blank else frames.images[index]
            for index in range(len(frames))
        ]
        modified = replace(episode, poses=poses, frames=replace(frames, images=images))
        return policy(build_observation(policy, modified, frame))["flow"]

    def perturb_poses(steps):
        poses = episode.poses.copy()
        poses[steps] += (0, 5, 5, 1)
        return poses

    context = compute_context()
    assert torch.equal(
        compute_context(perturb_poses(slice(step + 1, None)), range(frame + 1, len(frames))).queries, context.queries
    )
    assert not torch.equal(compute_context(blank=[0]).queries, context.queries)
    assert not torch.equal(compute_context(perturb_poses(frames.steps[1])).queries, context.queries)
    # Empty slots are masked for the heads.
    empty_count = (build_observation(policy, episode, frame).events.ages < 0).sum()
    assert 0 < empty_count < 8 and (~context.mask).sum() == 4 * empty_count


def test_mirrored_sample_has_the_events_of_the_mirrored_path(make_policy, episode):
    policy = make_policy(EVENTS)
    last_frame = len(episode.frames) - 1
    mirrored = build_observation(policy, episode, last_frame, mirrored=True)
    expected = build_observation(policy, replace(episode, poses=episode.poses * POSE_SIGNS), last_frame)
    torch.testing.assert_close(vars(mirrored.events), vars(expected.events))
    assert (
        np.array_equal(mirrored.images, expected.images.flip(2)) and mirrored.events.actions[..., 1].abs().max() > 0.05
    )


def test_past_gradients_controls_gradients_from_past_frames(make_policy, episode):
    policy = make_policy(EVENTS)
    observation = build_observation(policy, episode, 7)
    observation = replace(
        observation, events=replace(observation.events, anchors=observation.events.anchors.clamp(min=1))
    )
    weight = policy.trunk.model.model.visual.patch_embed.proj.weight
    encodings = [policy.encode_observation(observation, past_gradients) for past_gradients in (True, False)]
    torch.testing.assert_close(encodings[0].events, encodings[1].events)
    assert [bool(torch.autograd.grad(encoding.events[..., 0].sum(), weight)[0].any()) for encoding in encodings] == [
        True,
        False,
    ]


def test_batch_without_events_has_gradients_for_the_empty_slots(make_policy, episode):
    policy = make_policy(EVENTS)
    policy(build_observation(policy, episode, 0))["flow"].queries[..., 0].sum().backward()
    assert policy.memory.empty.weight.grad.any() and not policy.memory.query_in.weight.grad.any()
