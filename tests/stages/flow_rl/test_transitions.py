"""The stochastic sampler, and the PPO loss on its transitions."""

import copy

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from flyvla.head import Chunk, Context, HeadShape, Targets
from flyvla.heads.flow import FlowConfig, FlowHead
from flyvla.stages.advantages import compute_advantages
from flyvla.stages.flow_rl.collector import RolloutBuffer
from flyvla.stages.flow_rl.loss import PpoMinibatch
from flyvla.stages.flow_rl.transitions import CHANNELS, NoiseConfig, StochasticFlowSampler, TransitionConfig

NOISE = NoiseConfig(level=0.1, vertical=0.2, yaw=0.3, stop=0.4)


@torch.no_grad()
def sample_buffer(sampler, context, noise=None, channels=CHANNELS):
    batch_size = len(context.state)
    noise = torch.randn(batch_size, *sampler.noise_shape) if noise is None else noise
    noise_mask = sampler.build_noise_mask(channels).expand(batch_size, -1, -1)
    path = sampler.sample(sampler.head.expert, context, noise, noise_mask)
    return RolloutBuffer(context=context, path=path, noise_mask=noise_mask, rollout_indices=torch.arange(batch_size))


def create_context(batch_size):
    hidden = torch.randn(batch_size, 6, 8)
    mask = torch.rand(batch_size, 6) < torch.tensor([0.5] * 5 + [1.0])
    state = torch.randn(batch_size, 5)
    return Context(hidden=hidden, mask=mask, image=hidden[:, :0], queries=hidden[:, -1:], state=state)


@pytest.fixture(params=["gaussian", "motion"])
def head(request):
    """Return a flow head that is fitted to data without vertical motion, so its third channel is inactive."""
    head = FlowHead(FlowConfig(width=16, depth=1, heads=2, yaw=True, prior=request.param), HeadShape(8, 5, 6))
    head.fit([Chunk((torch.randn(64, 6, 4) * torch.tensor([1, 1, 0, 1])).cumsum(1), torch.zeros(64, 6))])
    for parameter in head.parameters():
        parameter.data.normal_(std=0.2)
    return head


def test_log_probs_and_kl_match_torch_distributions(head):
    sampler = StochasticFlowSampler(TransitionConfig(flow_times=[1.0, 0.25], noise=NOISE), head, executed_count=4)
    context = create_context(5)
    reference_expert = copy.deepcopy(head.expert)
    reference_expert.action_out.bias.data += 0.1
    buffer = sample_buffer(sampler, context)
    means = sampler.compute_means(head.expert, context, buffer.path)
    reference_means = sampler.compute_means(reference_expert, context, buffer.path)
    log_probs = sampler.compute_log_probs(means, buffer.path, buffer.noise_mask)
    kl = sampler.compute_kl(means, reference_means)

    active_channels = [0, 1, 3, 4]
    conditioning = head.expert.build_conditioning(context)
    for index, (tau, duration) in enumerate([(1.0, 0.75), (0.25, 0.25)]):
        actions = buffer.path[:, index]
        std = duration**0.5 * torch.tensor([0.1, 0.1, 0.3, 0.4])
        mean = actions - duration * head.expert(actions, torch.full((5, 6), tau), conditioning)
        distribution = Normal(mean[..., active_channels], std)
        reference_distribution = Normal(reference_means[:, index][..., active_channels], std)
        expected = distribution.log_prob(buffer.path[:, index + 1, :, active_channels])[:, :4].sum((1, 2))
        torch.testing.assert_close(log_probs[:, index], expected)
        torch.testing.assert_close(kl[:, index], kl_divergence(distribution, reference_distribution).sum((1, 2)))


def test_samples_have_configured_std_and_match_inference_without_noise(head):
    sampler = StochasticFlowSampler(TransitionConfig(flow_times=[1.0, 0.5], noise=NOISE), head, executed_count=4)
    context = create_context(2000)
    noise = torch.randn(2000, *sampler.noise_shape)
    path = sample_buffer(sampler, context, noise, channels=["level", "vertical", "stop"]).path
    std = (path[:, 1:] - sampler.compute_means(head.expert, context, path)).std(0)
    expected = torch.zeros(2, 6, 5)
    expected[:, :4] = 0.5**0.5 * torch.tensor([0.1, 0.1, 0, 0, 0.4])
    torch.testing.assert_close(std, expected, rtol=0.07, atol=1e-6)

    noise[:, 1:] = 0
    head.config.steps = 2
    chunk = head.range.denormalize(sample_buffer(sampler, context, noise).path[:, -1])
    torch.testing.assert_close(chunk.waypoints, head.predict(context, noise[:, 0]).waypoints)


