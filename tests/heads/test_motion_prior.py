import numpy as np
import pytest
import torch

from flyvla.errors import UserError
from flyvla.head import Chunk, Context, HeadShape, Targets
from flyvla.heads.flow import FlowConfig, FlowHead
from flyvla.heads.motion_prior import MotionPrediction, MotionPriorConfig
from flyvla.heads.trajectory_clustering import Trajectories, compute_increments

HORIZON = 6


def build_arcs(turns, speeds=3.0, climbs=0.0):
    """Return chunks that turn at a constant rate through `turns` radians."""
    turns, speeds, climbs = (
        values[:, None] for values in torch.broadcast_tensors(*map(torch.as_tensor, (turns, speeds, climbs)))
    )
    yaws = turns * torch.arange(1, HORIZON + 1) / HORIZON
    steps = torch.stack([speeds * yaws.cos(), speeds * yaws.sin(), climbs.expand_as(yaws)], dim=-1)
    return Chunk(torch.cat([steps.cumsum(1), yaws[..., None]], dim=-1).float(), torch.zeros(len(turns), HORIZON))


def fit_head(chunk, yaw=False, **motion):
    config = FlowConfig(width=16, depth=1, yaw=yaw, prior="motion", motion=MotionPriorConfig(**motion))
    head = FlowHead(config, HeadShape(width=8, state_size=2, horizon=HORIZON))
    head.fit([chunk])
    return head


def build_context(hidden):
    mask = torch.ones(hidden.shape[:2], dtype=torch.bool)
    return Context(hidden, mask, image=hidden, queries=hidden, state=torch.zeros(len(hidden), 2))


@pytest.fixture
def mixed_chunks():
    """Return straight, left and right chunks in the ratio 6:3:1, at many speeds."""
    turns = torch.tensor([0.0] * 600 + [1.2] * 300 + [-1.2] * 100) + 0.05 * torch.randn(1000)
    return build_arcs(turns, 1 + 3 * torch.rand(1000))


def test_prototypes_are_independent_of_path_length(mixed_chunks):
    prior = fit_head(mixed_chunks, classes=3).prior
    order = prior.frequencies.argsort(descending=True)
    assert prior.frequencies[order].tolist() == pytest.approx([0.6, 0.3, 0.1])
    assert prior.yaws[order, -1].tolist() == pytest.approx([0, 1.2, -1.2], abs=0.02)
    torch.testing.assert_close(prior.shares, torch.full((3, HORIZON), 1 / HORIZON), atol=1e-3, rtol=0)


@pytest.mark.parametrize("yaw", [False, True])
def test_the_source_has_the_mean_and_covariance_of_equation_2(mixed_chunks, yaw):
    head = fit_head(mixed_chunks, yaw, classes=3, alpha=0.7, correction=0)
    sample_count = 40_000
    left = (head.prior.yaws[:, -1] > 1).float()
    motion = MotionPrediction(
        left.expand(sample_count, -1), (15 * left).expand(sample_count, -1), (0.8 * left).expand(sample_count, -1)
    )
    source = head.build_source(motion, torch.randn(sample_count, *head.noise_shape))

    # The mean is 15 meters through 0.8 radians, and the covariance is that of the left turns.
    mean = head.range.normalize(build_arcs([0.8], 15 / HORIZON))[0, :, :2]
    covariance = np.cov(head.range.normalize(mixed_chunks)[600:900, :, :2].flatten(1).T, bias=True)
    torch.testing.assert_close(source[..., :2].mean(0), mean, atol=0.01, rtol=0)
    np.testing.assert_allclose(np.cov(source[..., :2].flatten(1).T), 0.7**2 * covariance, atol=0.003)
    assert np.abs(covariance - np.diag(covariance.diagonal())).max() > 0.1
    # Height is constant. The stop and yaw are independent standard normals.
    assert not source[..., 2].any()
    gaussian_channels = source[..., 3:].flatten(1).T
    np.testing.assert_allclose(
        np.cov(gaussian_channels, source[:, 0, 0])[:-1],
        np.eye(len(gaussian_channels), len(gaussian_channels) + 1),
        atol=0.03,
    )


@pytest.mark.parametrize(("correction", "frequency"), [(0, 0.6), (1, 0.1)])
def test_logit_correction_favors_rare_classes_and_is_not_in_the_loss(mixed_chunks, correction, frequency):
    prior = fit_head(mixed_chunks, classes=3, correction=correction, weight=1).prior
    motion = MotionPrediction(0.5 * prior.frequencies.log()[None], torch.ones(1, 3), torch.zeros(1, 3))
    assert prior.frequencies[prior.select_class(motion)].item() == pytest.approx(frequency)
    expected = -np.log(0.6**0.5 / (0.6**0.5 + 0.3**0.5 + 0.1**0.5))
    assert prior.compute_losses(motion, build_arcs([0.0]))["class"].item() == pytest.approx(expected, abs=1e-5)


def test_prior_is_trained_only_by_its_labels_and_supplies_the_flow_source(mixed_chunks):
    head = fit_head(mixed_chunks, classes=3, alpha=0)
    cues = torch.randn(2, 1, 8)
    head.config.source_share = 1
    expected = build_arcs([1.0, -1.3], [2.0, 4.0])
    sources = []
    head.expert.register_forward_hook(lambda _, inputs, __: sources.append(inputs[0][..., :3]))
    optimizer = torch.optim.Adam(head.prior.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        losses = head.losses(build_context(cues), Targets(expected))
        assert torch.autograd.grad(losses.pop("velocity"), head.prior.readout.bias, allow_unused=True) == (None,)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        schedule.step()
    # The untrained prior selects the same class for both cues.
    assert torch.equal(sources[0][0], sources[0][1])
    torch.testing.assert_close(sources[-1], head.range.normalize(expected)[..., :3], atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("chunk", "classes"),
    [
        (build_arcs([0.0] * 50), 1),
        (build_arcs([0.0] * 3, [0.0, 1.0, 5.0]), 1),
        (build_arcs([0.5]), 1),
        (build_arcs([0.0, 1.0] * 20), 2),
        (build_arcs([0.0] * 4, 0.0, [1.0, 2.0, -1.0, 0.0]), 2),
    ],
    ids=["all straight", "straight at three speeds", "one chunk", "two shapes", "vertical"],
)
def test_degenerate_data_give_finite_gradients_and_bounded_steps(chunk, classes):
    head = fit_head(chunk, correction=1)
    context = build_context(torch.randn(len(chunk.stop), 1, 8))
    assert len(head.prototypes()) == classes and sum(
        prototype.frequency for prototype in head.prototypes()
    ) == pytest.approx(1)
    assert (head.prior.select_class(head.prior(context)) < classes).all()
    sum(head.losses(context, Targets(chunk)).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in [*head.prior.parameters(), *head.expert.parameters()])
    steps = compute_increments(head.predict(context, torch.randn(len(chunk.stop), HORIZON, 4)).waypoints)
    assert ((head.range.low - 1e-5 <= steps) & (steps <= head.range.high + 1e-5)).all()


def test_stationary_data_are_rejected():
    with pytest.raises(UserError, match="No training chunk moves"):
        fit_head(build_arcs([0.0, 1.0], 0.0))


def test_yaw_accumulates_past_a_half_turn_and_is_held_through_a_stop():
    points = build_arcs([5.0]).waypoints[..., :3]
    assert Trajectories(points).yaws[0, -1].item() == pytest.approx(5)
    points[:, 3:] = points[:, 2:3]
    assert Trajectories(points).yaws[0, 2:].tolist() == pytest.approx([2.5] * 4)
