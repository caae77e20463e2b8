import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.reasoning.labels import ReasoningLabeler
from flyvla.datamodules.step_batches import StepBatchDataset, TrainingDatasets, assign_micro_batches
from flyvla.distributed import DistributedContext


class FakeDataset(list):
    """A list of token counts. A micro-batch is the list of its sample keys."""

    def count_tokens(self, index, mirrored):
        return self[index]

    def build_batch(self, keys):
        return keys


def load_micro_batches(dataset, step):
    return [assignment.micro_batch for assignment in dataset[step].assignments if not assignment.is_padding]


@given(
    neighbor_count=st.integers(1, 4),
    bucket_steps=st.integers(1, 5),
    groups_per_batch=st.integers(1, 3),
    steps_per_epoch=st.integers(1, 7),
    world_size=st.integers(1, 4),
    random=st.randoms(),
)
def test_two_epochs_contain_each_sample_plain_and_mirrored_at_any_world_size(
    neighbor_count, bucket_steps, groups_per_batch, steps_per_epoch, world_size, random
):
    batch_size = neighbor_count * groups_per_batch
    sample_count = batch_size * steps_per_epoch
    dataset = StepBatchDataset(
        datasets=TrainingDatasets(FakeDataset(random.randrange(20) for _ in range(sample_count))),
        step_count=2 * steps_per_epoch,
        batch_size=batch_size,
        micro_batch_size=1,
        seed=0,
        mirror=True,
        neighbor_count=neighbor_count,
        bucket_steps=bucket_steps,
    )
    batches = [[key for (key,) in load_micro_batches(dataset, step)] for step in range(dataset.step_count)]
    assert {len(batch) for batch in batches} == {batch_size}
    assert sorted(itertools.chain(*batches)) == list(itertools.product(range(sample_count), (False, True)))
    for batch in batches:
        for position, key in enumerate(batch):
            offset = position % neighbor_count
            first_index, mirrored = batch[position - offset]
            assert key == (first_index + offset, mirrored)
    rank_micro_batches = [
        load_micro_batches(replace(dataset, distributed=DistributedContext(rank, world_size)), 0)
        for rank in range(world_size)
    ]
    assert sorted(itertools.chain(*rank_micro_batches)) == sorted(load_micro_batches(dataset, 0))


@pytest.mark.parametrize("lockstep", [False, True])
@given(group_sizes=st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(any), world_size=st.integers(1, 8))
def test_each_micro_batch_is_assigned_to_one_rank_and_padding_is_minimal(lockstep, group_sizes, world_size):
    groups = [[(group_index, index) for index in range(size)] for group_index, size in enumerate(group_sizes)]
    micro_batches = list(itertools.chain(*groups))
    assignments_by_rank = [
        assign_micro_batches(groups, DistributedContext(rank, world_size), lockstep) for rank in range(world_size)
    ]
    assignments = list(itertools.chain(*assignments_by_rank))
    assert all(assignments_by_rank)
    # The index seeds the noise, so it must not depend on the world size.
    indexed = [(assignment.index, assignment.micro_batch) for assignment in assignments if not assignment.is_padding]
    assert sorted(indexed) == list(enumerate(micro_batches))

    padding_count = len(assignments) - len(micro_batches)
    if lockstep:
        group_sequences = {
            tuple(assignment.micro_batch[0] for assignment in rank_assignments)
            for rank_assignments in assignments_by_rank
        }
        assert len(group_sequences) == 1
        assert padding_count == sum(-size % world_size for size in group_sizes)
    else:
        assert padding_count == max(0, world_size - len(micro_batches))
        assert max(map(len, assignments_by_rank)) - min(map(len, assignments_by_rank)) <= 1


@pytest.mark.parametrize(("bucket_steps", "expected"), [(1, False), (8, True)])
def test_bucketing_groups_samples_of_similar_length(bucket_steps, expected):
    dataset = StepBatchDataset(
        datasets=TrainingDatasets(FakeDataset(range(64))),
        step_count=8,
        batch_size=8,
        micro_batch_size=None,
        seed=0,
        bucket_steps=bucket_steps,
    )
    # A sample's token count equals its index.
    lengths_by_step = [[index for index, _ in load_micro_batches(dataset, step)[0]] for step in range(8)]
    assert all(lengths[-1] - lengths[0] == 7 for lengths in lengths_by_step) == expected


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_shared_prefixes_of_neighbors_run_once_and_do_not_change_gradients(
    family, request, make_policy, small_overrides
):
    policy = make_policy(
        f"trunk.name={request.getfixturevalue(family)}",
        "observation={image_size: [64, 32], history: 2, history_spacing: 48, max_instruction_tokens: 400}",
        "heads={flow: null, dual: {}}",
    )
    episodes = load_recipe("demo", small_overrides).data.build().read("train")
    waypoints = policy.config.waypoints
    dataset = NavigationDataset(episodes, policy.preprocessor, waypoints, labeler=ReasoningLabeler(waypoints, 2, True))
    episode_boundary = len(episodes[0].frames)
    keys = [(index, False) for index in range(episode_boundary - 4, episode_boundary + 3)] + [(episode_boundary, True)]
    row_counts = []
    policy.trunk.decoder.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))

    def compute_gradients(batches):
        policy.zero_grad()
        for batch in batches:
            context = policy(batch.observation, completion_ids=batch.targets.completion_ids)["dual"]
            sum(policy.heads["dual"].losses(context, batch.targets).values()).backward()
        return {name: parameter.grad for name, parameter in policy.named_parameters() if parameter.grad is not None}

    full_batch = dataset.build_batch(keys)
    single_sample_batches = [dataset.build_batch([key]) for key in keys]
    gradients = compute_gradients([full_batch])
    expected_gradients = compute_gradients(single_sample_batches)
    assert row_counts[0] == 3 <= row_counts[1] < row_counts[2] == 8
    assert len(full_batch.observation.images) < sum(len(batch.observation.images) for batch in single_sample_batches)
    assert gradients.keys() == expected_gradients.keys()
    for name, expected in expected_gradients.items():
        assert torch.dist(gradients[name], expected) <= 1e-3 * expected.norm() + 1e-4, name