def test_dropping_masked_tokens_preserves_means(head):
    sampler = StochasticFlowSampler(TransitionConfig(), head, executed_count=4)
    context = create_context(8)
    context.mask[:, 1] = False
    buffer = sample_buffer(sampler, context)
    rows = torch.tensor([5, 2])
    selected = buffer[rows]
    assert selected.context.hidden.shape[1] < 6
    expected = sampler.compute_means(head.expert, context, buffer.path)[rows]
    torch.testing.assert_close(sampler.compute_means(head.expert, selected.context, selected.path), expected)


@pytest.mark.parametrize(
    ("advantage", "log_ratio", "has_gradient"),
    [(1, 1, False), (1, -1, True), (-1, 1, True), (-1, -1, False), (1, 0.1, True)],
)
def test_clipping_zeroes_only_gradients_that_move_ratio_further_out(head, advantage, log_ratio, has_gradient):
    sampler = StochasticFlowSampler(TransitionConfig(), head, executed_count=4)
    minibatch = PpoMinibatch.from_buffer(
        sample_buffer(sampler, create_context(1)),
        advantages=torch.tensor([advantage]),
        sampler=sampler,
        behavior_expert=head.expert,
        reference_expert=head.expert,
    )
    minibatch.log_probs.sub_(log_ratio)
    policy_loss, _, _ = minibatch.compute_losses(sampler, clip=0.2)
    (gradient,) = torch.autograd.grad(policy_loss.sum(), head.expert.action_out.bias)
    assert gradient.any() == has_gradient


def test_ppo_learns_rewarded_lateral_offset_after_unconditional_pretraining():
    """The optimal chunk ends 1 m to the side that the state indicates. The one-step sampler is evaluated."""
    head = FlowHead(FlowConfig(width=32, depth=1, heads=2), HeadShape(8, 5, 2))

    def sample_context(group_count, group_size=1):
        sides = torch.randint(2, (group_count, 1)).repeat_interleave(group_size, 0) * 2.0 - 1
        hidden = torch.zeros(len(sides), 1, 8)
        mask = torch.ones(len(sides), 1, dtype=torch.bool)
        return Context(hidden=hidden, mask=mask, image=hidden, queries=hidden, state=sides.expand(-1, 5))

    def compute_errors(context, chunk):
        return (chunk.waypoints[:, -1, 1] - context.state[:, 0]).abs()

    def compute_inference_error():
        context = sample_context(200)
        return compute_errors(context, head.predict(context, torch.randn(200, *head.noise_shape))).mean()

    def sample_demonstrations():
        steps = torch.tensor([3.0, 0, 0]) + (torch.rand(64, 1, 3) * 2 - 1) * torch.tensor([0, 1.0, 0])
        return Chunk(steps.expand(-1, 2, -1).cumsum(1), torch.zeros(64, 2))

    def step_optimizer(optimizer, loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    head.fit([sample_demonstrations()])
    optimizer = torch.optim.Adam(head.expert.parameters(), lr=3e-3)
    for _ in range(300):
        step_optimizer(optimizer, head.losses(sample_context(64), Targets(sample_demonstrations()))["velocity"])
    assert compute_inference_error() > 0.85

    sampler = StochasticFlowSampler(TransitionConfig(), head, executed_count=2)
    reference_expert = copy.deepcopy(head.expert)
    optimizer = torch.optim.Adam(head.expert.parameters(), lr=3e-4)
    for _ in range(200):
        context = sample_context(16, group_size=4)
        buffer = sample_buffer(sampler, context)
        rewards = -compute_errors(context, head.range.denormalize(buffer.path[:, -1]))
        minibatch = PpoMinibatch.from_buffer(
            buffer,
            advantages=compute_advantages(rewards.view(16, 4)).flatten(),
            sampler=sampler,
            behavior_expert=head.expert,
            reference_expert=reference_expert,
        )
        for _ in range(2):
            policy_loss, kl, _ = minibatch.compute_losses(sampler, clip=0.2)
            step_optimizer(optimizer, (policy_loss + 0.001 * kl).mean())
    assert compute_inference_error() < 0.15
